#!/usr/bin/env bash
# Usage: tools/wine.sh FOLDER, in an environment with the test extra, uv and nanobind.
# Makes a Windows Python in FOLDER, cross-builds the extension for it, and tests under Wine.
# Needs micromamba, wine and MinGW-w64. EDGESPEC_WINDOWS_MODELS names more models to compare.
set -euo pipefail
work=$(realpath -m "${1:?usage: tools/wine.sh FOLDER}")
cd "$(dirname "$0")/.."
windows=$work/python packages=$work/python/Lib/site-packages
version=$(python -c 'import sys; print(*sys.version_info[:2], sep=".")')
tokenizers=$(python -c 'import tokenizers; print(tokenizers.__version__)')

if [[ ! -d $windows ]]; then
  CONDA_OVERRIDE_WIN=10 micromamba create -y -q -p "$windows" --platform win-64 -c conda-forge \
    "python=$version"
  rm -rf "${windows:?}/lib"  # Wine would mistake it for Lib
fi
uv pip install --quiet --python-platform x86_64-pc-windows-msvc --target "$packages" \
  -r pyproject.toml --extra serve pytest safetensors "tokenizers==$tokenizers"

cmake -S . -B "$work/build" -G Ninja -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Windows \
  -DCMAKE_CXX_COMPILER=x86_64-w64-mingw32-g++-posix -DPython_EXECUTABLE="$(command -v python)" \
  -DPython_INCLUDE_DIR="$windows/include" -DPython_LIBRARY="$windows/libs/python${version/.}.lib" \
  -DSKBUILD_SOABI=win -DNB_SUFFIX=.pyd -DNB_SUFFIX_S=.pyd \
  -Dnanobind_DIR="$(python -m nanobind --cmake_dir)"
cmake --build "$work/build"
cp "$work/build/_native.pyd" edgespec/
pwd >"$packages/edgespec.pth"

# Wine 8 lacks a function that Rust's libraries call, and some of the C library that numpy calls.
x86_64-w64-mingw32-gcc-posix -shared -x c - -o "$windows/bcryptprimitives.dll" <<'C'
#include <windows.h>
#include <ntsecapi.h>
BOOL WINAPI ProcessPrng(PBYTE data, SIZE_T size) { return RtlGenRandom(data, size); }
C
export WINEDLLOVERRIDES='mscoree,mshtml,winedbg.exe=;ucrtbase=n,b'
export WINEPREFIX=$work/prefix WINEDEBUG=-all LC_ALL=C.UTF-8
export EDGESPEC_WINDOWS_PYTHON=$windows/python.exe
trap 'wineserver --kill || true' EXIT
wine winecfg -v win10

pytest tests/native/test_windows.py
# Under Wine, Python accepts only pipes and terminals as its streams.
: | wine "$EDGESPEC_WINDOWS_PYTHON" -m pytest -p no:cacheprovider -k 'not files_are_private' \
  tests/test_portability.py tests/released tests/runtime/test_prompt_cache.py 2>&1 | cat
