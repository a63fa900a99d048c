"""Replays a stacked step on a GPU as one CUDA graph, in place of a launch for each operation."""

from collections.abc import Iterable

import torch

from distsgda._torch import pytree
from distsgda.engine.draws import Draw, Draws
from distsgda.engine.loop import Engine


class CudaGraphEngine(Engine):
    """Records one step of another engine. Its draw lies in tensors that are refilled."""

    def __init__(self, engine: Engine, example: Draw, draws: Draws) -> None:
        """Raises a RuntimeError if the step waits for the GPU, which a CUDA graph cannot do."""
        self.engine, self.name, self.reason = engine, engine.name, engine.reason
        self.fixed: Draw = pytree.tree_map(torch.clone, example)
        # Libraries allocate on their first call in a stream, which may not happen during capture.
        stream, mode = torch.cuda.Stream(), torch.cuda.get_sync_debug_mode()
        stream.wait_stream(torch.cuda.current_stream())
        torch.cuda.set_sync_debug_mode("error")  # A failed capture would spoil the stream.
        try:
            with torch.cuda.stream(stream), torch.inference_mode():
                engine.local_steps([self.fixed], draws, round=1)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            stream.synchronize()
        self.graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, may go on using the GPU.
        capture = torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local")
        with capture, torch.inference_mode():
            engine.local_steps([self.fixed], draws, round=1)

    def local_steps(self, steps: Iterable[Draw], draws: Draws, round: int) -> None:
        for draw in steps:
            for fixed, drawn in zip(self.fixed.tensors(), draw.tensors(), strict=True):
                fixed.copy_(drawn)
            self.graph.replay()
