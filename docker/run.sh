#!/usr/bin/env bash
# run.sh IMAGE PATH... -- ARGUMENT...
# Runs sparsegate in the image, as the caller. The working folder and each PATH's folder keep their names inside,
# so that arguments, and the relative paths in a config, mean what they mean on the host.
set -euo pipefail

image=$1
shift
declare -A folders=(["$PWD"]=1)
while [[ $1 != -- ]]; do
    # A link needs both its own folder and its target's.
    for folder in "$(realpath --canonicalize-missing --no-symlinks -- "$1")" "$(realpath --canonicalize-missing -- "$1")"; do
        until [[ -d $folder ]]; do folder=$(dirname -- "$folder"); done
        [[ $folder == / ]] || folders["$folder"]=1
    done
    shift
done
shift

options=(--rm --gpus all --user "$(id -u):$(id -g)" --workdir "$PWD")
options+=(--env CUDA_VISIBLE_DEVICES --env CUDA_DEVICE_ORDER) # each is passed only if it is set
[[ -t 1 ]] && options+=(--tty)

bind() { options+=(--mount "type=bind,\"source=${1//\"/\"\"}\",\"target=${2//\"/\"\"}\""); } # --mount takes CSV
for folder in "${!folders[@]}"; do bind "$folder" "$folder"; done

# TensorRT's timings and the kernels that Triton and the driver compile are all kept in the image's home.
caches=${XDG_CACHE_HOME:-$HOME/.cache}/sparsegate/docker
mkdir -p -- "$caches"
bind "$caches" /home/sparsegate

read -ra docker <<<"${DOCKER:-docker}"
exec "${docker[@]}" run --init "${options[@]}" "$image" "$@"
