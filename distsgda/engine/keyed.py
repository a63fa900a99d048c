"""Dropout and torch's random functions, as pure functions of a step's key.

A traced step then has the key as one more input, and gives the same draws in every engine.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.nn.functional import scaled_dot_product_attention

from distsgda import _torch, randomness, seeding
from distsgda.engine.tracing import DRAWS, Untraceable, aten, base_of, is_random, written_by
from distsgda.per_thread import Overrides

FIRST_SEED, MOST_DRAWS, MOST_ENTRIES = 0x5EED << 32, 2**22, 2**40
RAREST_IN_16_BITS = 0.01
"""Four entries share one hash if the rounding of their probability is under 0.1% of it."""
ENTRIES_AHEAD = 2**17
"""Enough to hide the cost of a call, and few enough to stay in the cache."""
WIDEST_RANGE = 2**40
"""Of integers that are drawn evenly enough from a uniform number of 52 bits."""


def _hashes(keys: Tensor, draw: int, count: int) -> Tensor:
    """[*keys.shape, count] integers of 64 random bits."""
    places = draw * MOST_ENTRIES, draw * MOST_ENTRIES + count
    if not keys.is_cpu:
        coordinates = torch.arange(*places, device=keys.device)
        return randomness.fold_on_device(keys[..., None], coordinates)
    folded = randomness.fold(keys.numpy().view(np.uint64)[..., None], np.arange(*places))
    return torch.from_numpy(folded.view(np.int64))


def _uniform(keys: Tensor, draw: int, count: int) -> Tensor:
    """Numbers strictly between 0 and 1, in float64."""
    return (_hashes(keys, draw, count) >> 12).double().add_(2**51 + 0.5).mul_(2.0**-52)


def _bernoulli(keys: Tensor, draw: int, count: int, p: float, dtype: torch.dtype) -> Tensor:
    """Ones with the probability p, and zeros."""
    ones = keys.new_empty(*keys.shape, count, dtype=dtype)
    if min(p, 1 - p) < RAREST_IN_16_BITS:
        return torch.lt(_uniform(keys, draw, count), p, out=ones)
    parts = _hashes(keys, draw, -(-count // 4)).view(torch.int16)[..., :count]
    limit = round(p * 2**16) - 2**15
    if keys.is_cpu and dtype != torch.bfloat16:  # NumPy is several times quicker at this.
        np.less(parts.numpy(), limit, out=ones.numpy())
        return ones
    return torch.lt(parts, limit, out=ones)


_LIBRARY = torch.library.Library("distsgda", "FRAGMENT")


def _operator(function: Callable[..., Tensor], options: str = "") -> Any:
    """The function as an operator, which a trace records as one node for any number of keys."""
    name = function.__name__.lstrip("_")
    _LIBRARY.define(f"{name}(Tensor keys, int draw, int count{options}) -> Tensor")
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    operator = getattr(torch.ops.distsgda, name).default

    def blank(keys: Tensor, draw: int, count: int, *more: Any) -> Tensor:
        return keys.new_empty(*keys.shape, count, dtype=more[-1] if more else torch.float64)

    def stacked(info: Any, axes: Any, keys: Tensor, *more: Any) -> tuple[Tensor, int]:
        return operator(keys, *more), axes[0]

    _LIBRARY.impl(name, blank, "Meta")
    torch.library.register_vmap(operator, stacked, lib=_LIBRARY)
    return operator


UNIFORM, BERNOULLI = _operator(_uniform), _operator(_bernoulli, ", float p, ScalarType dtype")


class DrawsAhead:
    """Takes the random operators out of a stack's kernel, which then gets their results as inputs.

    They depend on the keys alone, so one call serves both sides and many steps.
    """

    def __init__(self, kernel: GraphModule) -> None:
        graph, self.calls, self.entries = kernel.graph, [], 0
        changed = {base_of(target) for node in graph.nodes for target in written_by(node)}
        keys = last = graph.find_nodes(op="placeholder")[-1]
        for node in list(keys.users):
            if node.target in (UNIFORM, BERNOULLI) and node not in changed:
                self.calls.append((node.target, node.args[1:]))
                self.entries += node.meta["val"].numel()
                with graph.inserting_after(last):
                    last = graph.placeholder(f"drawn{len(self.calls)}")
                last.meta["val"] = node.meta["val"]
                node.replace_all_uses_with(last)
                graph.erase_node(node)
        kernel.recompile()

    def __call__(self, keys: Sequence[Tensor]) -> Iterator[tuple[Tensor, ...]]:
        """The new inputs of each of the steps that have these keys."""
        at_once = max(1, ENTRIES_AHEAD // max(1, self.entries))
        for first in range(0, len(keys), at_once):
            stacked = torch.stack([*keys[first : first + at_once]])
            yield from zip(
                *(draw(stacked, *rest).unbind() for draw, rest in self.calls), strict=True
            )


class Sampler:
    """One call of a random function: values of the shape and dtype of `like`, by distribution.

    The methods' arguments have the names and the defaults of torch's operators.
    """

    def __init__(self, key: Tensor, draw: int, like: Tensor) -> None:
        self.source, self.like = (key, draw, like.numel()), like

    def uniform(self, to: float = 1.0, **options: float) -> Tensor:
        low = options.get("from", 0.0)
        values = self._unit() if (low, to) == (0, 1) else self._unit() * (to - low) + low
        # Rounding must not reach the upper end.
        highest = max(low, to - abs(to) * torch.finfo(self.like.dtype).eps)
        return values.clamp(max=highest)

    def normal(self, mean: Any = 0.0, std: Any = 1.0) -> Tensor:
        return (self._unit() * 2 - 1).erfinv() * math.sqrt(2) * std + mean

    def log_normal(self, mean: float = 1.0, std: float = 2.0) -> Tensor:
        return self.normal(mean, std).exp()

    def exponential(self, lambd: float = 1.0) -> Tensor:
        return self._unit().log() / -lambd

    def cauchy(self, median: float = 0.0, sigma: float = 1.0) -> Tensor:
        return ((self._unit() - 0.5) * math.pi).tan() * sigma + median

    def bernoulli(self, p: Tensor | float = 0.5) -> Tensor:
        if isinstance(p, Tensor):
            return self._unit() < p
        return BERNOULLI(*self.source, p, self.like.dtype).view(self.like.shape)

    def randint(self, low: int = 0, high: int | None = None) -> Tensor:
        if high is None or high - low > WIDEST_RANGE:
            raise Untraceable(f"{DRAWS} from a range of integers that is too wide")
        return (self._unit() * (high - low)).long() + low

    def random(self, to: int | None = None, **options: int) -> Tensor:
        return self.randint(options.get("from", 0), to)

    def randperm(self) -> Tensor:
        return self._unit().argsort()

    def multinomial(self, weights: Tensor, replacement: bool = False) -> Tensor:
        if replacement:
            sums = weights.double().cumsum(-1)
            return torch.searchsorted(sums, self._unit() * sums[..., -1:])
        waits = Sampler(*self.source[:2], weights).exponential()
        return (weights / waits).topk(self.like.shape[-1]).indices

    def _unit(self) -> Tensor:
        return UNIFORM(*self.source).view(self.like.shape)


_METHODS = {"rand": "uniform", "randn": "normal"}
_OF_RESULT = ("dtype", "layout", "device", "pin_memory", "memory_format")


class KeyedDraws(_torch.DispatchMode):
    """A dispatch mode that replaces the n-th call of a random operator by draw n of a key.

    It counts the calls in the seed of torch's generator. So code that rewinds the generator gets
    the same draws again, as activation checkpointing must.
    """

    def __init__(self, key: Tensor) -> None:
        super().__init__()
        self.key, self.generator = key, seeding.torch_generator()

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The context of one step, which leaves the generator as it was."""
        state = self.generator.get_state()
        self.generator.manual_seed(FIRST_SEED)
        attention = Overrides(torch.nn.functional, {"scaled_dot_product_attention": _attention})
        try:
            # On a GPU, the backward pass would run checkpointed code in a thread of its own.
            with torch.autograd.set_multithreading_enabled(False), attention.applied(), self:
                yield
        finally:
            self.generator.set_state(state)

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not is_random(function, args):
            return function(*args, **kwargs)
        with self:  # Without autograd, dropout arrives before it is split into its parts.
            result = _torch.call_in_parts(function, args, kwargs)
        if result is not NotImplemented:
            return result
        names = (argument.name for argument in _torch.declared_arguments(function))
        given = dict(zip(names, args, strict=False)) | kwargs
        if given.pop("generator", None) is not None:
            raise Untraceable(f"{DRAWS} from a generator of its own")
        name = function.overloadpacket.__name__
        sampler = partial(Sampler, self.key, self._next_draw())
        if name == "native_dropout":
            return _dropout(sampler(given["input"]), given["p"], given["train"])
        method = name.removesuffix("_like").removesuffix("_")
        method = _METHODS.get(method, method)
        if not hasattr(Sampler, method):
            raise Untraceable(f"{DRAWS} with torch's {name}")
        out = given.pop("self" if name.endswith("_") else "out", None)
        like = _result_of(name, given, out)
        if like.is_complex():
            raise Untraceable(f"{DRAWS} of a complex type")
        # What was asked of the CPU stays on the run's GPU, as a CUDA graph cannot wait for a copy.
        values = getattr(sampler(like), method)(**given).to(like.dtype)
        if out is None:
            return values
        if (out.shape, out.device) != (values.shape, values.device):
            raise Untraceable(f"{DRAWS} into a tensor of another shape or device")
        return out.copy_(values)

    def _next_draw(self) -> int:
        draw = self.generator.initial_seed() - FIRST_SEED
        if not 0 <= draw < MOST_DRAWS:
            raise Untraceable(f"{DRAWS} from a seed that it sets")
        self.generator.manual_seed(FIRST_SEED + draw + 1)
        return draw


