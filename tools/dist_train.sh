#!/usr/bin/env bash
: "${2:?usage: dist_train.sh CONFIG GPUS [options of train.py]}"
exec bash "$(dirname "$0")/torchrun.sh" "$2" train "$1" "${@:3}"
