#!/usr/bin/env bash
# Shared by dist_train.sh and dist_test.sh: torchrun.sh PROCESSES COMMAND [ARGUMENTS]
# Reads the variables of mmdet's scripts (NNODES, NODE_RANK, MASTER_ADDR, PORT), and PYTHON.
set -euo pipefail
checkout_python="$(dirname "$0")/../.venv/bin/python"
if [[ -z ${PYTHON:-} && -z ${VIRTUAL_ENV:-}${CONDA_PREFIX:-} && -x $checkout_python ]]; then
    PYTHON=$checkout_python
fi
exec "${PYTHON:-python}" -m torch.distributed.run \
    --nnodes="${NNODES:-1}" --node-rank="${NODE_RANK:-0}" \
    --master-addr="${MASTER_ADDR:-127.0.0.1}" --master-port="${PORT:-29500}" \
    --nproc-per-node="$1" -m cbn_mmdet "${@:2}" --launcher pytorch
