# shellcheck shell=bash
# Usage: unpack_debian FOLDER SUITE ARCHITECTURE install|download PACKAGE...
# Unpacks packages into FOLDER/root and leaves the system alone. `install` adds their dependencies.
unpack_debian() {
  local folder=$1 suite=$2 architecture=$3 verb=$4 package
  shift 4
  [[ -e $folder/unpacked ]] && return
  mkdir -p "$folder"/{lists,archives}/partial
  touch "$folder/status"
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]" \
    "${DEBIAN_MIRROR:-http://deb.debian.org/debian} $suite main" >"$folder/sources.list"
  local apt=(apt-get -qq -o Dir::Cache="$folder" -o Dir::Etc::sourceparts=-
    -o Dir::Etc::sourcelist="$folder/sources.list" -o Dir::State::lists="$folder/lists"
    -o Dir::State::status="$folder/status" -o Debug::NoLocking=1
    -o APT::Architecture="$architecture" -o APT::Architectures="$architecture")
  "${apt[@]}" update
  (cd "$folder/archives" && "${apt[@]}" "$verb" --download-only --no-install-recommends "$@")
  for package in "$folder"/archives/*.deb; do dpkg-deb -x "$package" "$folder/root"; done
  touch "$folder/unpacked"
}
