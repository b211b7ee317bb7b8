#!/usr/bin/env bash
# constraints.sh EXTRAS
# Prints the pins for these extras. `gpu12` pins its own torch and ONNX Runtime, and shares the rest.
set -euo pipefail

if [[ ,$1, == *,gpu12,* ]]; then
    grep -vE '^(torch|onnxruntime-gpu)==' constraints.txt
else
    cat constraints.txt
fi
