#!/usr/bin/env bash
# Usage: tools/fuzz.sh SECONDS [SEED]
# Fuzzes the decoder's entry points under sanitizers, and beside them each of tests/fuzzers in turn.
# It needs Clang with its runtime, and an environment with the test extra and nanobind.
set -euo pipefail
seconds=${1:?usage: tools/fuzz.sh SECONDS}
seed=${2:-$RANDOM}
root=$(cd "$(dirname "$0")/.." && pwd)
work=$root/build/fuzz
sanitizers='-fsanitize=address,undefined -fno-sanitize-recover=all'
mkdir -p "$work/corpus"
cd "$work"

cmake -S "$root/native" -B core -G Ninja -DCMAKE_CXX_COMPILER=clang++ -DEDGESPEC_FUZZ=ON \
  -DCMAKE_CXX_FLAGS=-O1 >/dev/null
cmake -S "$root" -B extension -G Ninja -DCMAKE_CXX_COMPILER=clang++ \
  -DCMAKE_CXX_FLAGS="-O1 -DEDGESPEC_NO_UNROLL $sanitizers -shared-libasan" \
  -Dnanobind_DIR="$(python -m nanobind --cmake_dir)" >/dev/null
cmake --build core --target fuzz_decoder
cmake --build extension

rm -rf edgespec
cp -r "$root/edgespec" .
export PYTHONPATH=$work:$root/tests EDGESPEC_CACHE=$work/cache
python -c 'import tiny_models; tiny_models.write_tiny_checkpoint("tiny", family="gemma3")'
python -m edgespec export tiny --draft tiny --trim-vocab 200 --lora-drop -o bundle --force
cp extension/_native*.so edgespec/

core/fuzz_decoder corpus -seed="$seed" -max_total_time="$seconds" 2>decoder.log &
decoder=$!
runtime=$(clang++ -print-file-name="libclang_rt.asan-$(uname -m).so")
for name in bundles checkpoints gguf_files requests schemas; do
  LD_PRELOAD="$runtime $(clang++ -print-file-name=libstdc++.so)" \
    ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
    python -m fuzzers $name bundle $((seconds / 5)) "$seed"
done
wait $decoder || { tail -n 60 decoder.log; exit 1; }
tail -n 1 decoder.log
