#!/usr/bin/env bash
# The GPU campaign: run.sh FOLDER PART... with the parts apply, language, replay, reader, hooks and recorder.
# A part ends within ten minutes and writes at most eight files. A command that fails does not stop the rest.
set -uo pipefail

here=$(dirname "$(realpath "$0")")
if [[ -d $here/site ]]; then # unpacked from bundle.sh's archive. PyTorch's cuBLASLt serves the replays
  cuda=$(python3 -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/nvidia/cu13/lib
  export PATH=$here/site/bin:$PATH PYTHONPATH=$here/site
  export LD_LIBRARY_PATH=$here/site/offsim/lib:$cuda${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
fi

part_apply() {
  save 330 verify-flux verify flux-dev/transformer --memory 12GiB
  save 150 verify-sdxl verify sdxl/unet --memory 4GiB
}

part_language() {
  save 330 verify-qwen3-moe verify qwen3-30b-a3b --memory 12GiB
  save 150 verify-llama verify llama-3-8b --memory 12GiB
}

part_replay() {
  local number=0 schedule
  for schedule in prefetch resident prefetch:resident=40,wrap=true prefetch:depth=0 \
    diffusers:offload_type=block_level,num_blocks_per_group=1,use_stream=true; do
    save 95 "replay-$((++number))" replay flux-dev/transformer --backend cuda --steps 2 --repeats 3 -s "$schedule"
  done
}

# A reader thread stages the weights: under `apply` with 2 GiB of pinned memory, and in a replay.
part_reader() {
  local home
  python3 -c 'import json, sys; json.dump(json.load(sys.stdin) | {"pinned_limit_bytes": 2 << 30}, sys.stdout)' \
    <machine.json >little-pinned.json
  machine_file=little-pinned.json save 290 verify-reader verify flux-dev/transformer --memory 12GiB
  for home in pageable disk; do
    echo '{"format": "offsim-plan", "version": 1, "buffer": "1GiB", "read_ahead": "1GiB", "'$home'": "*"}' >$home.json
    save 95 replay-$home replay flux-dev/transformer --backend cuda --steps 2 --repeats 3 -s $home.json
  done
}

part_hooks() {
  save 240 verify-leaves verify flux-dev/transformer --memory 8GiB -s diffusers:offload_type=leaf_level,use_stream=true
  save 240 verify-sequential verify flux-dev/transformer --memory 20GiB --steps 2 -s accelerate-sequential
}

part_recorder() {
  attempt 120 python3 "$here/recorder_overhead.py" --offsim "$(command -v offsim)" --out recorder_overhead.json
}

# attempt SECONDS COMMAND...
attempt() {
  local start=$SECONDS
  echo "== ${*:2}" >&2
  timeout --kill-after 5 "$@" || { echo "== FAILED with status $?" >&2; status=1; }
  echo "== took $((SECONDS - start)) s" >&2
}

# save SECONDS NAME WORD...: what `offsim WORD...` answers goes into NAME.json.
save() {
  local machine=()
  [[ ! -s machine.json ]] || machine=(--machine "${machine_file:-machine.json}")
  attempt "$1" offsim "${@:3}" "${machine[@]}" --json >"$2.json"
  [[ -s $2.json ]] || rm "$2.json"
}

for part in "${2:-}" "${@:3}"; do
  [[ $(type -t "part_$part") ]] || { sed -n '2s/^# //p' "$0" >&2; exit 2; }
done
mkdir -p "$1" && cd "$1" || exit 2
status=0
[[ -s machine.json ]] || attempt 90 offsim calibrate -o machine.json
for part in "${@:2}"; do "part_$part"; done
exit $status
