"""What crosses between processes."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import on_ranks

from distsgda import topology
from distsgda.config.schema import TopologyConfig
from distsgda.distributed.communicators import GossipCommunicator, RoundedGossipCommunicator
from distsgda.distributed.compression import Bfloat16
from distsgda.distributed.layout import Layout
from distsgda.distributed.process_group import Traffic
from distsgda.distributed.world import WorldGroup

REPLICATES, WIDTH = 2, 5


class Tap:
    """Stands between a group and torch's handle, which then offers nothing but send and recv."""

    def __init__(self, handle):
        self.recv, self._send, self.sent = handle.recv, handle.send, []

    def send(self, tensors, peer, tag):
        self.sent.append((peer, tensors[0].shape[1]))
        return self._send(tensors, peer, tag)


def mix_once(name, workers):
    """The messages that this rank sends, as (peer, models), and its error against W·z."""
    world = WorldGroup(timeout=60)
    layout = Layout(workers, world.size, "inline", world.rank)
    group = world.new_groups(layout.ranks_by_side())
    tap = group.handle = Tap(group.handle)
    network = topology.build(TopologyConfig(name), workers)
    models = torch.from_numpy(np.random.default_rng(0).normal(size=(REPLICATES, workers, WIDTH)))
    own = models[:, layout.held].contiguous()
    mixed = torch.empty_like(own)
    GossipCommunicator(network, layout, group, Traffic("mixing"), own).apply(own, mixed, round=1)
    expected = torch.from_numpy(network.matrix(1).toarray()) @ models
    dist.barrier()
    return sorted(tap.sent), float((mixed - expected[:, layout.held]).abs().max())


@pytest.mark.parametrize("workers", [5, 40])
def test_a_ring_sends_one_model_to_each_neighbour_and_nothing_else(workers):
    for rank, (sent, error) in enumerate(on_ranks(5, mix_once, "ring", workers)):
        assert sent == sorted([((rank - 1) % 5, 1), ((rank + 1) % 5, 1)])
        assert error < 1e-14


def test_leaves_are_summed_before_they_go_to_the_hub():
    sent, errors = zip(*on_ranks(3, mix_once, "star", 30), strict=True)
    assert sent == ([(1, 1), (2, 1)], [(0, 1)], [(0, 1)])
    assert max(errors) < 1e-14


def sum_ranks(size):
    world = WorldGroup(timeout=60)
    total = world.everyone.sum_on_all(world.traffic, torch.full([size], world.rank + 1.0))
    dist.barrier()
    return total.unique().tolist()


@pytest.mark.parametrize(("processes", "size"), [(11, 3), (3, 100_000)])
def test_sums_by_tree_and_by_all_reduce_reach_every_rank(processes, size):
    assert on_ranks(processes, sum_ranks, size) == [[processes * (processes + 1) / 2]] * processes


def test_mixing_in_float32_does_not_inflate_equal_models():
    world, layout = WorldGroup(timeout=60), Layout(16, 1, "inline")
    models = torch.ones(1, 16, 1)
    network = topology.build(TopologyConfig("ring"), 16)
    gossip = GossipCommunicator(network, layout, world.everyone, world.traffic, models)
    weights = gossip._routes(1).local.matrix.to_dense().double()
    assert torch.equal(weights.sum(1), torch.ones(16, dtype=torch.float64))


def allocated_while_mixing(compressed):
    world = WorldGroup(timeout=60)
    layout = Layout(6, world.size, "inline", world.rank)
    source, out = torch.randn(2, REPLICATES, len(layout.held), 1000)
    network, codec = topology.build(TopologyConfig("ring"), 6), Bfloat16() if compressed else None
    kind, group = RoundedGossipCommunicator if codec else GossipCommunicator, layout.ranks_by_side()
    mixer = kind(network, layout, world.new_groups(group), world.traffic, source, codec)
    mixer.apply(source, out, round=1)
    with torch.profiler.profile(profile_memory=True) as profile:
        mixer.apply(source, out, round=2)
    dist.barrier()
    return max(event.cpu_memory_usage for event in profile.events())


@pytest.mark.parametrize("compressed", [False, True])
def test_mixing_allocates_no_model_after_the_first_round(compressed):
    assert max(on_ranks(2, allocated_while_mixing, compressed)) < 1000
