"""Compressed messages: how a model travels in fewer bytes, and the error feedback of top-k."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from distsgda.algorithms.hooks import HookState, Round, RoundHook
from distsgda.config.schema import CompressionConfig


class Codec(Protocol):
    """A way to encode rows, [..., width], as bytes. Encoding decoded rows loses nothing more."""

    def row_bytes(self, width: int, dtype: torch.dtype) -> int: ...

    def encode(self, rows: Tensor, out: Tensor) -> Tensor:
        """`out` has bytes, in the shape [..., row_bytes]."""

    def decode(self, payload: Tensor, out: Tensor) -> Tensor: ...


class Bfloat16:
    """Every entry, rounded to bfloat16."""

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


def row_bytes(rows: Tensor, codec: Codec | None) -> int:
    """The size in which one of these rows travels."""
    width = rows.shape[-1]
    return codec.row_bytes(width, rows.dtype) if codec else width * rows.itemsize


def codec_for(config: CompressionConfig) -> Codec | None:
    """The codec that the `compression` settings name."""
    if config.name == "topk":
        return TopK(config.fraction or 1.0)
    return Bfloat16() if config.name == "bfloat16" else None


class ErrorFeedback(RoundHook):
    """CHOCO gossip (Koloskova, Stich and Jaggi 2019), for a W that does not change.

    Each worker has a `public` copy ẑ that its neighbours can follow, and sends the compressed
    difference q = C(z − ẑ). Then ẑ ← ẑ + q and z ← z + step · (Wẑ − ẑ). `pull` is Wẑ − ẑ.
    """

    sends_models = False

    def __init__(self, codec: TopK, step: float | None) -> None:
        self.codec, self.step = codec, step or codec.fraction
        self.state = {"public": HookState("message", "model"), "pull": HookState("message")}

    def after_mixing(self, round: Round) -> None:
        z, public, pull = (round.state[name] for name in ("message", "public", "pull"))
        sent = z - public
        payload = z.new_empty(*z.shape[:2], row_bytes(z, self.codec), dtype=torch.uint8)
        self.codec.decode(self.codec.encode(sent, payload), sent)
        public += sent
        pull += round.mix(sent, self.codec).sub_(sent)
        z.add_(pull, alpha=self.step)
