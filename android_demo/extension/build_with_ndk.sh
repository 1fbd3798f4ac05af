#!/usr/bin/env bash
# Usage: ANDROID_NDK_HOME=... build_with_ndk.sh target-3.13.9-0-arm64-v8a.zip
# Builds edgespec against Chaquopy's Python, into the folder that Gradle packs.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
archive=${1:?give the arm64-v8a zip of com.chaquo.python:target, version 3.13}
toolchain=${ANDROID_NDK_HOME:?set it to the folder of the NDK}/build/cmake/android.toolchain.cmake
folder=$here/../build/ndk

python3 -m zipfile -e "$archive" "$folder/target"
"$here/stage.sh" "$folder" -DCMAKE_TOOLCHAIN_FILE="$toolchain" \
  -DANDROID_ABI=arm64-v8a -DANDROID_PLATFORM=android-24 -DANDROID_STL=c++_static \
  -DPYTHON_HEADERS="$folder/target/include/python3.13" \
  -DPYTHON_LIBRARY="$folder/target/jniLibs/arm64-v8a/libpython3.13.so"
