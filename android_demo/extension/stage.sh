#!/usr/bin/env bash
# Usage: stage.sh FOLDER CMAKE_ARGUMENT...
# Leaves FOLDER/python/edgespec: the package, with its extension cross-compiled.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
folder=${1:?usage: stage.sh FOLDER CMAKE_ARGUMENT...}
shift

nanobind=$(python3 -c 'import nanobind; print(nanobind.__path__[0])')
cmake -S "$here" -B "$folder/cmake" -DCMAKE_BUILD_TYPE=Release -DNANOBIND="$nanobind" "$@"
cmake --build "$folder/cmake" --parallel 2
rm -rf "$folder/python"
mkdir -p "$folder/python"
tar -C "$here/../.." -c --exclude='*.so' --exclude=__pycache__ edgespec | tar -C "$folder/python" -x
cp "$folder/cmake/_native.so" "$folder/python/edgespec/"
