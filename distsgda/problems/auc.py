"""AUC maximisation with the square loss, as a saddle-point problem (Ying, Wen and Lyu 2016).

A linear scorer has closed forms. With the best a and b, which are the classes' mean scores, and
c = p(1−p), its objective is wᵀCw + 2(1+α)·gᵀw − cα², where C is the weighted covariance within the
classes. One eigendecomposition of C serves every evaluation.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from distsgda.data.facts import DataFacts
from distsgda.data.rows import Batch
from distsgda.data.shards import Indices, Sample
from distsgda.errors import InputError
from distsgda.problems.exact import Floats, Objective, Points, Responses
from distsgda.problems.problem import Problem, require
from distsgda.problems.projections import Ball, Box
from distsgda.problems.quadratic_game import LARGEST
from distsgda.theory.constants import Constants

Squares = Callable[[Indices, Floats], Floats]
"""The weighted sum of the outer products of some rows, each with its class's two columns."""

MOST_FEATURES = 1024
# At unit scale, less curvature than this is rounding, and there so is less slope than this.
_FLAT, _LEVEL = 1e-12, 1e-6


def auc(*, data: DataFacts, radius: float | None = None, scorer: Any = None) -> Problem:
    """Build the problem of AUC maximisation, in which x = (w, a, b) plays against y = α.

    Args:
        data: Facts about the rows, which `train` supplies when it is given this function.
        radius: The largest ‖w‖. The proved bounds need one.
        scorer: A module that gives one score a row, to use in place of features · w.

    Returns:
        The problem, with `scores` from which AUC is logged.

    Example:
        >>> from functools import partial
        >>> problem = partial(distsgda.auc, radius=2.0)
        >>> sorted(distsgda.train(problem, data="digits", rounds=2, progress=False).x)
        ['a', 'b', 'w']
    """
    p = data.positive_rate
    if p is None or (data.features is None and scorer is None):
        raise InputError(
            "problem=auc needs data as (features, labels), with two label values."
            + " Name the positive classes with data.positive." * bool(data.classes)
        )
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


def auc_constants(p: float, radius: float, row_norm: float) -> Constants:
    """The constants of the bounds, for ‖w‖ ≤ radius and rows no longer than `row_norm`."""
    require("radius", radius, radius <= LARGEST, "at most 1e12, or null")
    c, weight = p * (1 - p), max(p, 1 - p)
    score, error, pull = radius * row_norm, radius * (row_norm + 1), 1 + 2 * radius
    slopes = weight * row_norm * (error + pull), weight * error, weight * score + 2 * c * radius
    # Half the Hessian of one sample, in its own direction of w, its own one of a and b, and α.
    shape = np.array([[row_norm**2, -row_norm, row_norm], [-row_norm, 1, 0], [row_norm, 0, 0]])
    halves = [share * shape - np.diag([0, 0, c]) for share in (p, 1 - p)]
    return Constants(
        G=2 * math.hypot(*slopes),
        L=2 * float(abs(np.linalg.eigvalsh(halves)).max()),
        Bx=math.sqrt(3) * radius,
        By=2 * radius,
        mu=0.0,
        mu_y=2 * c,
        M=weight * (error**2 + 2 * pull * score) + c * (2 * radius) ** 2,
    )


def auc_exact(p: float, radius: float | None, data: DataFacts) -> "AucExact | None":
    """The closed forms, or None if they are too large or a and b might meet their limits."""
    assert data.features is not None and data.positive_label is not None
    long_rows = radius is not None and (data.largest_row_norm or 0) > 1 + 1e-6
    if data.sparse or data.features > MOST_FEATURES or long_rows:
        return None
    return AucExact(p, radius or math.inf, data.features, data.positive_label)


