"""`distsgda train` on real ranks with real exit codes, and what it leaves in a run folder."""

import ctypes
import json
import os
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from support import PROCESSES, SECONDS, free_port

from distsgda.cli import main


@dataclass
class Host:
    """Hosts with different directories share no disk."""

    processes: int = 1
    directory: str = "."
    overrides: list = field(default_factory=list)
    namespace: str | None = None
    address: str = "127.0.0.1"


class Job:
    """Forked ranks in the environment that torchrun gives. Each calls `prepare(rank, pids)`."""

    def __init__(self, overrides, hosts=1, prepare=None):
        hosts = [Host(hosts)] if isinstance(hosts, int) else hosts
        size, port = sum(host.processes for host in hosts), free_port()
        self._logs = tempfile.TemporaryDirectory()
        self.ranks, self.pids = [], PROCESSES.Array("i", size, lock=False)
        for number, host in enumerate(hosts):
            Path(host.directory).mkdir(exist_ok=True)
            for local in range(host.processes):
                rank = len(self.ranks)
                launch = {
                    "RANK": rank,
                    "LOCAL_RANK": local,
                    "GROUP_RANK": number,
                    "WORLD_SIZE": size,
                    "LOCAL_WORLD_SIZE": host.processes,
                    "MASTER_ADDR": hosts[0].address,
                    "MASTER_PORT": port,
                    "GLOO_SOCKET_IFNAME": "eth0" if host.namespace else "lo",
                }
                variables = {**os.environ, **(launch if size > 1 else {})}
                arguments = [*overrides, *host.overrides]
                place = Path(host.directory).absolute(), host.namespace, self._log(rank)
                inputs = variables, place, arguments, prepare, rank, self.pids
                self.ranks.append(PROCESSES.Process(target=_rank, args=inputs, daemon=True))
        for rank, process in enumerate(self.ranks):
            process.start()
            self.pids[rank] = process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.ranks:
            process.kill()
            process.join()
        self._logs.cleanup()

    def codes(self, ranks=None):
        """Wait for these ranks, or all. A rank that a signal ended has the negative number."""
        waited = self.ranks if ranks is None else [self.ranks[rank] for rank in ranks]
        for process in waited:
            process.join(SECONDS)
            assert process.exitcode is not None, f"a rank hangs:\n{self.text()}"
        return [process.exitcode for process in waited]

    def text(self, *ranks):
        logs = map(self._log, ranks or range(len(self.ranks)))
        return "".join(log.read_text() for log in logs if log.exists())

    def _log(self, rank):
        return Path(self._logs.name, str(rank))


def _rank(variables, place, arguments, prepare, rank, pids):
    directory, namespace, log = place
    os.environ.clear()
    os.environ.update({name: str(value) for name, value in variables.items()})
    os.chdir(directory)
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    if namespace:
        with Path("/run/netns", namespace).open() as handle:
            assert ctypes.CDLL(None).setns(handle.fileno(), 0) == 0
    if prepare:
        prepare(rank, pids)
    sys.argv[1:] = ["train", *arguments]
    main()


def train(overrides, hosts=1, prepare=None, code=0):
    """Run a job whose ranks all end with `code`, and return what they printed."""
    with Job(overrides, hosts, prepare) as job:
        assert set(job.codes()) == {code}, f"{job.codes()}\n{job.text()}"
        return job.text()


def wait_until(condition):
    deadline = time.monotonic() + SECONDS
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def saved_rounds(folder):
    return sorted(int(path.name[6:]) for path in Path(folder).glob("checkpoints/round-*"))


def scalars(folder):
    """Every point in the event files, as TensorBoard's reader finds them: repeats included."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    return [
        (value.tag, event.step, repr(value.simple_value))
        for file in Path(folder, "tensorboard").glob("*tfevents*")
        for event in LegacyEventFileLoader(str(file)).Load()
        for value in event.summary.value
        if value.HasField("simple_value")
    ]


def assert_identical(found, expected):
    """Two run folders hold the same results, bit for bit."""
    for name in ("model.safetensors", "metrics.csv", "aggregate.csv", "neighbours.csv"):
        assert Path(found, name).read_bytes() == Path(expected, name).read_bytes(), name
    for key in ("status", "round", "metrics", "intervals", "replacements"):
        assert summary(found)[key] == summary(expected)[key], key
    assert scalars(found) == scalars(expected) != []


def assert_close(found, expected):
    """Two run folders hold the same results up to float64's rounding, with each round once."""
    import torch
    from support import assert_same_metrics

    import distsgda

    ours, theirs = distsgda.load(found), distsgda.load(expected)
    assert_same_metrics(ours.metrics, theirs.metrics)
    torch.testing.assert_close(dict(ours.tensors), dict(theirs.tensors), rtol=1e-9, atol=1e-9)
    points = [point[:2] for point in scalars(found)]
    assert sorted(points) == sorted({point[:2] for point in scalars(expected)})
