"""Chooses the engine for a run, builds it, and checks it against the plain step.

The choice follows from the settings and the layout, never from a timing or a warm cache, since
engines round differently and the same command must give the same bits.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from distsgda._torch import pytree
from distsgda.data.prefetching import LiveRows
from distsgda.distributed.world import WorldGroup
from distsgda.engine.compiled import compile_kernel, has_compiler
from distsgda.engine.cuda_graphs import CudaGraphEngine
from distsgda.engine.draws import Draws
from distsgda.engine.folding import folded
from distsgda.engine.inplace import InPlaceEngine
from distsgda.engine.kernel_cache import cache_folder
from distsgda.engine.keyed import DrawsAhead
from distsgda.engine.live import LiveEngine, LiveTable
from distsgda.engine.loop import Engine, LoopEngine
from distsgda.engine.stack import Stack
from distsgda.engine.step import assign
from distsgda.engine.tracing import Untraceable, require_stackable, trace_step, transforming
from distsgda.engine.trial import Trial
from distsgda.engine.vectorised import VectorisedEngine, vectorise
from distsgda.errors import InputError

LARGE_MODEL = 100_000
"""Entries of one replica above which a stack no longer stays in the cache."""
LARGE_STEP = 2**23
"""Entries that one replica's step computes, above which a stack would only multiply its memory."""


