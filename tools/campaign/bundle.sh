#!/usr/bin/env bash
# Packs what the campaign needs into one archive. Run it after `./run test`, on a machine with the
# CUDA Toolkit; it needs no GPU. On the GPU machine:
#
#     tar xzf offsim-campaign.tar.gz && python3 offsim-campaign/tools/campaign/campaign.py results
set -euo pipefail

archive=$(realpath "${1:-offsim-campaign.tar.gz}")
cd "$(dirname "$0")/../.."
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
top=$stage/offsim-campaign
mkdir -p "$top/site"

cp -r --parents build/bin/{offsim,replay_schedules,test_cuda_gpu} build/lib/*.so python/offsim tools/campaign/*.py "$top"
ldd build/bin/offsim | awk '/libfmt|libunistring/ { print $3 }' | xargs -r cp -L -t "$top/build/lib"
strip "$top"/build/*/*
# The release that the policy models by default, whichever the GPU machine has.
cp -r .venv/lib/python*/site-packages/diffusers{,-*.dist-info} "$top/site"
tar czf "$archive" --exclude __pycache__ -C "$stage" offsim-campaign
du -h "$archive"
