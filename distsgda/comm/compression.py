"""Mixing by compressed messages. Both schemes keep the workers' average exactly as it is."""

import torch
from torch import Tensor

from distsgda.comm.codecs import Codec
from distsgda.comm.mixing import Gossip


class Rounded:
    """z ← z + Wq − q, where q is z as it arrives after compression."""

    def __init__(self, gossip: Gossip, codec: Codec) -> None:
        self.gossip, self.codec = gossip, codec
        self.distinct, self.transfers = gossip.distinct, gossip.transfers

    def mix(self, source: Tensor, out: Tensor, round: int) -> None:
        self.spread(source, out, round)
        out += source

    def spread(self, source: Tensor, out: Tensor, round: int) -> Tensor:
        """Write Wq − q to `out`, and return q."""
        sent = self.gossip.scratch("compressed", *source.shape)
        self.codec.decode(self.codec.encode(source, self.gossip.payload("own", source)), sent)
        self.gossip.mix(sent, out, round)
        out -= sent
        return sent


class ErrorFeedback(Rounded):
    """CHOCO gossip (Koloskova, Stich and Jaggi 2019), for a W that does not change.

    Each worker has a `public` copy ẑ that its neighbours can follow, and sends the compressed
    difference q = C(z − ẑ). Then ẑ ← ẑ + q and z ← z + step · (Wẑ − ẑ). `pull` is Wẑ − ẑ.
    """

    def __init__(
        self, gossip: Gossip, codec: Codec, public: Tensor, pull: Tensor, step: float
    ) -> None:
        super().__init__(gossip, codec)
        self.public, self.pull, self.step = public, pull, step

    def mix(self, source: Tensor, out: Tensor, round: int) -> None:
        change = torch.sub(source, self.public, out=self.gossip.scratch("change", *source.shape))
        self.public += self.spread(change, out, round)
        self.pull += out
        out.copy_(source).add_(self.pull, alpha=self.step)
