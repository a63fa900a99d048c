# shellcheck shell=bash
# What local.sh and node.sh share. They source it.
# They keep to what macOS has too: bash 3.2 and the tools of POSIX.

here=$(dirname "${BASH_SOURCE[0]}")

refuse() {
    echo "$(basename "$0"): $*" >&2
    exit 2
}

need_count() {
    [[ ${!1:-} =~ ^[1-9][0-9]*$ ]] || refuse "set $1 to a whole number from 1, not '${!1:-}'."
}

need_environment() {
    command -v distsgda >/dev/null || refuse "distsgda is not on PATH: activate the environment."
}

# Become torchrun, so that signals reach it. The caller puts its flags in the array `placement`.
train() {
    need_count PROCESSES
    need_environment

    # torchrun sets this only where a host has several processes, and thread counts change rounding.
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
    # Rank 0 then serves each attempt's store itself, which on one host it keeps to loopback.
    export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

    # shellcheck disable=SC2154
    exec python3 "$here/torchrun.py" "${placement[@]}" \
        --nproc-per-node="$PROCESSES" --max-restarts="$MAX_RESTARTS" \
        -m distsgda train workers="$WORKERS" "$@"
}
