#!/usr/bin/env bash
# Regenerate the files in this directory: `make samples`.
set -euo pipefail
cd "$(dirname "$0")"
models="$(mktemp -d)"
trap 'rm -r "$models"' EXIT

uq ensemble-train --dataset mnist --members 5 --epochs 1 -o "$models"
uq edl-train --dataset mnist -o "$models/evidential.safetensors"
python quantize.py "$models/member-00.safetensors" "$models/quantized.safetensors"

save_logits() { uq logits "${@:3}" --dataset "$2" --limit 2000 -o "$1"; }
save_logits logits.safetensors mnist "$models"/member-*
save_logits fashion.safetensors fashion-mnist "$models"/member-*
save_logits evidence.safetensors mnist "$models/evidential.safetensors"
save_logits model.npy mnist "$models/member-00.safetensors"
save_logits quantised.npy mnist "$models/quantized.safetensors"
