#!/data/data/com.termux/files/usr/bin/bash
# Installs edgespec in Termux, serves a bundle and opens the chat page.
set -euo pipefail
usage="usage: termux.sh BUNDLE [SOURCE]
SOURCE is a checkout of edgespec or its git URL. Giving it installs edgespec again."
environment=${EDGESPEC_VENV:-$HOME/.edgespec}

fail() {
  echo "$2" >&2
  exit "$1"
}

install_edgespec() {
  local source=$1
  if [[ -f $source/pyproject.toml ]]; then
    source=$(cd "$source" && pwd)
  elif [[ $source == *://* ]]; then
    source=git+${source#git+}
  else
    fail 2 "$source is neither a checkout of edgespec nor a git URL. $usage"
  fi
  pkg install -y python python-pip python-numpy clang cmake ninja git
  python -m venv --system-site-packages "$environment"  # to see Termux's build of numpy
  "$environment/bin/python" -m pip install 'jinja2>=3.1.6' 'typer>=0.16' 'rich>=13' \
    'pygal>=3.0.5' 'msgspec>=0.22' 'starlette>=1.0' 'uvicorn>=0.40'
  # Before 3.13, Python calls Android "linux", and pip would try to build onnxruntime.
  "$environment/bin/python" -m pip install --no-deps --force-reinstall "$source"
}

open_when_ready() {
  local line
  while IFS= read -r line; do
    echo "$line" >&2
    if [[ $line =~ ^Chat\ at\ ([^ ]+) ]]; then termux-open-url "${BASH_REMATCH[1]}" || true; fi
  done
}

(($# == 1 || $# == 2)) || fail 2 "$usage"
[[ -r $1/edgespec.json ]] ||
  fail 1 "$1 is not a readable bundle. For shared storage, run termux-setup-storage first."
if (($# == 2)) || [[ ! -x $environment/bin/edgespec ]]; then
  install_edgespec "${2:-$(dirname "$0")/..}"
fi

export TERMUX_VERSION=${TERMUX_VERSION:-unknown}  # by which edgespec knows to ask for a key
termux-wake-lock || true  # or Android pauses the server once the browser is in front
trap 'termux-wake-unlock || true' EXIT
"$environment/bin/edgespec" serve "$1" --backend native --port "${EDGESPEC_PORT:-8000}" 2>&1 |
  open_when_ready
