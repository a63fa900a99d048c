"""Every setting with its type, default and allowed values. `docs/settings.md` explains them."""

import re
from dataclasses import dataclass, field
from typing import Any

from distsgda.config.fields import allowed, at_least, one_of, positive, share, up_to

FROM_PYTHON = "python"
"""What stored settings call data, a graph, an optimizer or a schedule that came as an object."""

OPTIMIZERS = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW", "rmsprop": "RMSprop"}
"""The optimizers that settings can name, and their classes in torch.optim."""

MOST_WORKERS = 2**20
MOST_REPLICATES, MOST_ROUNDS, MOST_BATCH = 10**6, 10**12, 10**8


def _is_encoding(name: str) -> bool:
    try:
        "a".encode(name)
    except LookupError:
        return False
    return True


@dataclass
class DataConfig:
    """The `data.*` settings: which data, and how it is read, normalised and partitioned."""

    name: str = one_of("digits", "w5a", "mnist", "adult", "file", FROM_PYTHON)
    root: str | None = None
    form: str = one_of("rows", "images")
    normalize: str | None = one_of(None, "l2", "scaled_l2", "standard", "clipped", "none")
    sparse: bool | None = None
    max_gb: float | None = positive(None)

    partition: str = one_of("iid", "contiguous", "dirichlet", "sorted", "column")
    alpha: float = positive(0.5)
    test_fraction: float = allowed(0.2, lambda part: 0 <= part < 1, "at least 0 and below 1")
    validation_fraction: float = allowed(0.0, lambda part: 0 <= part < 1, "at least 0 and below 1")
    split_seed: int = at_least(0, default=0)

    # These take one value or a list, and a column or a class may go by a number.
    path: Any = None
    test_path: Any = None
    label: Any = None
    positive: Any = None
    features: Any = None
    drop: Any = None
    group: Any = None
    site: Any = None
    categorical: Any = None
    missing: Any = None

    # Unset, these are found from the file.
    format: str | None = one_of(
        None, "libsvm", "csv", "tsv", "parquet", "xlsx", "arff", "leaf", "npz"
    )
    delimiter: str | None = one_of(None, "comma", "semicolon", "tab", "pipe", "space")
    decimal: str | None = one_of(None, "point", "comma")
    encoding: str | None = allowed(None, _is_encoding, "an encoding such as cp1252 or utf-16")
    header: bool | None = None
    sheet: str | None = None
    skip_rows: int = at_least(0, default=0)


@dataclass
class TopologyConfig:
    """The `topology.*` settings: the graph on which workers mix."""

    name: str = one_of(
        "complete",
        "exponential",
        "ring",
        "meshgrid",
        "star",
        "torus",
        "hypercube",
        "random_regular",
        "one_peer",
        "matching",
        "file",
        FROM_PYTHON,
    )
    path: str | None = None
    """For `file`: an edge list, a matrix, or a GML, GraphML, Pajek or Matrix Market file."""
    format: str | None = one_of(None, "edges", "adjacency")
    """For `file`: how to take a table that could be read in two ways."""
    degree: int | None = up_to(MOST_WORKERS, default=None)
    """For `random_regular`: links a worker. Unset, it is 4, or all the others if they are fewer."""


@dataclass
class ScheduleConfig:
    """The `schedule.*` settings: how the learning rates change. Lengths count rounds."""

    name: str = one_of("fixed", "decay", "cosine", "linear", "step", FROM_PYTHON)
    warmup: int = allowed(0, lambda count: 0 <= count <= MOST_ROUNDS, f"0 to {MOST_ROUNDS:,}")
    alpha: float = at_least(0, default=0.0)
    """For `decay`: step k (from 0) of round t (from 1) runs at lr / ((k+1)^alpha · t^beta)."""
    beta: float = at_least(0, default=0.0)
    horizon: int | None = up_to(MOST_ROUNDS, default=None)
    """`cosine` and `linear` fall to lr · `final` by this round. Unset, it is `rounds`."""
    final: float = allowed(0.0, lambda factor: 0 <= factor <= 1, "at least 0 and at most 1")
    step_size: int | None = up_to(MOST_ROUNDS, default=None)
    """For `step`, which multiplies the rate by `gamma` after every so many rounds."""
    gamma: float | None = share(None)


@dataclass
class OptimizerConfig:
    """The `optimizer.*` settings, by torch's names. An unset option has torch's default."""

    name: str = one_of(*OPTIMIZERS, FROM_PYTHON)
    weight_decay: float | None = at_least(0, default=None)
    momentum: float | None = at_least(0, default=None)
    dampening: float | None = at_least(0, default=None)
    nesterov: bool | None = None
    betas: list[float] | None = allowed(  # noqa: RUF009
        None,
        lambda betas: len(betas) == 2 and all(isinstance(b, float) and 0 <= b < 1 for b in betas),
        "two numbers, at least 0 and below 1",
    )
    eps: float | None = positive(None)
    amsgrad: bool | None = None
    alpha: float | None = allowed(None, lambda alpha: 0 <= alpha < 1, "at least 0 and below 1")
    centered: bool | None = None

    @property
    def options(self) -> dict[str, Any]:
        """Those that are set."""
        return {k: v for k, v in vars(self).items() if k != "name" and v is not None}


