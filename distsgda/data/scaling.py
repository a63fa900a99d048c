"""How raw feature rows become the rows that a model sees, during training and after it."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from distsgda.data.columns import ColumnSizes, Survey
from distsgda.data.limits import first_unusable
from distsgda.data.naming import in_order
from distsgda.data.norms import UNIT_NORMS, NormMeter, SquareNorms, square_norms
from distsgda.data.tables import Matrix, Table, is_sparse
from distsgda.errors import InputError

_UNIT_LENGTH = ("l2", "scaled_l2")
_CLIP = 5.0


@dataclass(frozen=True)
class Scaling:
    """(row − shift) / scale, then clipped or to unit length if `normalize` says so."""

    width: int
    dtype: str
    sparse: bool = False
    normalize: str = "none"
    shift: Any = None
    scale: Any = None

    def __call__(self, raw: Matrix) -> Matrix:
        if not self.sparse and not (is_sparse(raw) and self.shift is None):
            return self._dense(raw).astype(self.dtype, copy=False)
        rows = self._sparse(raw).astype(self.dtype, copy=False)
        return rows if self.sparse else rows.toarray()

    def _dense(self, raw: Matrix) -> Matrix:
        rows = np.array(raw.toarray() if is_sparse(raw) else raw, np.float64, order="C")
        if self.shift is not None:
            rows -= self.shift
        if self.scale is not None:
            rows /= self.scale
        if self.normalize == "clipped":
            rows.clip(-_CLIP, _CLIP, out=rows)
        if self.normalize in _UNIT_LENGTH:
            rows /= _lengths(rows)[:, None]
        return rows

    def _sparse(self, raw: Matrix) -> Matrix:
        import scipy.sparse

        rows = scipy.sparse.csr_array(raw, dtype=np.float64, copy=True)
        if self.scale is not None:
            rows.data /= np.broadcast_to(self.scale, self.width)[rows.indices]
        if self.normalize == "clipped":
            rows.data.clip(-_CLIP, _CLIP, out=rows.data)
        if self.normalize in _UNIT_LENGTH:
            rows.data /= np.repeat(_lengths(rows), np.diff(rows.indptr))
        return rows

    def fitted(self, count: int, survey: Survey) -> "Scaling":
        """This scaling, fitted on `count` training rows. Centring would fill sparse rows."""
        if self.normalize == "scaled_l2":
            sizes, scale = ColumnSizes.measure(survey), np.zeros(self.width)
            scale[sizes.columns] = sizes.typical
            return replace(self, scale=_or_one(scale))
        if self.normalize not in ("standard", "clipped"):
            return self

        def mean_of(power: int, shift: Any) -> NDArray[np.float64]:
            centred = Scaling(self.width, "float64", self.sparse, shift=shift)

            def total(table: Table) -> list[float]:
                sums: Any = sum((centred(rows) ** power).sum(axis=0) for rows in table.chunks())
                return list(sums.tolist())

            return np.sum(list(survey(total)), axis=0) / count

        shift = None if self.sparse else mean_of(1, None)
        scale = np.sqrt(mean_of(2, shift))
        if shift is not None:
            # The spread of a constant column is the rounding error of its mean.
            scale[scale <= 1e-12 * np.abs(shift)] = 0
        return replace(self, shift=shift, scale=_or_one(scale))

    def norms(self, survey: Survey) -> SquareNorms:
        """The lengths of the surveyed rows once they are scaled."""
        if self.normalize in _UNIT_LENGTH:
            return UNIT_NORMS

        def measure(table: Table) -> SquareNorms:
            meter = NormMeter(self.width)
            for rows in table.map(self).chunks():
                meter.add(rows)
            return meter.result()

        return SquareNorms.joined(survey(measure))

    def to_json(self) -> dict[str, Any]:
        return {name: np.asarray(value).tolist() for name, value in vars(self).items()}


def _lengths(rows: Matrix) -> NDArray[np.float64]:
    return _or_one(np.sqrt(square_norms(rows)))


def _or_one(divisors: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.where(divisors > 0, divisors, 1.0)


def prepare(preprocessing: dict[str, Any], raw: Any) -> torch.Tensor:
    """Raw rows (an array, a sparse matrix or a DataFrame) as the features that the model saw.

    The result is a sparse tensor if training was sparse; `result @ weights` works either way.
    """
    if "width" not in preprocessing:
        raise InputError("This run's data was no table of features: pass rows to the model as is.")
    scaling = Scaling(**{field.name: preprocessing[field.name] for field in fields(Scaling)})
    rows = _as_matrix(raw, preprocessing.get("features"), scaling.width)
    if cell := first_unusable(rows, scaling.dtype):
        raise InputError(f"Row {cell[0]} has a missing or infinite value: fill it or leave it out.")
    rows = scaling(rows)
    if not scaling.sparse:
        return torch.from_numpy(rows)
    entries = rows.tocoo()
    places = torch.from_numpy(np.stack(entries.coords))
    return torch.sparse_coo_tensor(places, entries.data, entries.shape, check_invariants=True)


def _as_matrix(raw: Any, names: list[str] | None, width: int) -> Matrix:
    raw = in_order(raw, names, "the DataFrame")
    if is_sparse(raw):
        rows = raw.tocsr(copy=True)
        rows.sum_duplicates()
        # A LIBSVM file ends at the last feature that it uses.
        rows.resize(rows.shape[0], max(rows.shape[1], width))
    else:
        try:
            rows = np.atleast_2d(np.asarray(raw, np.float64))
        except (TypeError, ValueError) as error:
            raise InputError(f"The rows must hold numbers only: {error}.") from None
        rows = rows.reshape(len(rows), np.prod(rows.shape[1:]))
    if rows.shape[1] != width:
        raise InputError(f"The rows have {rows.shape[1]} features, and the model reads {width}.")
    return rows
