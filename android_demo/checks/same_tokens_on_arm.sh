#!/usr/bin/env bash
# Usage: same_tokens_on_arm.sh MODEL [WORK_FOLDER]
# The bridge answers here, and then in an aarch64 Python under qemu-user. The tokens must agree.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
model=${1:?usage: same_tokens_on_arm.sh MODEL [WORK_FOLDER]}
work=$(realpath -m "${2:-$here/../build/arm}")
root=$work/debian/root
# shellcheck source=android_demo/checks/debian.sh
. "$here/debian.sh"

unpack_debian "$work/debian" bookworm arm64 install python3.11 libpython3.11-dev libstdc++6
[[ -d $work/wheels ]] || python3 -m pip install --quiet --no-compile --target "$work/wheels" \
  --python-version 3.11 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
  --only-binary :all: 'numpy>=2' jinja2
# Debian's pyconfig.h looks for the real one under a folder that also holds a whole libc's headers.
mkdir -p "$work/headers/aarch64-linux-gnu"
ln -sfn "$root/usr/include/aarch64-linux-gnu/python3.11" "$work/headers/aarch64-linux-gnu/"
"$here/../extension/stage.sh" "$work" -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
  -DPYTHON_HEADERS="$root/usr/include/python3.11;$work/headers"

app=$here/../app/src/main/python
PYTHONPATH=$app:$here/../.. python3 "$here/desk_phone.py" "$model" | tee "$work/here.txt"
PYTHONPATH=$app:$work/python:$work/wheels qemu-aarch64 -cpu "${QEMU_CPU:-cortex-a76}" -L "$root" \
  "$root/usr/bin/python3.11" -s "$here/desk_phone.py" "$model" | tee "$work/arm.txt"
diff "$work/here.txt" "$work/arm.txt"
echo "The tokens are the same."
