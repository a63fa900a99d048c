"""What is compared with what, and the ratio that each comparison should reach."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.timing import Measurement, python
from distsgda.algorithms import BUILT_IN
from distsgda.config import Config

W5A = "data=w5a samples_per_worker=500"
STUDY = f"{W5A} topology=ring workers=16 replicates.datasets=16 rounds=5000"
GAN = "problem=gan data=mnist workers=4 samples_per_worker=500 lr=2e-4"
GAN_MB = 2_953_745 * 4 / 2**20
Figure = Callable[[Measurement], float]


def rate(run: Measurement) -> float:
    return run.report["steps_per_second"]


def whole_seconds(run: Measurement) -> float:
    return run.seconds


def peak(run: Measurement) -> float:
    return run.peak_mb


@dataclass(frozen=True)
class Workload:
    """The ratio is the figure of `ours` over that of `theirs`, or the figure alone."""

    name: str
    ours: list[str]
    theirs: list[str] | None
    at_least: float | None = None
    at_most: float | None = None
    figure: Figure = rate
    their_figure: Figure | None = None
    unit: str = "steps/s"


def train(settings: str, processes: int | None = None) -> list[str]:
    return python(f"-m distsgda train {settings}", processes)


def targets(root: Path) -> Iterator[Workload]:
    def numpy(options: str = "") -> list[str]:
        return python(f"-m benchmarks.yardsticks.auc_numpy '{root}/w5a' stacked {options}")

    def plain(problem: str, options: str, processes: int | None = None) -> list[str]:
        return python(
            f"-m benchmarks.yardsticks.plain_torch {problem} '{root}' {options}", processes
        )

    def own(name: str, options: str, rounds: int, plain_rounds: int, target: float) -> Workload:
        line = "-m benchmarks.own_model " + options
        ours, theirs = f"distsgda --rounds {rounds}", f"plain --rounds {plain_rounds}"
        return Workload(name, python(f"{line} {ours}"), python(f"{line} {theirs}"), target)

    yield Workload("study", train(STUDY), numpy("--rounds 1000"), 3)
    yield Workload("short-study", train(f"{STUDY} rounds=1000"), numpy("--rounds 1000"))
    single = f"{STUDY} replicates.datasets=1 rounds=20000"
    yield Workload("single", train(single), numpy("--replicates 1 --rounds 5000"), 1)
    for name, k in (("processes", 10), ("chatty", 1)):
        for graph in ("complete", "ring"):
            ours = train(f"{W5A} topology={graph} local_steps={k} rounds=5000", 8)
            theirs = plain("auc", f"--mixing {graph} --local-steps {k} --rounds 200", 8)
            yield Workload(f"{name}-{graph}", ours, theirs, 4)
    for batch, rounds, target in ((64, 50, 2), (1, 200, 3)):
        theirs = plain("gan", f"--local-steps 5 --batch {batch} --rounds 6")
        yield Workload(
            f"gan-{batch}", train(f"{GAN} batch_size={batch} rounds={rounds}"), theirs, target
        )
    theirs = plain("gan", "--local-steps 5 --batch 64 --mixing ring --rounds 8", 8)
    yield Workload("gan-processes", train(f"{GAN} topology=ring rounds=50", 8), theirs, 2)
    yield own("own-mlp", "mlp", 3000, 50, 10)
    yield own("own-conv", "conv", 20, 8, 1)

    other = "data=w5a topology=ring workers=32 samples_per_worker=250 local_steps=25"
    theirs = numpy("--workers 32 --samples 250 --local-steps 25 --replicates 6 --rounds 500")
    yield Workload("other-study", train(f"{other} replicates.datasets=6 rounds=2000"), theirs)
    other = f"{W5A} topology=ring workers=10 local_steps=6 batch_size=16 replicates.datasets=12"
    theirs = numpy("--workers 10 --local-steps 6 --batch 16 --replicates 12 --rounds 300")
    yield Workload("other-batch", train(f"{other} rounds=2000"), theirs)
    ours = train(f"{GAN} workers=6 local_steps=3 batch_size=24 topology=ring rounds=50")
    theirs = plain("gan", "--workers 6 --local-steps 3 --batch 24 --mixing ring --rounds 6")
    yield Workload("other-gan", ours, theirs)
    ours = train(f"{GAN} workers=3 local_steps=3 batch_size=24 rounds=80", 6)
    theirs = plain("gan", "--local-steps 3 --batch 24 --mixing complete --rounds 12", 6)
    yield Workload("other-gan-processes", ours, theirs)
    yield own("other-mlp", "mlp --width 50 --workers 12 --batch 8 --local-steps 4", 6000, 80, 10)
    if torch.cuda.is_available():
        ours = train(f"{GAN} workers=16 device=cuda rounds=200")
        theirs = plain("gan", "--workers 16 --local-steps 5 --batch 64 --rounds 10 --device cuda")
        yield Workload("gan-gpu", ours, theirs, 5)


def rules() -> Iterator[Workload]:
    """The time of a gradient evaluation on the study workload, against plain SGDA's."""
    for name, rule in BUILT_IN.items():
        count = rule().gradients_per_step
        if name != "sgda":
            yield Workload(
                f"rule-{name}",
                train(f"{STUDY} algorithm={name} lr=0.01"),
                train(f"{STUDY} lr=0.01"),
                at_most=2,
                figure=lambda run, count=count: 1e9 / rate(run) / count,
                their_figure=lambda run: 1e9 / rate(run),
                unit="ns a gradient",
            )