@dataclass(frozen=True)
class AucExact:
    """`Exact` for a linear scorer. The moments are the matrix of square terms in (w, a, b)."""

    p: float
    radius: float
    features: int
    positive_label: float
    population = None
    weak_differences = None

    @property
    def size(self) -> int:
        return (self.features + 2) ** 2

    def moments(self, sample: Sample) -> Floats:
        rows, labels = (column.cpu() for column in sample.table.columns)
        positive = (labels.reshape(-1, 1) == self.positive_label).double()
        classes, shares = torch.cat([-positive, positive - 1], 1), (positive - self.p).abs()
        mostly_zeros = rows[:256].count_nonzero() < 0.1 * rows[:256].numel()
        square = (_sparse_squares if mostly_zeros else _dense_squares)(rows, classes)
        parts = zip(sample.rows, sample.weights, strict=True)
        return np.stack([square(own, w[:, None] * shares.numpy()[own]).ravel() for own, w in parts])

    def objective(self, moments: Floats, pools: Floats) -> Objective:
        squares = moments.reshape(len(moments), self.features + 2, -1)
        return _Objective(squares, pools, self.p * (1 - self.p), self.radius)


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
    is_tensor = isinstance(scores, Tensor)
    got = f"the shape {list(scores.shape)}" if is_tensor else f"a {type(scores).__name__}"
    raise InputError(
        f"The scorer must give one score a row, and gave {got} for {rows} rows. End it in a layer "
        "with one output, or return the difference of its two logits."
    )


def _dense_squares(rows: Tensor, classes: Tensor) -> Squares:
    def square(chosen: Indices, weights: Floats) -> Floats:
        total = classes.new_zeros(2 * [rows.shape[1] + 2])
        pieces = (torch.tensor(values).split(1024) for values in (chosen, np.sqrt(weights)))
        for index, roots in zip(*pieces, strict=True):
            terms = torch.cat([rows[index], classes[index]], 1).mul_(roots)
            total.addmm_(terms.T, terms)
        return total.numpy()

    return square


def _sparse_squares(rows: Tensor, classes: Tensor) -> Squares:
    from scipy.sparse import csr_array, hstack

    terms = hstack([csr_array(rows.numpy()), csr_array(classes.numpy())], "csr")

    def square(chosen: Indices, weights: Floats) -> Floats:
        own = terms[chosen]
        return (own.T @ own.multiply(weights)).toarray()

    return square


class _Quadratics:
    """For each matrix of square terms, minimises wᵀCw + 2·slopeᵀw over ‖w‖ ≤ radius."""

    def __init__(self, squares: Floats, radius: float) -> None:
        self.radius = radius
        sums, masses = -squares[:, :-2, -2:], squares[:, [-2, -1], [-2, -1]][:, None]
        self.class_means = np.divide(sums, masses, out=np.zeros_like(sums), where=masses > 0)
        # Without a ball, features can be rescaled, which tells flat directions from small ones.
        lengths = np.sqrt(squares.diagonal(0, 1, 2)[:, :-2]) if radius == math.inf else 1.0
        scales = np.broadcast_to(1 / (lengths + (lengths == 0)), sums.shape[:2])[..., None]
        covariance = squares[:, :-2, :-2] - _product(self.class_means, sums.mT)
        values, vectors = torch.linalg.eigh(torch.from_numpy(covariance * scales * scales.mT))
        self.basis = vectors.numpy() * scales
        self.curvatures = np.maximum(values.numpy(), _FLAT)[:, None]

    def rotate(self, slopes: Floats) -> Floats:
        """[matrices, count, features], from the features' basis to the eigenbasis."""
        rotated = _product(slopes, self.basis)
        return np.where((self.curvatures == _FLAT) & (abs(rotated) < _LEVEL), 0.0, rotated)

    def minimise(self, slopes: Floats) -> tuple[Floats, Floats]:
        """For rotated slopes: the best w in the eigenbasis, and the value there."""
        multiplier = np.zeros((*slopes.shape[:2], 1))
        for _ in range(100):  # Newton's method on 1/‖w‖, which rises to the root monotonically.
            w = -slopes / (self.curvatures + multiplier)
            length = np.linalg.norm(w, axis=-1, keepdims=True)
            if not (outside := length > self.radius * (1 + 1e-12)).any():
                break
            change = (w * w / (self.curvatures + multiplier)).sum(-1, keepdims=True)
            multiplier += np.where(outside, (length / self.radius - 1) * length**2 / change, 0.0)
        return w, (w * (self.curvatures * w + 2 * slopes)).sum(-1)

    def is_unbounded(self, slopes: Floats) -> Floats:
        return (self.radius == math.inf) & ((self.curvatures == _FLAT) & (slopes != 0)).any(-1)

    def point(self, rotated: Floats) -> Floats:
        """(w, a, b), from w in the eigenbasis."""
        w = _product(rotated, self.basis.mT)
        return np.concatenate([w, w @ self.class_means], -1)


