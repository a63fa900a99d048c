"""Logistic regression against an adversary who moves every row towards the wrong side."""

import math

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import softplus

from distsgda.data.facts import DataFacts
from distsgda.data.rows import Batch
from distsgda.errors import InputError
from distsgda.problems.problem import Problem, require
from distsgda.problems.projections import Ball, Box, Tensors


def robust_logistic(
    *, data: DataFacts, epsilon: float = 0.02, norm: str = "l2", decay: float = 1e-4
) -> Problem:
    """f = log(1 + exp(−s·(w·(row − s·δ) + b))) + decay·‖w‖²/2, with s = ±1 and ‖δ‖ ≤ epsilon.

    For a linear model one δ is the worst for all rows at once, so this is the same problem as
    giving each row an adversary of its own.
    """
    if data.positive_rate is None or data.features is None:
        raise InputError(
            "problem=robust_logistic needs data as (features, labels), with two label values."
        )
    require("epsilon", epsilon, 0 < epsilon < math.inf, "a positive number")
    require("decay", decay, 0 <= decay < math.inf, "at least 0")
    if norm not in ("l2", "linf"):
        raise InputError(f"problem.norm={norm} is not allowed: use l2 or linf.")

    def scores(x: Tensors, batch: Batch) -> tuple[Tensor, Tensor]:
        rows, labels = batch
        h = rows @ x["w"] + x["b"]
        return h, (labels.reshape(h.shape) == data.positive_label).to(h.dtype)

    def margins(x: Tensors, batch: Batch) -> Tensor:
        h, positive = scores(x, batch)
        return (2 * positive - 1) * h

    def loss(x: Tensors, y: Tensors, batch: Batch) -> Tensor:
        w = x["w"]
        attack = (w * y["delta"]).sum()
        return softplus(attack - margins(x, batch)).mean() + decay / 2 * (w * w).sum()

    def metrics(x: Tensors, y: Tensors, batch: Batch) -> dict[str, Tensor]:
        clean = margins(x, batch)
        worst = clean - epsilon * vector_norm(x["w"], 2 if norm == "l2" else 1)
        return {
            "accuracy": (clean > 0).double().mean(),
            "robust_accuracy": (worst > 0).double().mean(),
            "robust_loss": softplus(-worst).mean(),
        }

    return Problem(
        {"w": torch.zeros(data.features), "b": torch.zeros(())},
        {"delta": torch.zeros(data.features)},
        loss,
        project_y=Ball(epsilon) if norm == "l2" else Box(-epsilon, epsilon),
        metrics=metrics,
        scores=scores,
    )