@dataclass
class EngineSelector:
    """Chooses and builds the engine for one process's stacks, which it leaves at the start."""

    trial: Trial
    stacks: Sequence[Stack]
    draws: Draws
    world: WorldGroup
    """All ranks must choose alike, or twins would round differently."""
    threads: int
    """That a stacked step will have."""
    repays_compiling: Callable[[int, list[int]], bool]
    """From a kernel's number of operations, and the sizes of their results."""

    def __post_init__(self) -> None:
        self.step, self.table = self.trial.step, self.trial.table
        self.example = self.trial.second_draw(self.draws)
        self.live = None
        if isinstance(self.table, LiveRows):  # The engine then steps on the items just read.
            self.live = LiveTable(self.table, self.example, self.draws, self.world)
            self.table, self.example = self.live.rows, self.live.example

    def select(self, setting: str, earlier: str) -> Engine:
        """The engine that `setting` asks for. `earlier` is that of a resumed run, or "auto"."""
        engine = self._select(setting, earlier)
        return LiveEngine(engine, self.live) if self.live else engine

    def _select(self, setting: str, earlier: str) -> Engine:
        wanted = earlier if setting == "auto" else setting
        try:
            if wanted == "loop":
                return LoopEngine(self.trial, self.stacks, self.table)
            with cache_folder():
                return self._fast(wanted)
        except Untraceable as obstacle:
            if setting == "auto" != wanted:
                return self._select("auto", "auto")
            if setting != "auto":
                raise InputError(
                    f"engine={wanted} cannot run this step, because {obstacle}: use engine=auto."
                ) from obstacle
            return _because(obstacle, LoopEngine(self.trial, self.stacks, self.table))

    def _fast(self, wanted: str) -> Engine:
        graph = self._everywhere(self._trace)
        automatic = wanted == "auto"
        if wanted == "inplace" or (automatic and any(self.world.gather(self._is_large(graph)))):
            return self._in_place(graph)
        try:
            return self._stacked(graph, wanted)
        except Untraceable as obstacle:
            if not automatic:
                raise
            return _because(obstacle, self._in_place(graph))

    def _is_large(self, graph: GraphModule) -> bool:
        """Whether replicas should step one at a time. Frozen layers count by their activations."""
        functional, entries = self.step.functional, sum(_result_sizes(graph))
        if functional.device.type == "cuda":
            needed = entries * functional.dtype.itemsize * len(self.draws.row_counts)
            return needed > torch.cuda.get_device_properties(functional.device).total_memory
        # Stacked convolutions become grouped ones, which are slower on a CPU than a loop.
        convolves = any("convolution" in str(node.target) for node in graph.graph.nodes)
        return convolves or functional.trained.size > LARGE_MODEL or entries > LARGE_STEP

    def _in_place(self, graph: GraphModule) -> Engine:
        return self._everywhere(
            lambda: self._checked(InPlaceEngine(graph, self.stacks, self.table))
        )

    def _stacked(self, graph: GraphModule, wanted: str) -> Engine:
        self._everywhere(lambda: require_stackable(graph))
        kernel = self._everywhere(
            lambda: vectorise(graph, self.stacks[0], self.table, self.example)
        )
        on_cpu = self.step.functional.device.type == "cpu"
        ahead = DrawsAhead(kernel)
        lean = self._everywhere(lambda: folded(kernel))
        sizes = _result_sizes(lean)
        repays = any(
            self.world.gather(on_cpu and self.repays_compiling(len(lean.graph.nodes), sizes))
        )
        engine = VectorisedEngine(lean, ahead, self.stacks, self.table)
        if wanted == "compiled" or (wanted == "auto" and repays):
            try:
                return self._replayed(self._everywhere(lambda: self._compiled(kernel, ahead)))
            except Untraceable as obstacle:
                if wanted == "compiled":
                    raise
                _because(obstacle, engine)
        # Twice, since a step that wrote to a folded constant would be right the first time.
        self._everywhere(lambda: self._checked(self._checked(engine)))
        return self._replayed(engine)

    def _replayed(self, engine: Engine) -> Engine:
        """On a GPU, the engine as a CUDA graph if it can be one. Both give the same bits."""
        if self.step.functional.device.type == "cpu":
            return engine
        try:
            return self._everywhere(
                lambda: self._checked(CudaGraphEngine(engine, self.example, self.draws))
            )
        except Untraceable as obstacle:
            self._reset()
            return _because(obstacle, engine)

    def _trace(self) -> GraphModule:
        if self.trial.obstacle:
            raise Untraceable(self.trial.obstacle)
        if min(self.draws.row_counts) < self.draws.width:
            raise Untraceable("its full batches differ in size")
        return self.trial.graph or trace_step(self.step, *self.trial.arguments())

    def _compiled(self, kernel: GraphModule, ahead: DrawsAhead) -> Engine:
        if not has_compiler():
            raise Untraceable("there is no C++ compiler")
        leaves, columns = self.stacks[0].leaves(), pytree.tree_leaves(self.table.columns)
        arguments = [*leaves, *columns, self.example.rows[0], *self.example.given.tensors()]
        arguments += next(ahead(self.example.given.keys), ())
        places = range(len(leaves), len(leaves) + len(columns))
        compiled = compile_kernel(kernel, arguments, places, self.threads)
        return self._checked(VectorisedEngine(compiled, ahead, self.stacks, self.table))

    def _checked(self, engine: Engine) -> Engine:
        first = [leaf[0] for leaf in self.stacks[0].leaves()]
        try:
            assign(first, self.trial.before)
            with torch.inference_mode():
                engine.local_steps([self.example], self.draws, round=1)
            if not self.trial.accepts(first):
                raise Untraceable("its fast form gives another result than the plain one")
        finally:
            self._reset()
        return engine

    def _reset(self) -> None:
        for stack in self.stacks:
            stack.reset()

    def _everywhere(self, attempt: Callable[[], Any]) -> Any:
        """The attempt's result if it succeeds on all ranks."""
        with self.world.sharing_errors(), transforming():
            return attempt()


def _because(obstacle: Untraceable, engine: Engine) -> Engine:
    engine.reason = str(obstacle)
    return engine


def _computes(node: torch.fx.Node) -> bool:
    is_view = getattr(node.target, "is_view", node.target is operator.getitem)
    return node.op == "call_function" and "val" in node.meta and not is_view


def _result_sizes(graph: GraphModule) -> list[int]:
    """The entries of each tensor that a graph computes, where its shape is known."""
    results = pytree.tree_leaves([n.meta["val"] for n in graph.graph.nodes if _computes(n)])
    sizes = (result.numel() for result in results if isinstance(result, torch.Tensor))
    return [size for size in sizes if isinstance(size, int)]
