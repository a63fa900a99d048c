"""One step of torch's elementwise optimizers as a pure function, which the fast engines trace.

The arithmetic is torch's own `step`. While it is traced, its in-place operations return new
tensors, and the numbers that it would read with `.item()` stay tensors.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from torch import Tensor, optim
from torch.overrides import TorchFunctionMode

from distsgda.algorithms.algorithm import Tensors

ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop),
    *(optim.NAdam, optim.Adamax, optim.Adadelta, optim.Adagrad),
)
SINGLE_TENSOR = {"foreach": False, "fused": False, "capturable": False, "differentiable": False}
"""The options that choose among torch's implementations of the same update."""


def elementwise_step(
    kind: type[optim.Optimizer],
    options: Mapping[str, Any],
    lr: Tensors,
    parameters: Tensors,
    gradients: Tensors,
    moments: Mapping[str, Tensors],
    scalars: Tensors,
) -> tuple[Tensors, dict[str, Tensors], Tensors]:
    """The parameters, moments and scalars after a step of `kind` with these options.

    Args:
        lr: Each parameter's rate.
        moments: The entries of torch's state that are shaped like the parameters.
        scalars: Its other entries, such as `step`, which are equal for all parameters.
    """
    is_traced = any(type(rate) is not Tensor for rate in lr.values())
    pure = _OutOfPlace()
    copy = pure.stand_in if is_traced else Tensor.clone
    own = {name: copy(tensor.detach()) for name, tensor in parameters.items()}
    by_rate: dict[Tensor, list[Tensor]] = {}
    for name, parameter in own.items():
        by_rate.setdefault(lr[name], []).append(parameter)
    groups = [
        {**options, **SINGLE_TENSOR, "lr": rate if is_traced else rate.item(), "params": members}
        for rate, members in by_rate.items()
    ]
    optimizer = kind(groups)  # type: ignore[call-arg]
    states = {}
    for name, parameter in own.items():
        parameter.grad = gradients[name]
        state = scalars | {key: tensors[name] for key, tensors in moments.items()}
        states[name] = optimizer.state[parameter] = {k: copy(t) for k, t in state.items()}
    with pure if is_traced else nullcontext():
        optimizer.step()
    return (
        {name: pure.value(parameter).detach() for name, parameter in own.items()},
        {key: {name: pure.value(states[name][key]) for name in own} for key in moments},
        {key: pure.value(states[next(iter(own))][key]) for key in scalars},
    )


class _OutOfPlace(TorchFunctionMode):
    """Leaves every tensor as it is, and keeps the value that in-place operations would give it."""

    def __init__(self) -> None:
        super().__init__()
        self._values: dict[Tensor, Tensor] = {}
        self._scalars: dict[tuple[object, ...], tuple[Tensor, Sequence[Any]]] = {}

    def value(self, operand: Any) -> Any:
        return self._values.get(operand, operand) if isinstance(operand, Tensor) else operand

    def stand_in(self, tensor: Tensor) -> Tensor:
        """A tensor that starts at this value, and is updated apart from it."""
        other = tensor.detach()
        self._values[other] = tensor
        return other

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = dict(kwargs or {}), func.__name__
        if name == "__get__" or not any(isinstance(each, Tensor) for each in args):
            return func(*args, **kwargs)
        target = kwargs.pop("out", None)
        if name in ("__iadd__", "__imul__") or (name.endswith("_") and not name.endswith("__")):
            target, func = args[0], getattr(Tensor, name.removeprefix("__i").strip("_"))
        result = self._once(func, [*map(self.value, args)], kwargs)
        if target is None:
            return result
        self._values[target] = self._once(Tensor.to, [result, target.dtype], {})
        return target

    def _once(self, func: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Shares the bias corrections, which torch works out anew for each parameter."""
        if kwargs or any(isinstance(each, Tensor) and each.ndim for each in args):
            return _with_tensor_factors(func, args, kwargs)
        key = func, *((id(each),) if isinstance(each, Tensor) else each for each in args)
        if key not in self._scalars:  # The arguments are kept, or their ids could be used again.
            self._scalars[key] = _with_tensor_factors(func, args, kwargs), args
        return self._scalars[key][0]


def _with_tensor_factors(func: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Call `func`, with tensors where it takes or gives Python's numbers."""
    if func is Tensor.item:
        return args[0].double()
    if func.__name__ == "__rpow__":
        # Inductor computes an exp once, and would repeat a `**` for every entry of the model.
        exponent, base = args
        return (exponent * (math.log(base) if base else -math.inf)).exp()
    factor = kwargs.get("alpha", kwargs.get("value"))
    if isinstance(factor, Tensor):
        first, second, *third = args
        term = second / third[0] if func is Tensor.addcdiv else math.prod(third, start=second)
        return first + factor.to(first.dtype) * term
    return func(*args, **kwargs)
