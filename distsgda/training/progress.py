"""What a checkpoint remembers besides the replicas."""

from dataclasses import dataclass, field, replace
from typing import Any

from distsgda.comm.world import World
from distsgda.errors import InputError
from distsgda.training.costs import most_held
from distsgda.training.experiment import Experiment
from distsgda.training.resources import choose_threads


@dataclass
class Progress:
    """A field that is added later needs a default, so that older checkpoints still load."""

    engine: str
    threads: int
    replicas_held: int
    """Engine and threads affect rounding, so a run that resumes in the same layout reuses them."""
    round: int = 0
    columns: list[str] = field(default_factory=list)
    """The metrics that `metrics.csv` began with, which a later release keeps to."""
    evaluated: int = 0
    """The round that `estimates` belong to."""
    estimates: dict[str, tuple[float, ...]] = field(default_factory=dict)
    intervals_since: int = 0
    """The first round whose intervals count the chance in the test rows and the training file."""
    mostly_rounding: list[str] = field(default_factory=list)
    """The stability figures among `estimates` that rounding may mostly account for."""
    pace: float = 0.0
    """That of `DivergenceCheck`."""
    bytes_sent: int = 0
    seconds: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # JSON holds NaN and infinity as text.
        self.estimates = {name: tuple(map(float, ends)) for name, ends in self.estimates.items()}


def first_progress(experiment: Experiment, world: World, stored: dict[str, Any] | None) -> Progress:
    """Where this attempt starts: at round 0, or at the checkpoint that has `stored` it."""
    config = experiment.config
    held = most_held(experiment) * len(experiment.layout.sides)
    threads = choose_threads(experiment, len(world.local_ranks))
    progress = Progress(**stored) if stored else Progress("auto", threads, held)
    if progress.round > config.rounds or progress.evaluated < progress.round == config.rounds:
        raise InputError(
            f"This run has a checkpoint at round {progress.round}, and rounds={config.rounds}: "
            "ask for more rounds than that, or choose another out=."
        )
    if progress.replicas_held != held:
        progress = replace(progress, engine="auto", threads=threads, replicas_held=held)
    # Twins must round alike, so the ranks of a host take the thread count of its first.
    wanted = world.gather(config.threads or progress.threads)
    return replace(progress, threads=wanted[world.hosts[world.rank]])
