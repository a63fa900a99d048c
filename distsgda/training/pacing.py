"""How a run is cut up in time: blocks of rounds, evaluations and pictures."""

import math
from dataclasses import dataclass

from distsgda.measure.exact_risks import has_closed_forms
from distsgda.training.costs import (
    PER_BYTE,
    PER_CALL,
    PER_COMPILED_CALL,
    PER_MESSAGE,
    PER_MULTIPLY,
    PER_SORTED_ROW,
    most_held,
    multiplies,
    step_seconds,
)
from distsgda.training.experiment import Experiment

BLOCK_SECONDS = 0.25
"""Signals, divergence and the progress bar are attended to between blocks."""
LONGEST_BLOCK = 1000
SWAP_STEPS = 200
"""A batch of replicates takes at least this many steps before the next is read from disk."""
EVALUATION_SHARE, MOST_EVALUATIONS = 0.07, 100
MOST_PICTURES, STEPS_PER_PICTURE = 20, 100


@dataclass(frozen=True)
class Pacing:
    rounds: int
    block: int
    eval_every: int
    picture_every: int | None
    checkpoint_every: int | None

    def block_after(self, done: int) -> range:
        periods = self.block, self.eval_every, self.picture_every, self.checkpoint_every
        last = min(self.rounds, *((done // period + 1) * period for period in periods if period))
        return range(done + 1, last + 1)

    def evaluates(self, round: int) -> bool:
        return round % self.eval_every == 0 or round == self.rounds

    def draws_pictures(self, round: int) -> bool:
        """More often than a network is evaluated, since pictures need no pass over the data."""
        every = self.picture_every
        return every is not None and (round % every == 0 or round == self.rounds)


def choose_pacing(
    experiment: Experiment, engine: str, lanes: int, swapping: bool, rows: int
) -> Pacing:
    """`rows` counts S and the test set, over all processes."""
    config, layout = experiment.config, experiment.layout
    replicas = config.replicates.count * most_held(experiment) / lanes
    calls = {"compiled": PER_COMPILED_CALL, "vectorised": PER_CALL}
    step = calls.get(engine, 2 * replicas * PER_CALL) + replicas * step_seconds(experiment)
    round = (
        len(layout.sides) * config.local_steps * step + PER_MESSAGE * (layout.processes - 1) ** 0.5
    )
    block = max(BLOCK_SECONDS / round, swapping * SWAP_STEPS / config.local_steps)
    eval_every = config.eval_every or _eval_every(experiment, rows)
    spacing = max(config.rounds / MOST_PICTURES, STEPS_PER_PICTURE / config.local_steps)
    picture_every = _round_up(spacing) if experiment.game.problem.pictures else None
    block = min(_round_up(block), LONGEST_BLOCK)
    return Pacing(config.rounds, block, eval_every, picture_every, config.checkpoint_every)


def _eval_every(experiment: Experiment, rows: int) -> int:
    """As often as a small share of the run's time allows, and alike in every layout."""
    config, game = experiment.config, experiment.game
    if config.risks == "estimate":  # One evaluation solves several problems to the end.
        return config.rounds
    replicates, workers = config.replicates.count, experiment.layout.workers
    steps = 2 * config.rounds * config.local_steps
    training = steps * replicates * workers * step_seconds(experiment) + min(steps * PER_CALL, 2)
    models = replicates * (2 if config.average else 1)
    evaluation = 0.002 + rows * multiplies(experiment) * (4 * PER_BYTE + models * PER_MULTIPLY)
    if game.problem.scores:
        evaluation += models * rows * PER_SORTED_ROW
    if not has_closed_forms(config, game):
        evaluation += models * 2 * workers * PER_CALL
    count = min(MOST_EVALUATIONS, EVALUATION_SHARE * training / evaluation)
    return _round_up(config.rounds / max(count, 1))


def _round_up(number: float) -> int:
    """The next of 1, 2, 5, 10, 20, …"""
    decade = 10 ** max(0, math.floor(math.log10(number)))
    return next(factor * decade for factor in (1, 2, 5, 10) if factor * decade >= number)
