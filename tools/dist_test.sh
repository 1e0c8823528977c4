#!/usr/bin/env bash
: "${3:?usage: dist_test.sh CONFIG CHECKPOINT GPUS [options of test.py]}"
exec bash "$(dirname "$0")/torchrun.sh" "$3" test "$1" "$2" "${@:4}"