def costs(scratch: Path) -> Iterator[Workload]:
    def limit(
        name: str, ours: list[str], theirs: list[str] | None, most: float, figure: Figure, unit: str
    ) -> Workload:
        return Workload(name, ours, theirs, at_most=most, figure=figure, unit=unit)

    def reported(key: str) -> Figure:
        return lambda run: run.report[key]

    def evaluating(run: Measurement) -> float:
        return run.report["time_shares"]["evaluating"]

    def checkpointing(run: Measurement) -> float:
        """The one checkpoint of a short run, against the default time between two."""
        seconds = run.report["time_shares"]["checkpoints"] * run.report["loop_seconds"]
        return seconds / Config.checkpoint_seconds

    yield limit("start-up", train(""), python("-c 'import torch'"), 5, whole_seconds, "s")
    ring = "data=mnist topology=ring samples_per_worker=13 engine=compiled"
    many, few = (train(f"{ring} workers={m} rounds={t}") for m, t in ((4096, 200), (16, 10000)))
    yield Workload("4096-workers", many, few, at_least=0.5)
    long, short = (train(f"{STUDY} rounds={rounds}") for rounds in (20000, 5000))
    yield limit("memory-by-rounds", long, short, 1.1, peak, "MB")
    for workers in (4, 16):
        settings = f"{GAN} workers={workers} rounds=2"
        allowed = (1.5 * 2 * workers + 3) * GAN_MB
        empty = train(f"{settings} problem.widths=[1] engine=inplace")
        memory = limit(f"memory-gan-{workers}", train(settings), empty, 1, peak, "MB")
        yield replace(memory, their_figure=lambda run, allowed=allowed: run.peak_mb + allowed)
    for name, settings in (("auc", ""), ("study", STUDY), ("quadratic", "problem=quadratic")):
        yield limit(f"evaluation-{name}", train(settings), None, 0.2, evaluating, "share")
    saved = train(f"{GAN} workers=8 rounds=4 checkpoint_every=2")
    yield limit("checkpoints", saved, None, 0.03, checkpointing, "share")
    large, small = (python(f"-m benchmarks.loading '{scratch}/{n}.csv'") for n in (10**6, 10**5))
    yield limit("million-rows", large, small, 10, reported("seconds"), "s")
    own = "-m benchmarks.own_model mlp distsgda --rounds 1500 --workers"
    wide, usual = python(f"{own} 80"), python(f"{own} 8")
    yield limit("own-mlp-tenfold", wide, usual, 10, reported("loop_seconds"), "s")
    plain = "-m benchmarks.own_model mlp distsgda --rounds 3000"
    dropping = python(f"{plain} --dropout 0.1")
    yield limit("own-mlp-dropout", dropping, python(plain), 1.5, reported("loop_seconds"), "s")


def studies() -> Iterator[Workload]:
    def overall_rate(run: Measurement) -> float:
        """All the settings' steps over the study's whole time, start-up and report included."""
        return sum(s["steps_per_second"] * s["loop_seconds"] for s in run.settings) / run.seconds

    paper = python("-m distsgda study paper_auc")
    yield Workload("paper_auc", paper, None, at_most=180, figure=whole_seconds, unit="s")
    settings = STUDY.replace("rounds=5000", "rounds=20000")
    swept = python(f"-m distsgda study {settings} lr=0.02,0.03,0.05,0.1,0.15,0.2")
    yield Workload("whole-study", swept, train(settings), 0.8, None, overall_rate, rate)


def peers(root: Path) -> Iterator[Workload]:
    """Published code has no shadow run, so ours runs without one too."""

    def pair(name: str, settings: str, peer: str, options: str) -> Workload:
        theirs = python(f"-m benchmarks.peers.averaging {peer} '{root}' {options}", 4)
        return Workload(name, train(f"{settings} workers=4 shadow=off", 4), theirs, 2)

    k1, k10 = (f"{W5A} local_steps={k} rounds=5000" for k in (1, 10))
    yield pair("periodic-auc", k10, "periodic auc", "--local-steps 10 --rounds 300")
    yield pair("periodic-chatty", k1, "periodic auc", "--rounds 500")
    yield pair(
        "periodic-gan", f"{GAN} rounds=50", "periodic gan", "--batch 64 --local-steps 5 --rounds 10"
    )
    if find_spec("decent_dp"):
        yield pair("decent-complete", k1, "decent auc", "--rounds 500")
        yield pair(
            "decent-pairwise",
            f"{k1} topology=one_peer",
            "decent auc",
            "--mixing ring --rounds 1000",
        )
        yield pair(
            "decent-gan", f"{GAN} local_steps=1 rounds=150", "decent gan", "--batch 64 --rounds 40"
        )
    if find_spec("pfl"):
        ours = train(f"{W5A} workers=16 shadow=off rounds=500")
        yield Workload("pfl", ours, python(f"-m benchmarks.peers.federated '{root}'"), 2)