def _result_of(name: str, given: dict[str, Any], out: Tensor | None) -> Tensor:
    """A tensor like a random operator's result. `given` keeps only the distribution's arguments."""
    options = {key: value for key in _OF_RESULT if (value := given.pop(key, None)) is not None}
    if out is not None:
        if name.endswith("_"):
            return out
        options |= {"dtype": out.dtype, "device": out.device}
    if name.endswith("_like"):
        return torch.empty_like(given.pop("self"), **options)
    if name == "bernoulli":
        given.setdefault("p", like := given.pop("self"))
        return like
    if name == "multinomial":
        weights = given["weights"] = given.pop("self")
        return weights.new_empty(*weights.shape[:-1], given.pop("num_samples"), dtype=torch.int64)
    if name in ("randint", "randperm"):
        options.setdefault("dtype", torch.int64)
    if name == "normal" and "size" not in given:
        return given["mean"] + given.get("std", 1.0)
    return aten.empty([given.pop("n")] if name == "randperm" else given.pop("size"), **options)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """Attention with its dropout as a separate operator. A GPU's fused kernels draw their own."""
    given = query, key, value
    if dropout_p == 0:
        return scaled_dot_product_attention(*given, attn_mask, dropout_p, is_causal, **options)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).where(attn_mask, -math.inf)
    return _torch.UNFUSED_ATTENTION(*given, attn_mask, dropout_p, is_causal, **options)[0]


def _dropout(sampler: Sampler, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """The fused form, which a GPU takes, with the mask that a CPU gets."""
    keep = 1 if train is False else 1 - p
    mask = sampler.bernoulli(keep)
    return sampler.like * mask * (1 / keep if keep else 0), mask.bool()
