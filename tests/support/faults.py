"""Real signals at chosen moments of a run, and what has to follow from each.

A moment is found by watching one rank's file operations through Python's audit hook, so the
product runs as it is and a seed names the same moments on any machine.
"""

import os
import re
import signal
import sys
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
from jobs import Host, Job, assert_identical, summary, train, wait_until

FILE_EVENTS = {"open", "os.mkdir", "os.remove", "os.rename", "os.rmdir"}
# For each moment: the files that mark it, the most operations on them that may come before the
# signal, and the longest further delay in seconds.
MOMENTS = {
    "connecting": ("", 1, 0.3),
    "opening": ("^run/", 12, 0),
    "training": (r"^run/metrics\.csv", 3, 0.02),
    "saving": (r"^run/checkpoints/\.partial", 40, 0),
    "closing": (r"^run/\.model", 3, 0),
}
EARLY = ("connecting", "opening")
SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP)
TIMEOUT = float(os.environ.get("CHAOS_TIMEOUT", 4))
"""Seconds that ranks wait for one that is stopped. A very busy machine needs more."""
SLACK = TIMEOUT * 0.9
"""What they may then take to leave: too little for waiting a second time."""

# With few samples the replaced ones are soon drawn, so that mixing up the sides would show.
COMMON = ["out=run", "samples_per_worker=8", "local_steps=2", "eval_every=7", "checkpoint_every=4"]
SCENES = {
    "group": ([Host(4)], ["shadow=group", "workers=5", "topology=ring", "algorithm=adam"]),
    "inline": (
        [Host(3)],
        ["shadow=inline", "workers=4", "problem=quadratic", "correction=tracking"],
    ),
    "group, two disks": (
        [Host(2), Host(2, "mirror")],
        ["shadow=group", "workers=2", "problem=gan", "problem.widths=[8]", "problem.latent=4"],
    ),
    "inline, two disks": (
        [Host(1), Host(1, "mirror")],
        ["shadow=inline", "workers=4", "topology=ring", "compression=topk", "replicates.seeds=2"],
    ),
}


@dataclass(frozen=True)
class Fault:
    """Sent from inside the `watcher` rank, after `count` operations on files that match."""

    signal: signal.Signals
    victim: int = 0
    moment: str = "training"
    count: int = 1
    delay: float = 0.0
    watcher: int = 0
    pattern: str | None = None
    receipt: str = "fired"

    def __call__(self, rank, pids):
        if rank != self.watcher:
            return
        wait_until(lambda: pids[self.victim])
        pattern, left = re.compile(self.pattern or MOMENTS[self.moment][0]), self.count
        timer = threading.Timer(self.delay, self._fire, [pids[self.victim]])

        def watch(event, arguments):
            nonlocal left
            if event not in FILE_EVENTS or threading.current_thread() is timer:
                return
            path = str(arguments[0])
            if left and pattern.search(path) and not (left := left - 1):
                timer.start()
            # However quick the machine, the run gets no further than its next checkpoint.
            if not left and (not self.delay or "checkpoints/.partial" in path):
                timer.join()

        sys.addaudithook(watch)

    def _fire(self, pid):
        Path(self.receipt).write_text(str(time.monotonic()))
        os.kill(pid, self.signal)


def random_fault(random, hosts, moments, signals=SIGNALS):
    moment = random.choice(moments)
    _, most, longest = MOMENTS[moment]
    # A start may take a minute, so a rank that is stopped then would hold up the test.
    number = random.choice([s for s in signals if s != signal.SIGSTOP or moment not in EARLY])
    victim = random.randrange(sum(host.processes for host in hosts))
    mirrors = moment == "saving" and len(hosts) > 1 and random.random() < 0.5
    count, delay = random.randint(1, most), random.uniform(0, longest)
    watcher = hosts[0].processes if mirrors else 0
    return Fault(number, victim, moment, count, delay, watcher)


def inflict(fault, overrides, hosts):
    """Run into the fault, check how the ranks end, and return the seconds that this took them."""
    stops = fault.signal == signal.SIGSTOP
    fault = replace(fault, receipt=str(Path(fault.receipt).absolute()))
    Path(fault.receipt).unlink(missing_ok=True)
    with Job([*overrides, *([f"timeout={TIMEOUT}"] if stops else [])], hosts, fault) as job:
        others = [rank for rank in range(len(job.ranks)) if rank != fault.victim]
        if not stops:
            (code,) = job.codes([fault.victim])
        if fault.moment in EARLY:  # As torchrun does: the rest may still be trying to connect.
            for rank in others:
                job.ranks[rank].terminate()
        codes = job.codes(others)
        report = f"{fault} gave {codes}:\n{job.text()}"
        assert Path(fault.receipt).exists(), f"It never fired. {report}"
        seconds = time.monotonic() - float(Path(fault.receipt).read_text())
        if stops:
            assert psutil.Process(job.pids[fault.victim]).status() == psutil.STATUS_STOPPED, report
            assert seconds < TIMEOUT + SLACK, report
        else:
            assert code in _victim_codes(fault), f"{code} for the victim. {report}"
        assert "Traceback" not in job.text(), report
        if fault.moment in EARLY:
            assert 0 not in codes, report
        elif fault.signal == signal.SIGTERM:
            assert codes == [code] * len(others), report
        else:
            assert codes == [4] * len(others), report
            assert all("was waiting for" in job.text(rank) for rank in others), report
    return seconds


def _victim_codes(fault):
    if fault.signal == signal.SIGKILL:
        return [-signal.SIGKILL]
    if fault.moment in EARLY:  # Before it trains there is nothing to save.
        return [-signal.SIGTERM, 75]
    return [75]


def survive(scene, faults, undisturbed, rounds=60):
    """Put one run through the faults in turn, finish it, and compare it with `undisturbed`."""
    hosts, overrides = SCENES[scene]
    overrides = [*COMMON, *overrides, f"rounds={rounds}"]
    seconds = [inflict(fault, overrides, hosts) for fault in faults]
    text = train(overrides, hosts)
    assert "damaged" not in text, text
    assert_identical("run", undisturbed)
    return seconds


def undisturbed_run(scene, directory, rounds=60):
    hosts, overrides = SCENES[scene]
    directory.mkdir(parents=True, exist_ok=True)
    moved = [Host(host.processes, str(directory / host.directory)) for host in hosts]
    train([*COMMON, *overrides, f"rounds={rounds}"], moved)
    assert summary(directory / "run")["metrics"]["stability/argument"] > 0
    return directory / "run"
