"""Choose the engine for a run, build it, and check it against the plain step.

The choice follows from the settings and the layout, never from a timing or a warm cache, since
engines round differently and the same command must give the same bits.
"""

import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.fx import GraphModule

from distsgda import trees
from distsgda.config import Config
from distsgda.engine.cache import cache_folder
from distsgda.engine.compiling import compile_kernel, has_compiler
from distsgda.engine.draws import Draw, Draws
from distsgda.engine.folding import folded
from distsgda.engine.replay import Replayed
from distsgda.engine.serial import InPlace, Loop
from distsgda.engine.stack import Stack
from distsgda.engine.stacked import Stacked, vectorise
from distsgda.engine.step import LocalStep, assign
from distsgda.engine.tracing import DRAWS, Untraceable, trace_step
from distsgda.engine.trial import Trial
from distsgda.errors import InputError
from distsgda.out_of_memory import raise_if_out_of_memory

LARGE_MODEL = 100_000
"""Entries of one replica above which a stack no longer stays in the cache."""
SECONDS_PER_OPERATION, CACHED_ENTRIES = 2e-6, 2**18
SECONDS_PER_ENTRY = {True: 1e-10, False: 6e-10}
"""Of an uncompiled operation's result, if it stays in the cache and if not."""
SECONDS_THAT_REPAY_COMPILING = 5.0


class Engine(Protocol):
    def advance(self, steps: Iterable[Draw], draws: Draws, round: int) -> None:
        """Take one round's local steps on every stack."""


@dataclass(frozen=True)
class Choice:
    engine: Engine
    name: str
    reason: str | None = None
    """Why a quicker engine could not be used."""

    @property
    def is_stacked(self) -> bool:
        return self.name in ("vectorised", "compiled")


@dataclass(frozen=True)
class _Watched:
    """An engine that repeats a trial step after each round, and stops if the result changes."""

    engine: Engine
    trial: Trial

    def advance(self, steps: Iterable[Draw], draws: Draws, round: int) -> None:
        self.engine.advance(steps, draws, round)
        self.trial.require_same_again()


