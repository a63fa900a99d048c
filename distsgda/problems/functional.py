"""The functional form of a `Problem`: pure functions of its tensors, packed into flat rows."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import accumulate, pairwise, starmap
from typing import Any

import torch
from torch import Tensor

from distsgda.algorithms import Point
from distsgda.errors import InputError, raise_if_out_of_memory
from distsgda.problems.devices import OnDevice, keep_recurrent_layers_from_cudnn
from distsgda.problems.fingerprint import Fingerprint, PythonState
from distsgda.problems.players import Players, can_be_mixed, holding, tensors_of, trained_tensors
from distsgda.problems.precision import DefaultDtype
from distsgda.problems.problem import Problem
from distsgda.problems.projections import Tensors, project
from distsgda.randomness import Keys
from distsgda.seeding import following_torch, private_generators, run_generators

CACHE_LINE = 16
"""In float32 entries. Long rows are padded to it with zeros, which keeps vector loads aligned."""
_FUNCTIONS = ("loss", "primal_loss", "metrics", "scores", "pictures", "project_x", "project_y")


class Packing:
    """The layout of named tensors, end to end, in one flat row."""

    def __init__(self, tensors: Mapping[str, Tensor], padded: bool = True) -> None:
        self.shapes = {name: tensor.shape for name, tensor in tensors.items()}
        edges = [0, *accumulate(math.prod(shape) for shape in self.shapes.values())]
        self.spans = dict(zip(tensors, starmap(slice, pairwise(edges)), strict=True))
        self.size = self.width = edges[-1]
        if padded and self.size > 16 * CACHE_LINE:
            self.width += -self.size % CACHE_LINE

    def views(self, rows: Tensor) -> dict[str, Tensor]:
        """The tensors inside `rows`, of the shape [..., width], with the leading axes kept."""
        return {
            name: rows[..., span].view((*rows.shape[:-1], *self.shapes[name]))
            for name, span in self.spans.items()
        }

    def pack(self, tensors: Iterable[Tensor], dtype: torch.dtype, device: torch.device) -> Tensor:
        row = torch.zeros(self.width, dtype=dtype, device=device)
        for view, tensor in zip(self.views(row).values(), tensors, strict=True):
            view.copy_(tensor.detach())
        return row


class FunctionalProblem:
    """A `Problem` as pure functions of tensors, which are named `x.NAME` and `y.NAME`.

    A model is one flat row: the trained tensors, then the buffers.
    """

    def __init__(self, problem: Problem, dtype: torch.dtype, device: torch.device) -> None:
        self.problem, self.dtype, self.device = problem, dtype, device
        trained = trained_tensors(problem)
        players = self.players = Players(problem, dtype, device)
        buffers = {name: b for name, b in players.named_buffers() if can_be_mixed(b)}
        self.trained, self.buffers = Packing(trained), Packing(buffers)
        self.primal_size = sum(t.numel() for name, t in trained.items() if name[0] == "x")
        """x's columns, which come before y's."""
        self.start = self.trained.pack(trained.values(), dtype, device)
        self.start_buffers = self.buffers.pack(buffers.values(), dtype, device)
        self._buffer_types = {name: buffer.dtype for name, buffer in buffers.items()}
        self._in_modules = [name for name, _ in players.named_parameters() if name in trained]
        starts = self.trained.views(self.start)
        for name in self._in_modules:
            players.get_parameter(name).data = starts[name]  # One copy of a large model is enough.
        own = {
            name: tensor
            for player, module in (("x", players.x), ("y", players.y))
            for name, tensor in tensors_of(player, players.fixed.get(player, module)).items()
        }
        swapped = {id(own[name]): name for name in (*self._in_modules, *buffers)}
        self._places = players.places(swapped)
        self._aliases = {name: swapped[id(t)] for name, t in own.items() if id(t) in swapped}
        self.frozen = {name: t.detach() for name, t in own.items() if id(t) not in swapped}
        """What all replicas share: frozen parameters, and buffers that cannot be averaged."""
        self._generators = private_generators(self.fingerprint().objects.values())
        self._default_dtype, self._is_running = DefaultDtype(dtype), False
        self._on_device: AbstractContextManager[Any] = nullcontext()
        if device.type != "cpu":
            self._on_device = OnDevice(device)
            keep_recurrent_layers_from_cudnn(players)
        self.with_gradient: set[str] = set()
        """The players, of "x" and "y", that got a gradient in some call of `field`."""

    def fingerprint(self) -> Fingerprint:
        """The fingerprint of the problem's functions and the run's modules."""
        return Fingerprint(*self._roots())

    def python_state(self, *more: Any) -> PythonState:
        """The values that those, and the objects in `more`, hold at this moment."""
        return PythonState(*self._roots(*more))

    def _roots(self, *more: Any) -> tuple[list[Any], set[int]]:
        functions = [getattr(self.problem, name) for name in _FUNCTIONS]
        weights = {id(parameter) for parameter in self.players.parameters()}
        return [functions, self.players, more], weights

    def point(self, tensors: Sequence[Tensor]) -> Point:
        """The trained tensors, given in packing order, by player and name."""
        z = Point({}, {})
        for name, tensor in zip(self.trained.spans, tensors, strict=True):
            getattr(z, name[0])[name[2:]] = tensor
        return z

    def ordered(self, z: Point) -> list[Tensor]:
        """The inverse of `point`."""
        return [getattr(z, name[0])[name[2:]] for name in self.trained.spans]

    def unpack(self, models: Tensor) -> tuple[Point, Tensors]:
        """The point and the buffers in rows of the shape [..., trained width + buffer width]."""
        z = self.point(list(self.trained.views(models).values()))
        return z, self.buffers.views(models[..., self.trained.width :])

    def start_model(self) -> Tensor:
        return torch.cat([self.start, self.start_buffers])

    def named(self, model: Tensor) -> Tensors:
        """All the tensors of a model, frozen ones too."""
        _, buffers = self.unpack(model)
        restored = {name: self._restored(name, buffer) for name, buffer in buffers.items()}
        tensors = self.trained.views(model) | restored | self.frozen
        return tensors | {name: tensors[first] for name, first in self._aliases.items()}

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode. Autograd stays on, since a gradient penalty needs it for its value."""
        modes = [(module, module.training) for module in self.players.modules()]
        self.players.eval()
        try:
            yield
        finally:
            for module, mode in modes:
                module.training = mode

    def layers(self) -> dict[str, slice]:
        """Each layer's columns. A module's weight and bias make one layer."""
        spans: dict[str, slice] = {}
        for name, span in self.trained.spans.items():
            nested = name in self._in_modules and name.count(".") > 1
            layer = name.rpartition(".")[0] if nested else name
            spans[layer] = slice(spans.get(layer, span).start, span.stop)
        return spans

    def call(
        self, function: Callable[..., Any], z: Point, buffers: Tensors, *arguments: Any
    ) -> Any:
        """`function(x, y, *arguments)` at z. Entries of `buffers` are replaced by their updates."""
        private = following_torch(self._generators) if self._generators else nullcontext()
        with self.running(), private:
            try:
                return self._call(function, z, buffers, *arguments)
            except RuntimeError as error:
                raise_if_out_of_memory(error)
                if found := re.match(r"(.+?) does not have a deterministic impl", str(error)):
                    raise InputError(
                        f"On a GPU, torch's {found[1]} gives another result each time, which "
                        "would pass for instability: use another layer, or device=cpu."
                    ) from error
                if "require grad" not in str(error) or any(t.requires_grad for t in z.tensors()):
                    raise
            # A penalty on the parameters' own gradients needs them even for its value.
            with torch.enable_grad():
                return self._call(function, z.map(_differentiable), buffers, *arguments)

    def field(self, z: Point, buffers: Tensors, *arguments: Any) -> Point:
        """H(z) = (∇ₓf, −∇ᵧf), by autograd."""
        problem, at = self.problem, z.map(_differentiable)

        # Within the call, since a checkpointed module runs again during the backward pass.
        def differentiate(*given: Any) -> Point:
            if problem.primal_loss is None:
                return self._gradient(problem.loss(*given), at)
            dual = self._gradient(problem.loss(*given), Point({}, at.y)).y
            return Point(self._gradient(problem.primal_loss(*given), Point(at.x, {})).x, dual)

        with torch.enable_grad():
            gradient = self.call(differentiate, at, buffers, *arguments)
        for given, used in zip(z.tensors(), at.tensors(), strict=True):
            if given.untyped_storage() is not used.untyped_storage():
                raise InputError(
                    "The loss assigns to a parameter's .data, which would not last: "
                    "constrain a player with project_x or project_y."
                )
        return Point(gradient.x, {name: -tensor for name, tensor in gradient.y.items()})

    def project(self, z: Point) -> Point:
        return Point(project(self.problem.project_x, z.x), project(self.problem.project_y, z.y))

    def project_row(self, row: Tensor) -> Tensor:
        """`project` for the trained columns of one row."""
        z = self.project(self.point(list(self.trained.views(row).values())))
        return self.trained.pack(self.ordered(z), self.dtype, self.device)

    def noise(self, keys: Keys) -> list[Tensor]:
        """The loss's arguments after the batch: a draw for each key, if the problem has noise."""
        noise = self.problem.noise
        return [] if noise is None else [noise.draw(keys, self.dtype, self.device)]

    def _call(
        self, function: Callable[..., Any], z: Point, buffers: Tensors, *arguments: Any
    ) -> Any:
        tensors = {name: getattr(z, name[0])[name[2:]] for name in self._in_modules}
        tensors |= {name: self._restored(name, buffer) for name, buffer in buffers.items()}
        with holding(self._places, tensors):
            result = self.players.forward(function, z, *arguments)
        for name, old in buffers.items():
            if getattr(tensors[name], "shape", None) != old.shape:
                raise InputError(f"The buffer {name} changes its shape: keep it at one size.")
            buffers[name] = tensors[name].detach().to(self.dtype)
        return result

    @contextmanager
    def running(self) -> Iterator[None]:
        """The context for users' code, with the run's generators and default dtype in this thread.

        Tensors that a function makes, as by torch.randn or from integers, take the run's dtype.
        They take its device too, as do those that it closes over.
        """
        if self._is_running:
            yield
            return
        self._is_running = True
        try:
            with self.precision(), run_generators(), self._on_device, self._default_dtype.applied():
                yield
        finally:
            self._is_running = False

    @contextmanager
    def precision(self) -> Iterator[None]:
        """Adds the remedy to an error about mixing float32 with float64."""
        try:
            yield
        except RuntimeError as error:
            if "double" in str(error).lower() and "float" in str(error).lower():
                note = (
                    f"This run casts the players and the data to {self.dtype} (the setting dtype). "
                    "Cast the other tensors that your function uses to the same."
                )
                if note not in getattr(error, "__notes__", ()):
                    error.add_note(note)
            raise

    def _restored(self, name: str, buffer: Tensor) -> Tensor:
        """A copy in the buffer's own type. Rows hold counters as floats, which mixing can blur."""
        dtype = self._buffer_types[name]
        return buffer.clone() if dtype.is_floating_point else buffer.round().to(dtype)

    def _gradient(self, loss: Any, z: Point) -> Point:
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            message = f"The loss must return one number as a tensor, not {found}: use .mean()."
            raise InputError(message)
        if not z.tensors() or not loss.requires_grad:
            return z.map(torch.zeros_like)
        gradients = torch.autograd.grad(loss, z.tensors(), allow_unused=True)
        owners = "x" * len(z.x) + "y" * len(z.y)
        self.with_gradient |= {o for o, g in zip(owners, gradients, strict=True) if g is not None}
        rest = iter(gradients)
        # An embedding's may be sparse.
        return z.map(lambda t: torch.zeros_like(t) if (g := next(rest)) is None else g.to_dense())


def _differentiable(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_()
