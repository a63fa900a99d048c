"""Gradient tracking: c ← c + Wu − u, where u is the mean direction that a round took."""

import numpy as np
import torch

from distsgda.algorithms.schedule import rates
from distsgda.config import Config
from distsgda.engine.stack import CORRECTION, DIRECTION, Stack, Z
from distsgda.problems.game import Game


class Tracking:
    """Updates each worker's correction around the mixing of a round.

    u lies in a mixed slot, so that it travels in the same message as z.
    """

    def __init__(self, config: Config, game: Game, stacks: list[Stack]) -> None:
        self.config, self.rows = config, [stack.rows for stack in stacks]
        self.is_summed = stacks[0].slots[DIRECTION].summed
        spans = game.trained.spans
        first_dual = min(
            (s.start for name, s in spans.items() if name[0] == "y"), default=len(game.start)
        )
        self.is_dual = (torch.arange(len(game.start), device=game.device) >= first_dual).long()

    def before_steps(self) -> None:
        for rows in self.rows:
            if self.is_summed:
                rows[DIRECTION].zero_()
            else:
                rows[DIRECTION].copy_(rows[Z])

    def before_mixing(self, round: int) -> None:
        steps = self.config.local_steps
        totals = rates(self.config, np.arange((round - 1) * steps, round * steps)).sum(0)
        inverses = np.divide(1, totals, out=np.zeros(2), where=totals > 0)
        scale = torch.from_numpy(inverses).to(self.rows[0][Z])[self.is_dual]
        for rows in self.rows:
            total = rows[DIRECTION] if self.is_summed else rows[DIRECTION].sub_(rows[Z])
            rows[CORRECTION] -= total.mul_(scale)

    def after_mixing(self) -> None:
        for rows in self.rows:
            rows[CORRECTION] += rows[DIRECTION]
