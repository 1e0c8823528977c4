#!/usr/bin/env bash
# The CUDA tests, the benchmark and a short real training, on an offline machine that has a GPU,
# torch and torchvision. docs/performance.md says how to fill the folder of wheels.
set -uo pipefail
wheels=${1:?usage: gpu.sh WHEELS [OUT] [COCO_FOLDER]}
out=$(realpath -m "${2:-work_dirs/gpu}")
data=$(realpath -m "${3:-$out/scenes}")
wheels=$(realpath "$wheels")
cd "$(dirname "$0")/.." && mkdir -p "$out" || exit
python=${PYTHON:-python3}

"$python" -c 'import torch, torchvision; print(torch.__version__, torch.cuda.get_device_name())' || exit
packages=$(mktemp -d)
trap 'rm -rf "$packages"' EXIT
"$python" -m pip install -q --no-index --no-deps --target "$packages" "$wheels"/*.whl || exit
export PYTHONPATH=$PWD:$packages OMP_NUM_THREADS=1

status=0
stage() {  # NAME SECONDS ARGUMENTS: the limits add up to nine minutes, and a failure does not stop the rest
    timeout -s INT -k 5 "$2" "$python" "${@:3}" > "$out/$1.log" 2>&1
    code=$?
    echo "$1: exit $code, $SECONDS s in all, see $out/$1.log"
    ((code == 0)) || status=1
}
bench=(-m benchmarks --out "$out" --settings fp32-nchw bf16-nchw)
stage detectors 130 "${bench[@]}" --layers --steps mask-r50-{head,all} --norms CBN --seconds 6
stage others 100 "${bench[@]}" --layers reference --steps faster-r50-all resnet18 --settings fp32-nchw --out "$out/others"
stage tests 180 -m pytest -v -n 6 --dist worksteal tests/norm -k cuda
[[ -d $data ]] || stage scenes 20 -c "import sys, pathlib, cbn_mmdet.data.synthetic as s; s.write_synthetic_dataset(pathlib.Path(sys.argv[1]), 200, 8)" "$data"
stage train 110 -m cbn_mmdet train mask-rcnn_r50_fpn_cbn-all_1x_coco --data "$data" --work-dir "$out/train" --amp \
    --cfg-options model.backbone.init_cfg=None train_cfg.max_epochs=1 default_hooks.logger.interval=5 default_hooks.checkpoint=None
exit $status
