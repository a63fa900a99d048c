"""AUC maximisation with the square loss, as a saddle-point problem (Ying, Wen and Lyu 2016)."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from distsgda.data.facts import DataFacts
from distsgda.data.rows import Batch
from distsgda.errors import InputError
from distsgda.problems.auc_exact import auc_constants, auc_exact
from distsgda.problems.problem import Problem
from distsgda.problems.projections import Ball, Box


class _Scored(nn.Module):
    """A scoring module together with a and b, the mean scores of the two classes."""

    def __init__(self, scorer: nn.Module) -> None:
        super().__init__()
        self.scorer = scorer
        self.a = nn.Parameter(torch.zeros(()))
        self.b = nn.Parameter(torch.zeros(()))


def _one_a_row(scores: Any, rows: int) -> Tensor:
    if isinstance(scores, Tensor) and scores.numel() == rows:
        return scores.reshape(rows)
    got = (
        f"the shape {list(scores.shape)}"
        if isinstance(scores, Tensor)
        else f"a {type(scores).__name__}"
    )
    raise InputError(
        f"The scorer must give one score a row, and gave {got} for {rows} rows. End it in a layer "
        "with one output, or return the difference of its two logits."
    )


def auc(*, data: DataFacts, radius: float | None = None, scorer: Any = None) -> Problem:
    """x = (w, a, b) against y = α. `scorer` is a module to use in place of features · w."""
    p = data.positive_rate
    if p is None or (data.features is None and scorer is None):
        raise InputError("problem=auc needs data as (features, labels), with two label values.")
    if radius is not None and not 0 < radius < math.inf:
        raise InputError(f"problem.radius={radius} is not allowed: use a positive number or null.")
    if scorer is not None and (radius is not None or data.sparse):
        raise InputError("problem.scorer needs dense features and problem.radius=null.")

    def scores(x: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        rows, labels = batch
        if scorer is None and isinstance(rows, Tensor):
            rows = rows.to(x["w"].dtype)  # Counts and flags may come as integers.
        h = rows @ x["w"] if scorer is None else _one_a_row(x.scorer(rows), len(labels))
        return h, (labels.reshape(h.shape) == data.positive_label).to(h.dtype)

    def loss(x: Any, y: Mapping[str, Tensor], batch: Batch) -> Tensor:
        h, positive = scores(x, batch)
        a, b = (x["a"], x["b"]) if scorer is None else (x.a, x.b)
        alpha = y["alpha"]
        up, down = (1 - p) * positive, p * (1 - positive)
        spread = up * (h - a) ** 2 + down * (h - b) ** 2
        return (spread + 2 * (1 + alpha) * (down - up) * h).mean() - p * (1 - p) * alpha**2

    linear = {"w": torch.zeros(data.features or 0), "a": torch.zeros(()), "b": torch.zeros(())}
    x = linear if scorer is None else _Scored(scorer)
    problem = Problem(x, {"alpha": torch.zeros(())}, loss, scores=scores)
    if scorer is None:
        problem.exact = auc_exact(p, radius, data)
    if scorer is None and radius is None:
        # The start has 0, and the saddle point at least -p(1-p). This is twice the margin off.
        problem.objective_limit = 4 * p * (1 - p)
    if radius is not None:
        assert data.largest_row_norm is not None
        problem.constants = auc_constants(p, radius, data.largest_row_norm)
        problem.project_x = {"w": Ball(radius), **dict.fromkeys("ab", Box(-radius, radius))}
        problem.project_y = Box(-2 * radius, 2 * radius)
    return problem