class _Objective:
    """The objective on one set of rows, which gives the best responses to any models."""

    def __init__(self, squares: Floats, pools: Floats, c: float, radius: float) -> None:
        self.squares, self.pools, self.c, self.radius = squares, pools, c, radius
        self.slope = (squares[:, -2, :-2] - squares[:, -1, :-2])[:, None]  # g
        self.own = _Quadratics(squares, radius)
        self.rotated = self.own.rotate(self.slope)
        self.minimum, self.saddle = self._least_primal_risk()

    @cached_property
    def shared(self) -> _Quadratics:
        if len(self.squares) == 1:
            return self.own
        mixed = _product(self.pools.sum(-1), self.squares.reshape(len(self.squares), -1))
        return _Quadratics(mixed.reshape(-1, *self.squares.shape[1:]), self.radius)

    def __call__(self, points: Points) -> Responses:
        x, alpha = points.x, points.y["alpha"]
        primal = np.concatenate([x["w"], x["a"][..., None], x["b"][..., None]], -1)
        spread, margin = self._terms(primal)
        slopes = (1 + alpha)[..., None] * self.rotated
        best, lowest = self.own.minimise(slopes)
        lowest = np.where(self.own.is_unbounded(slopes), -np.inf, lowest)
        return Responses(
            value=self._value(spread, margin, alpha),
            upper=self._value(spread, margin, self._best_alpha(margin)),
            lower=lowest - self.c * alpha**2,
            minimum=self.minimum,
            pooled=self._pooled(spread, margin, alpha),
            replies=partial(self._replies, points, margin, best),
        )

    def _replies(self, points: Points, margin: Floats, best: Floats) -> dict[str, Points]:
        def at(rotated: Floats, alpha: Floats) -> Points:
            x = self.own.point(rotated)
            return Points({"w": x[..., :-2], "a": x[..., -2], "b": x[..., -1]}, {"alpha": alpha})

        return {
            "upper": Points(points.x, {"alpha": self._best_alpha(margin)}),
            "lower": at(best, points.y["alpha"]),
            "minimum": at(*self.saddle),
        }

    def _pooled(self, spread: Floats, margin: Floats, alpha: Floats) -> Floats:
        count = len(self.pools)
        if count == 0:
            return self.pools
        best_alpha = self._best_alpha((self.pools * margin).sum((1, 2), keepdims=True))
        pulls = (self.pools * (1 + alpha)).sum(-1, keepdims=True)
        slopes = (pulls * self.slope[:, 0]).sum(1)
        slopes = self.shared.rotate(slopes.reshape(len(self.shared.basis), -1, slopes.shape[-1]))
        best = self.shared.point(self.shared.minimise(slopes)[0]).reshape(1, count, -1)
        best_spread, best_margin = (term.T[..., None] for term in self._terms(best))
        lower = self._value(best_spread, best_margin, alpha)
        unbounded = self.shared.is_unbounded(slopes).reshape(count, 1, 1)
        return np.where(unbounded, np.inf, self._value(spread, margin, best_alpha) - lower)

    def _terms(self, primal: Floats) -> tuple[Floats, Floats]:
        """The square terms and gᵀw, for [datasets or 1, count, (w, a, b)]."""
        stacked = primal.reshape(1, -1, primal.shape[-1]) if len(self.squares) == 1 else primal
        images = _product(stacked, self.squares).reshape(-1, *primal.shape[1:])
        return (images * primal).sum(-1), (primal[..., :-2] * self.slope).sum(-1)

    def _value(self, spread: Floats, margin: Floats, alpha: Floats) -> Floats:
        return spread + 2 * (1 + alpha) * margin - self.c * alpha**2

    def _best_alpha(self, margin: Floats) -> Floats:
        return np.clip(margin / self.c, -2 * self.radius, 2 * self.radius)

    def _least_primal_risk(self) -> tuple[Floats, tuple[Floats, Floats]]:
        """The saddle point's value and its (w, α), by bisection: the dual risk is concave in α."""
        alpha = np.full((len(self.squares), 1), -0.5)
        for halving in range(2, 46):
            w, lowest = self.own.minimise((1 + alpha)[..., None] * self.rotated)
            value = lowest - self.c * alpha**2
            alpha += np.sign(self._best_alpha((w * self.rotated).sum(-1)) - alpha) / 2**halving
        return value, (w, alpha)


def _product(left: Floats, right: Floats) -> Floats:
    """left @ right, through torch, whose threads NumPy's would compete with."""
    return (torch.from_numpy(left) @ torch.from_numpy(right)).numpy()
