"""`build`: from the `topology` settings to a `Network`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from distsgda.config.schema import TopologyConfig
from distsgda.errors import InputError
from distsgda.topology import graph_file, graphs, networks, spectrum

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MOST_WORKERS_ON_A_GRAPH = 2**17
"""Finding λ for a ring takes time that grows as m²."""


def build(
    config: TopologyConfig, workers: int, participation: float = 1.0, seed: int = 0
) -> networks.Network:
    """The checked network. `participation` is the share of the workers who mix in a round."""
    _refuse_stray_options(config)
    name, sampler = config.name, networks.ParticipantSampler(workers, participation, seed)
    if name == "one_peer" and workers > 2:
        return networks.OnePeerNetwork(name, sampler)
    if name == "matching" and workers > 2:
        return networks.RandomMatchingNetwork(name, sampler)
    if name not in ("complete", "one_peer", "matching"):
        if workers > MOST_WORKERS_ON_A_GRAPH:
            raise InputError(
                f"topology={name} takes at most {MOST_WORKERS_ON_A_GRAPH:,} workers, not "
                f"{workers:,}: use fewer, or topology=complete, one_peer or matching."
            )
        matrix = _static_matrix(config, workers, seed)
        if spectral := spectrum.of_matrix(matrix):
            static = networks.StaticNetwork(name, matrix, spectral)
            return static if sampler.is_full else networks.PartialStaticNetwork(static, sampler)
    if sampler.is_full:
        return networks.CompleteNetwork(name, workers)
    return networks.PartialCompleteNetwork(name, sampler)


def count_workers(config: TopologyConfig) -> int | None:
    """The number of workers in the topology file, or None if the graph fits any number."""
    return int(_read_file(config).shape[0]) if config.name == "file" else None


def _refuse_stray_options(config: TopologyConfig) -> None:
    for option, owner in (("path", "file"), ("degree", "random_regular")):
        if getattr(config, option) is not None and config.name != owner:
            raise InputError(
                f"topology={config.name} has no {option}: "
                f"set topology={owner}, or leave topology.{option} out."
            )


def _static_matrix(config: TopologyConfig, workers: int, seed: int) -> csr_array:
    if config.name == "random_regular":
        return graphs.metropolis(graphs.random_regular(workers, config.degree, seed), workers)
    if config.name != "file":
        return graphs.metropolis(graphs.BY_NAME[config.name](workers), workers)
    matrix = _read_file(config)
    if (count := matrix.shape[0]) != workers:
        raise InputError(
            f"{config.path} describes {count} workers, not {workers}: "
            f"set workers={count}, or use another file."
        )
    return matrix


def _read_file(config: TopologyConfig) -> csr_array:
    if config.path is None:
        raise InputError("topology=file needs a matrix or an edge list: set topology.path=FILE.")
    return graph_file.read(Path(config.path).expanduser())
