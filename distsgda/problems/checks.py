"""Catch a function that uses the players as the user made them, in place of its arguments.

Such a loss would get no gradient, and such a metric would describe the start point for ever.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from distsgda import _torch
from distsgda._torch import pytree
from distsgda.errors import InputError
from distsgda.problems.functional import FunctionalProblem
from distsgda.problems.players import tensors_of


def require_use_of_arguments(functional: FunctionalProblem, batch: Any, *noise: Tensor) -> None:
    """Call each of the problem's functions once, and refuse one that bypasses its x or y."""
    problem = functional.problem
    given = tensors_of("x", problem.x) | tensors_of("y", problem.y)
    watched = {id(t): name for name, t in given.items() if name not in functional.frozen}
    # A module may keep its parameters in a list of its own, where no replica's replace them.
    watched |= {
        id(p): name
        for name, p in functional.players.named_parameters()
        if name not in functional.frozen
    }
    if watched.keys().isdisjoint(functional.fingerprint().objects):
        return

    def check(label: str, function: Callable[..., Any] | None, *arguments: Any) -> None:
        if function is None:
            return
        z, buffers = functional.unpack(functional.start_model())
        own = dict(zip(functional.trained.spans, functional.ordered(z), strict=True))
        with _Watch(label, watched) as watch:
            functional.call(function, z, buffers, *pytree.tree_map(Tensor.clone, arguments))
        # A dict's plain tensor may serve as an anchor, if the argument is used beside it.
        for name, tensor in own.items():
            if id(given[name]) in watch.used and id(tensor) not in watch.used:
                raise _refusal(label, name)

    check("loss", problem.loss, batch, *noise)
    check("primal_loss", problem.primal_loss, batch, *noise)
    with functional.evaluating():
        check("metrics", problem.metrics, batch, *noise)
        check("pictures", problem.pictures)
        if scores := problem.scores:
            check("scores", lambda x, _, rows: scores(x, rows), batch)


class _Watch(_torch.DispatchMode):
    """A dispatch mode that records the tensors used, and raises at a watched parameter.

    It stops at the first, and so before BatchNorm can change the user's statistics.
    """

    def __init__(self, label: str, watched: dict[int, str]) -> None:
        super().__init__()
        self.label, self.watched = label, watched
        self.used: dict[int, Tensor] = {}

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = function.overloadpacket.__name__
        if not (name.startswith("new_") or name.endswith("_like")):  # These read no values.
            for tensor in pytree.tree_leaves((args, kwargs)):
                self.used[id(tensor)] = tensor
                changed = _torch.is_mutating(function) and tensor is args[0]
                if id(tensor) in self.watched and (isinstance(tensor, nn.Parameter) or changed):
                    raise _refusal(self.label, self.watched[id(tensor)])
        return function(*args, **(kwargs or {}))


def _refusal(label: str, name: str) -> InputError:
    return InputError(
        f"The problem's {label} uses the original {name}, which training never changes: reach it "
        f"through the argument {name[0]}, and not through a variable or a list made earlier. "
        "For a fixed reference to the start, use a copy.deepcopy."
    )
