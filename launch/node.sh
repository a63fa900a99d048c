#!/usr/bin/env bash
# Run one node of a job. Give every node the same command, the rendezvous host first.
#
#     RENDEZVOUS=10.0.0.1 NODES=4 WORKERS=4 launch/node.sh topology=ring rounds=500
#
# The rendezvous trusts whoever can reach it, so use a private network.
# Arguments are Hydra overrides. From the environment:
#   RENDEZVOUS          HOST or HOST:PORT (29400) of one of the nodes, by name or IPv4 address
#   NODES               nodes
#   WORKERS             workers in all; it defines the experiment, so it never follows from NODES
#   PROCESSES           processes on each node (2: one for S and one for its shadow)
#   MAX_RESTARTS        restarts after a process fails (3)
#   JOB                 a name that the nodes of one job share (distsgda)
#   LOCAL_ADDR          this node's address (the one from which it reaches RENDEZVOUS)
#   GLOO_SOCKET_IFNAME  the interface to train over (the one that has LOCAL_ADDR)
#   RDZV_CONF           more for torchrun's --rdzv-conf, such as join_timeout=60,read_timeout=20
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

: "${PROCESSES:=2}" "${MAX_RESTARTS:=3}" "${JOB:=distsgda}"
need_count NODES
need_count WORKERS
[[ ${RENDEZVOUS:-} =~ ^([[:alnum:]][[:alnum:]._-]*)(:([0-9]+))?$ ]] ||
    refuse "set RENDEZVOUS to HOST or HOST:PORT of one of the nodes, not '${RENDEZVOUS:-}'."
host=${BASH_REMATCH[1]}
port=${BASH_REMATCH[3]:-29400}

need_environment
found=$(python3 "$here/addresses.py" "$host")
read -r address LOCAL_ADDR GLOO_SOCKET_IFNAME is_host <<<"$found"
export GLOO_SOCKET_IFNAME

# Without is_host, torchrun goes by the host's name, and no node serves on a second interface.
placement=(
    --nnodes="$NODES"
    --local-addr="$LOCAL_ADDR"
    --rdzv-backend=c10d
    --rdzv-endpoint="$address:$port"
    --rdzv-id="$JOB"
    --rdzv-conf="is_host=$is_host${RDZV_CONF:+,$RDZV_CONF}"
)
train "$@"