@dataclass
class DualOptimizerConfig(OptimizerConfig):
    """The `optimizer_dual.*` settings. `same` is `optimizer`, with any options set here."""

    name: str = one_of("same", *OPTIMIZERS, FROM_PYTHON)


@dataclass
class CompressionConfig:
    """The `compression.*` settings: how models are compressed when they are sent."""

    name: str = one_of("none", "bfloat16", "topk")
    fraction: float | None = share(None)
    step: float | None = share(None)


@dataclass
class ReplicatesConfig:
    """The `replicates.*` settings. Replicate r uses data construction r // seeds."""

    datasets: int = up_to(MOST_REPLICATES, default=1)
    seeds: int = up_to(MOST_REPLICATES, default=1)

    @property
    def count(self) -> int:
        return self.datasets * self.seeds


@dataclass
class EarlyStoppingConfig:
    """The `early_stopping.*` settings: the arguments of `distsgda.EarlyStopping`."""

    metric: str | None = None
    patience: int = at_least(1, default=5)
    mode: str | None = one_of(None, "min", "max")
    min_delta: float = at_least(0, default=0.0)


@dataclass
class SolverConfig:
    """The `solver.*` settings, for the inner optimisation that estimates risks."""

    steps: int = up_to(10**9, default=200)


@dataclass
class Config:
    """All the settings of one run."""

    # The options of a problem or an algorithm are typed by the signature of what builds it.
    problem: dict[str, Any] = field(default_factory=dict)
    algorithm: dict[str, Any] = field(default_factory=dict)
    data: DataConfig = field(default_factory=DataConfig)
    topology: TopologyConfig = field(default_factory=TopologyConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    optimizer_dual: DualOptimizerConfig = field(default_factory=DualOptimizerConfig)
    compression: CompressionConfig = field(default_factory=CompressionConfig)

    workers: int | None = up_to(MOST_WORKERS, default=None)
    samples_per_worker: int | None = up_to(10**9, default=None)
    rounds: int = up_to(MOST_ROUNDS, default=100)
    local_steps: int = up_to(10**8, default=10)
    batch_size: int | str = allowed(
        16,
        lambda size: size == "full" or (isinstance(size, int) and 0 < size <= MOST_BATCH),
        f"1 to {MOST_BATCH:,}, or full",
    )
    sampling: str = one_of("replacement", "epochs")
    lr: float | None = at_least(0, default=0.01)
    """None leaves it to a built-in problem, which chooses it from the data."""
    lr_dual: float | None = at_least(0, default=None)
    clip_norm: float | None = positive(None)
    mix_state: bool = False
    correction: str = one_of("none", "tracking")
    participation: float = share(1.0)
    perturb: str = one_of("per_worker", "single", "extreme", "none")
    seed: int = allowed(0, lambda seed: 0 <= seed < 2**63, "a whole number from 0 to 2^63 - 1")
    replicates: ReplicatesConfig = field(default_factory=ReplicatesConfig)
    dtype: str = one_of("float32", "float64")

    average: bool | None = None
    risks: str = one_of("auto", "estimate", "off")
    solver: SolverConfig = field(default_factory=SolverConfig)
    eval_every: int | None = up_to(MOST_ROUNDS, default=None)
    early_stopping: EarlyStoppingConfig = field(default_factory=EarlyStoppingConfig)
    callbacks: list[str] = field(default_factory=list)
    """Each as `module.function`. From Python, `train` also takes the functions themselves."""

    shadow: str = one_of("auto", "group", "inline", "off")
    allreduce: str = one_of("auto", "native")
    shared_memory: bool = True
    device: str = allowed(
        "cpu", lambda name: bool(re.fullmatch(r"cpu|cuda(:\d+)?", name)), "cpu, cuda or cuda:N"
    )
    engine: str = one_of("auto", "vectorised", "compiled", "inplace", "loop")
    threads: int | None = up_to(1024, default=None)
    memory_gb: float | None = positive(None)
    timeout: float = allowed(
        300.0, lambda seconds: 0 < seconds <= 1e9, "a positive number up to 1e9"
    )
    checkpoints: bool = True
    checkpoint_every: int | None = up_to(MOST_ROUNDS, default=None)
    checkpoint_seconds: float = positive(120.0)
    start_from: str | None = None
    out: str | None = None

    @property
    def rates(self) -> tuple[float, float]:
        """The learning rates of x and y, once the run has chosen an unset `lr`."""
        assert self.lr is not None
        return self.lr, self.lr if self.lr_dual is None else self.lr_dual

    @property
    def horizon(self) -> int | None:
        """The round at which the schedule ends, if it has an end."""
        ends = self.schedule.name in ("cosine", "linear")
        return (self.schedule.horizon or self.rounds) if ends else None


def listed(setting: Any) -> list[Any]:
    """A setting that takes one value or a list, as a list."""
    if setting is None:
        return []
    return list(setting) if isinstance(setting, list | tuple) else [setting]
