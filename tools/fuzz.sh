#!/usr/bin/env bash
# tools/fuzz.sh [SECONDS [TARGET...]]
# Builds the targets of tests/fuzz with libFuzzer and the sanitizers, and runs each for SECONDS (default 30).
# Needs Debian's clang-22 and libclang-rt-22-dev, besides what `./run test` installs.
# The corpus grows in build-fuzz/corpus, and inputs that fail are saved in build-fuzz/findings.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/.."
build=build-fuzz
samples=tests/data/formats
seconds=${1:-30}
targets=("${@:2}")
((${#targets[@]})) || targets=(units csv layers schedule json machine plan placement workload run trace gguf routing)

[[ -f $build/build.ninja ]] ||
  cmake -S . -B $build -G Ninja -DCMAKE_CXX_COMPILER=clang++-22 -DCMAKE_UNITY_BUILD=ON \
    -DOFFSIM_CUDA=OFF -DOFFSIM_TESTS=ON -DOFFSIM_SANITIZE=fuzzer-no-link,address,undefined >/dev/null
ninja -C $build -j "$(nproc)" --quiet fuzz

# seed TARGET FOLDER
seed() {
  case $1 in
    units | schedule) while IFS= read -r line; do printf %s "$line" >"$2/seed-$((++count))"; done <"tests/fuzz/$1.txt" ;;
    csv | layers) cp $samples/layers.csv "$2" ;;
    gguf) cp $samples/*.gguf "$2" ;;
    routing) cp $samples/routing.csv tests/fuzz/routing.jsonl "$2" ;;
    placement) cp tests/fuzz/placement.json "$2" ;;
    json) cp $samples/*edited.json "$2" ;;
    *) cp $samples/"$1"*.json "$2" ;;
  esac
}

status=0
for target in "${targets[@]}"; do
  corpus=$build/corpus/$target log=$build/$target.log count=0
  mkdir -p "$corpus" $build/findings
  seed "$target" "$corpus"
  if FUZZ_TARGET=$target $build/bin/fuzz "$corpus" -dict=tests/fuzz/words.dict -max_total_time="$seconds" \
    -timeout=30 -print_funcs=0 -rss_limit_mb=2000 -artifact_prefix="$build/findings/$target-" >"$log" 2>&1; then
    echo "$target: $(tail -n 1 "$log")"
  else
    echo "$target: FAILED; see $log"
    status=1
  fi
done
exit $status
