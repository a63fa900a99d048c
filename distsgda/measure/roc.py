"""The area under the ROC curve, over rows that several processes hold."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from distsgda.comm.team import Team
from distsgda.measure.intervals import GROUPS

BINS = 2**14


def area(positives: NDArray[np.floating], negatives: NDArray[np.floating]) -> float:
    """The chance that a positive outscores a negative; a tie counts half.

    One plain sort is some fifty times quicker than scikit-learn's `roc_auc_score`.
    """
    if not len(positives) or not len(negatives):
        return np.nan
    negatives, positives = np.sort(negatives), np.sort(positives)
    beaten = sum(negatives.searchsorted(positives, side).sum() for side in ("left", "right"))
    return float(beaten / (2 * len(positives) * len(negatives)))


def pooled_area(team: Team, scores: Tensor, positive: Tensor) -> float:
    """Exact, on rank 0, which is sent every row's score."""
    flags = positive.cpu().numpy()
    classes = (
        torch.from_numpy(scores.cpu().numpy()[mask]).to(scores.device) for mask in (flags, ~flags)
    )
    return area(*(team.group.join_on_first(team.measuring, part).cpu().numpy() for part in classes))


def binned_area(team: Team, scores: Tensor, positive: Tensor) -> float:
    """From histograms alone, for rows that may not leave their process. A bin is a tie."""
    bins = _bins(team, scores)
    counts = torch.stack([bins[mask].bincount(minlength=BINS) for mask in (positive, ~positive)])
    positives, negatives = team.total(counts).double()
    beaten = positives @ (negatives.cumsum(0) - negatives / 2)
    return float(beaten / (positives.sum() * negatives.sum()))


def area_contributions(
    team: Team, scores: Tensor, positive: Tensor, groups: Tensor, private: bool
) -> NDArray[np.float64]:
    """What each group of rows adds to the area, from DeLong's placement values. On rank 0."""

    def total(sums: NDArray[np.generic]) -> NDArray[np.float64]:
        own = torch.from_numpy(sums).double()
        return (team.total(own) if private else own).numpy()

    cells = 2 * groups + positive
    if private:
        ranks, count = _bins(team, scores).cpu().numpy(), BINS
    else:
        scores, cells = (team.group.join_on_first(team.measuring, t) for t in (scores, cells))
        levels, ranks = np.unique(scores.cpu().numpy(), return_inverse=True)
        count = len(levels)
    own = cells.cpu().numpy()
    places = ranks + count * (own & 1)
    counts = total(np.bincount(places, minlength=2 * count)).reshape(2, count)
    with np.errstate(invalid="ignore", divide="ignore"):
        sizes = counts.sum(1, keepdims=True)
        below = (counts.cumsum(1) - counts / 2) / sizes
        area = counts[1] @ below[0] / sizes[1]
        shares = (np.stack([1 - below[1], below[0]]) - area) / sizes
    return total(np.bincount(own >> 1, shares.ravel()[places], GROUPS))


def _bins(team: Team, scores: Tensor) -> Tensor:
    ends = scores.new_zeros(team.group.size, 2)
    if len(scores):
        ends[team.group.place] = torch.stack(scores.aminmax())
    ends = team.total(ends)
    low, high = min(float(ends.min()), 0.0), max(float(ends.max()), 0.0)
    return ((scores - low) * (BINS / ((high - low) or 1))).long().clamp(0, BINS - 1)
