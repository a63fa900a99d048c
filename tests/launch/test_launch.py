"""The launch scripts, with stand-ins for torchrun, the network's tools and Slurm."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
JOB = {"RENDEZVOUS": "head", "NODES": "3", "WORKERS": "6"}
SLURM = {
    "SLURM_JOB_ID": "1234567",
    "SLURM_JOB_NUM_NODES": "2",
    "SLURM_JOB_NODELIST": "head,other",
    "SLURM_CPUS_PER_TASK": "2",
    "SLURM_SUBMIT_DIR": str(ROOT),
    "WORKERS": "2",
}
NETWORK = """
# This node is 192.0.2.2, on eth1.
import runpy, socket, sys, types, psutil

def resolve(host):
    names = {"head": "192.0.2.1", "debian": "127.0.1.1"}
    if host not in names and not host[0].isdigit():
        raise socket.gaierror
    return names.get(host, host)

def connect(self, place):
    if place[0] not in ("192.0.2.1", "192.0.2.2"):
        raise OSError

socket.gethostbyname, socket.socket.connect = resolve, connect
socket.socket.getsockname = lambda self: ("192.0.2.2", 1)
psutil.net_if_addrs = lambda: {"eth1": [types.SimpleNamespace(address="192.0.2.2")]}
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
TOOLS = ["bash", "basename", "cat", "dirname", "mktemp", "sleep", "tr"]
"""All that the scripts and the stand-ins find on PATH. macOS has them too."""
STAND_INS = {
    "distsgda": "",
    "python3": r"""
        case $1 in *addresses.py) exec "$PYTHON" ${NETWORK:+-c "$NETWORK"} "$@" ;; esac
        if [ "$HOLD" ]; then
            trap 'echo saved; exit 75' TERM
            echo $$ >"$HOLD"; echo training
            n=0; while [ $((n += 1)) -le 300 ]; do sleep 0.01; done
        fi
        printf '%s\n' "$@" "pid=$$" "gloo=$GLOO_SOCKET_IFNAME" "omp=$OMP_NUM_THREADS"
        echo "fresh_store=$TORCH_DISABLE_SHARE_RDZV_TCP_STORE"
        exit "${STATUS:-0}"
    """,
    "srun": r"""
        while [ "${1#--}" != "$1" ]; do shift; done
        if [ "$*" = "getent ahostsv4 head" ]; then echo "192.0.2.1  STREAM"; else exec "$@"; fi
    """,
    "scontrol": 'if [ "$1" = show ]; then echo "$3" | tr , "\\n"; else echo "scontrol $*"; fi',
    "scancel": 'kill -"${1#--signal=}" "$(cat "$HOLD")"',
}


@pytest.fixture
def start(tmp_path):
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    for name in TOOLS:
        (tmp_path / name).symlink_to(shutil.which(name))
    always = dict.fromkeys(["PATH", "TMPDIR"], str(tmp_path))
    always |= {"PYTHON": sys.executable, "NETWORK": NETWORK}

    def start(script, *overrides, **variables):
        shell = ["bash"] if script.endswith(".sbatch") else []
        return subprocess.Popen(
            [*shell, ROOT / "launch" / script, *overrides],
            env=always | variables,
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    return start


def output(process, status=0):
    lines = process.communicate(timeout=10)[0].splitlines()
    assert process.returncode == status, lines
    return lines


@pytest.mark.parametrize(
    ("variables", "workers", "processes"),
    [({}, 4, 8), ({"WORKERS": "3"}, 3, 6), ({"WORKERS": "64", "PROCESSES": "2"}, 64, 2)],
)
def test_local_starts_a_worker_and_a_shadow_each(start, variables, workers, processes):
    lines = output(start("local.sh", **variables))
    assert lines[0] == str(ROOT / "launch/torchrun.py")
    assert {"--local-addr=127.0.0.1", f"workers={workers}"} <= set(lines)
    assert f"--nproc-per-node={processes}" in lines


@pytest.mark.parametrize("script", ["local.sh", "node.sh"])
def test_the_script_becomes_torchrun_and_passes_overrides_as_typed(start, script):
    overrides = ["out=runs/a b", "problem.widths=[1,2]", "*", "lr=${lr_dual}"]
    process = start(script, *overrides, **JOB)
    lines = output(process)
    assert lines[lines.index("-m") :] == [
        *["-m", "distsgda", "train", "workers=6", *overrides],
        *[f"pid={process.pid}", lines[-3], "omp=1", "fresh_store=1"],
    ]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ["--rdzv-endpoint=192.0.2.1:29400", "--rdzv-conf=is_host=0", "gloo=eth1"]),
        (
            {"RENDEZVOUS": "192.0.2.2:5000", "RDZV_CONF": "join_timeout=9"},
            ["--rdzv-endpoint=192.0.2.2:5000", "--rdzv-conf=is_host=1,join_timeout=9", "gloo=eth1"],
        ),
        ({"GLOO_SOCKET_IFNAME": "ib0", "MAX_RESTARTS": "7"}, ["gloo=ib0", "--max-restarts=7"]),
    ],
)
def test_a_node_finds_its_place_from_the_route(start, variables, expected):
    lines = output(start("node.sh", **JOB | variables))
    always = ["--nnodes=3", "--rdzv-backend=c10d", "--local-addr=192.0.2.2"]
    assert {*always, *expected} <= set(lines)


