"""How a compressed model travels."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


class Codec(Protocol):
    """Rows are tensors of the shape [..., width]. Encoding decoded rows loses nothing more."""

    def row_bytes(self, width: int, dtype: torch.dtype) -> int: ...

    def encode(self, rows: Tensor, out: Tensor) -> Tensor:
        """`out` has bytes, in the shape [..., row_bytes]."""

    def decode(self, payload: Tensor, out: Tensor) -> Tensor: ...


class Bfloat16:
    def row_bytes(self, width: int, dtype: torch.dtype) -> int:
        return 2 * width

    def encode(self, rows: Tensor, out: Tensor) -> Tensor:
        out.view(torch.bfloat16).copy_(rows)
        return out

    def decode(self, payload: Tensor, out: Tensor) -> Tensor:
        return out.copy_(payload.view(torch.bfloat16))


@dataclass(frozen=True)
class TopK:
    """The largest entries of each row, each with a 32-bit index."""

    fraction: float

    def count(self, width: int) -> int:
        return math.ceil(self.fraction * width)

    def row_bytes(self, width: int, dtype: torch.dtype) -> int:
        return self.count(width) * (dtype.itemsize + 4)

    def encode(self, rows: Tensor, out: Tensor) -> Tensor:
        # Ranked in float32, so that the last bits, which differ between layouts, break no ties.
        places = rows.abs().float().topk(self.count(rows.shape[-1]), sorted=False).indices
        parts = rows.gather(-1, places), places.int()
        return torch.cat([part.contiguous().view(torch.uint8) for part in parts], -1, out=out)

    def decode(self, payload: Tensor, out: Tensor) -> Tensor:
        count = self.count(out.shape[-1])
        values, places = payload.split([count * out.dtype.itemsize, count * 4], -1)
        values, places = (part.flatten().clone() for part in (values, places))
        shape = (*out.shape[:-1], count)
        return out.zero_().scatter_(
            -1, places.view(torch.int32).view(shape).long(), values.view(out.dtype).view(shape)
        )