@dataclass
class Workshop:
    """Builds engines for the stacks of one process, which it leaves at the start point."""

    config: Config
    trial: Trial
    stacks: Sequence[Stack]
    draws: Draws
    gather: Callable[[Any], list[Any]]
    """All ranks must choose alike, or twins would round differently."""
    threads: int
    """That a stacked step will have."""
    turns: int
    """How many batches of replicates pass through the stacks."""

    def __post_init__(self) -> None:
        self.step, self.table, self.example = self.trial.step, self.trial.table, self.trial.draw

    def choose(self, setting: str, earlier: str) -> Choice:
        """`earlier` is the engine of the checkpoint that the run resumes from, or "auto"."""
        wanted = earlier if setting == "auto" else setting
        try:
            if wanted == "loop":
                return self._plain()
            with cache_folder():
                return self._fast(wanted)
        except Untraceable as obstacle:
            if setting == "auto" != wanted:
                return self.choose("auto", "auto")
            if setting != "auto":
                raise InputError(
                    f"engine={wanted} cannot run this step, because {obstacle}: use engine=auto."
                ) from obstacle
            return self._plain(str(obstacle))

    def _plain(self, reason: str | None = None) -> Choice:
        loop = Loop(self.step, self.stacks, self.table)
        return Choice(_Watched(loop, self.trial) if self.trial.may_change else loop, "loop", reason)

    def _fast(self, wanted: str) -> Choice:
        graph = self._everywhere(self._trace)
        on_cpu = self.step.game.device.type == "cpu"
        automatic = wanted == "auto"
        if wanted == "inplace" or (automatic and on_cpu and _is_large(graph, self.step)):
            return self._in_place(graph)
        try:
            return self._stacked(graph, wanted)
        except Untraceable as obstacle:
            if not automatic:
                raise
            return self._in_place(graph, str(obstacle))

    def _in_place(self, graph: GraphModule, reason: str | None = None) -> Choice:
        engine = self._everywhere(lambda: self._checked(InPlace(graph, self.stacks, self.table)))
        return Choice(engine, "inplace", reason)

    def _stacked(self, graph: GraphModule, wanted: str) -> Choice:
        kernel = self._everywhere(
            lambda: vectorise(graph, self.stacks[0], self.table, self.example)
        )
        on_cpu, reason = self.step.game.device.type == "cpu", None
        lean = self._everywhere(lambda: folded(kernel))
        repays = any(self.gather(on_cpu and self._repays_compiling(lean)))
        if wanted == "compiled" or (wanted == "auto" and repays):
            try:
                return Choice(self._everywhere(lambda: self._compiled(kernel)), "compiled")
            except Untraceable as obstacle:
                if wanted == "compiled":
                    raise
                reason = str(obstacle)
        engine = Stacked(lean, self.stacks, self.table)
        # Twice, since a step that wrote to a folded constant would be right the first time.
        self._everywhere(lambda: self._checked(self._checked(engine)))
        if on_cpu:
            return Choice(engine, "vectorised", reason)
        first_round = list(self.draws.between(0, self.config.local_steps))
        return Choice(Replayed(engine, self.stacks, first_round, self.draws), "vectorised")

    def _trace(self) -> GraphModule:
        if self.trial.is_random:
            raise Untraceable(DRAWS)
        if self.trial.keeps_state:
            raise Untraceable("it keeps values in Python from one call to the next")
        if min(self.draws.batch_sizes) < self.draws.batch:
            raise Untraceable("its full batches differ in size")
        return trace_step(self.step, *self.trial.arguments())

    def _compiled(self, kernel: GraphModule) -> Engine:
        if not has_compiler():
            raise Untraceable("there is no C++ compiler")
        leaves, columns = self.stacks[0].leaves(), trees.leaves(self.table.columns)
        arguments = [*leaves, *columns, self.example.rows[0], *self.example.given.tensors()]
        places = range(len(leaves), len(leaves) + len(columns))
        compiled = compile_kernel(kernel, arguments, places, self.threads)
        return self._checked(Stacked(compiled, self.stacks, self.table))

    def _repays_compiling(self, kernel: GraphModule) -> bool:
        config = self.config
        results = [node.meta["val"] for node in kernel.graph.nodes if _computes(node)]
        sizes = [tensor.numel() for tensor in trees.leaves(results) if tensor is not None]
        call = len(kernel.graph.nodes) * SECONDS_PER_OPERATION
        call += sum(size * SECONDS_PER_ENTRY[size <= CACHED_ENTRIES] for size in sizes)
        calls = config.rounds * config.local_steps * len(self.stacks) * self.turns
        return call * calls > SECONDS_THAT_REPAY_COMPILING

    def _checked(self, engine: Engine) -> Engine:
        first = [leaf[0] for leaf in self.stacks[0].leaves()]
        try:
            assign(first, self.trial.before)
            with torch.inference_mode():
                engine.advance([self.example], self.draws, round=1)
            if not self.trial.accepts(first):
                raise Untraceable("its fast form gives another result than the plain one")
        finally:
            for stack in self.stacks:
                stack.reset()
        return engine

    def _everywhere(self, attempt: Callable[[], Any]) -> Any:
        """The attempt's result if it succeeds on all ranks."""
        result, obstacle = None, None
        try:
            with warnings.catch_warnings(action="ignore"):
                result = attempt()
        except Untraceable as error:
            obstacle = str(error)
        except Exception as error:  # The plain step has run, so the fault lies in the fast path.
            raise_if_out_of_memory(error)
            obstacle = f"torch could not transform it ({str(error).partition(chr(10))[0][:120]})"
        for found in filter(None, self.gather(obstacle)):
            raise Untraceable(found)
        return result


def _computes(node: torch.fx.Node) -> bool:
    is_view = getattr(node.target, "is_view", node.target is operator.getitem)
    return node.op == "call_function" and "val" in node.meta and not is_view


def _is_large(graph: GraphModule, step: LocalStep) -> bool:
    """Stacked convolutions become grouped ones, which are slower on a CPU than a loop."""
    convolves = any("convolution" in str(node.target) for node in graph.graph.nodes)
    return convolves or step.game.trained.size > LARGE_MODEL