def test_a_node_reads_the_real_routing_table(start):
    lines = output(start("node.sh", **JOB | {"RENDEZVOUS": "127.0.0.1", "NETWORK": ""}))
    assert {"--local-addr=127.0.0.1", "--rdzv-conf=is_host=1"} <= set(lines)
    assert {"gloo=lo", "gloo=lo0"} & set(lines)


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize("supported", ["python3", "python3.12", None])
def test_make_takes_a_python_that_is_supported(tmp_path, supported):
    for name in ("python3", "python3.12"):
        (tmp_path / name).write_text(f"#!/bin/sh\nexit {int(name != supported)}\n")
        (tmp_path / name).chmod(0o755)
    line = [shutil.which("make"), "--dry-run", "--always-make", "-C", ROOT, "run"]
    made = subprocess.run(line, env={"PATH": tmp_path}, capture_output=True, text=True)
    expected = f"\n{supported} -m venv" if supported else "Install Python 3.11"
    assert expected in made.stdout + made.stderr


@pytest.mark.parametrize(
    ("script", "variables", "message"),
    [
        ("local.sh", {"WORKERS": "four"}, "set WORKERS to a whole number"),
        ("local.sh", {"PROCESSES": "0"}, "set PROCESSES"),
        ("node.sh", {"WORKERS": ""}, "set WORKERS"),
        ("node.sh", {"NODES": ""}, "set NODES"),
        ("node.sh", {"RENDEZVOUS": ""}, "set RENDEZVOUS to HOST"),
        ("node.sh", {"RENDEZVOUS": "unknown"}, "unknown has no IPv4 address"),
        ("node.sh", {"RENDEZVOUS": "debian"}, "debian is 127.0.1.1 here"),
        ("node.sh", {"RENDEZVOUS": "192.0.2.9"}, "no route to 192.0.2.9"),
        ("node.sh", {"LOCAL_ADDR": "192.0.2.9"}, "no interface has the address"),
    ],
)
def test_bad_variables_get_one_line(start, script, variables, message):
    (line,) = output(start(script, **JOB | variables), status=2)
    assert message in line


@pytest.mark.parametrize("status", [0, 2, 75])
def test_slurm_runs_the_node_script_and_passes_its_exit_code_on(start, status):
    lines = output(start("slurm.sbatch", "rounds=9", STATUS=str(status), **SLURM), status)
    expected = {"--rdzv-endpoint=192.0.2.1:24567", "--rdzv-id=1234567", "--nnodes=2", "rounds=9"}
    assert expected <= set(lines)
    assert "scontrol requeue 1234567" not in lines


def test_slurm_saves_and_then_requeues_near_the_time_limit(start, tmp_path):
    process = start("slurm.sbatch", HOLD=str(tmp_path / "pid"), **SLURM)
    assert process.stdout.readline() == "training\n"
    process.send_signal(signal.SIGUSR1)
    assert output(process) == ["saved", "scontrol requeue 1234567"]
