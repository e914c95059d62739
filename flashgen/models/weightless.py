"""Builds and runs PyTorch modules with no weights.

Small tensors are real, so masks, positions and routing work as usual, which they do not on the meta device. A weight
or any other large tensor is one number that stands for every element, and only the shape of a product is computed.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch

Tensor: TypeAlias = torch.Tensor

MAX_ELEMENTS = 2**20  # the largest tensor that holds real values
MAX_STEPS = 150_000
_META_STEPS = 4  # an operation on the meta device takes several times as long
_MAX_UNSET_ELEMENTS = 2**12

PRODUCTS = frozenset(("matmul", "__matmul__", "mm", "bmm", "baddbmm", "einsum"))
_WEIGHTED = {"linear", "addmm", "embedding", "multi_head_attention_forward"}
_WEIGHTED |= {f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)}
_UNSET = {"empty", "new_empty", "rand", "randn", "randint", "normal"}
# The size of these functions' results does not follow from the sizes of their tensors.
_GROWING = {"zeros", "ones", "full", "arange", "linspace", "eye", "new_zeros", "new_ones", "new_full", "repeat", "pad"}
_GROWING |= {"outer", "one_hot"}
_RANDOM_FILLS = {"normal_", "uniform_", "kaiming_uniform_"}  # these must leave the caller's generator as it is
_ATTRIBUTES = {"__get__", "__set__", "size", "dim", "numel", "__len__", "requires_grad_", "is_floating_point"}


class Weightless(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """While this mode is on, a product of activations is zeros, and whatever comes from a weight is ones."""

    def __init__(self) -> None:
        super().__init__()
        self._steps = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _ATTRIBUTES:
            return func(*args, **kwargs)
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise RuntimeError(f"it takes more than {MAX_STEPS} steps")
        return self.compute(name, func, list(tensors_in((*args, *kwargs.values()))), args, kwargs)

    def compute(self, name: str, func: Any, inputs: list[Tensor], args: Any, kwargs: dict[str, Any]) -> Any:
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if in_place and inputs and 0 in inputs[0].stride() and inputs[0].numel() > 1:
            return inputs[0]
        if name in _RANDOM_FILLS:
            return inputs[0].detach().zero_()
        if name == "linear":  # the commonest case, and the meta device is slow
            return stand_in((*inputs[0].shape[:-1], *inputs[1].shape[:-1]), inputs[0].dtype)
        large = _broadcast_size(inputs) > MAX_ELEMENTS
        unknown = name in PRODUCTS or name in _WEIGHTED or name in _UNSET
        if not (large or unknown or name in _GROWING):
            return func(*args, **kwargs)
        if in_place:
            return inputs[0]
        if name == "any" and len(args) == 1 and not kwargs:  # a truncated normal draws again while any is outside
            return torch.tensor(False)
        self._steps += _META_STEPS
        device = {"device": "meta"} if not inputs or "device" in kwargs else {}
        if name == "to":  # a move would leave the meta device
            return stand_in(inputs[0].shape, func(inputs[0].new_empty(0), *args[1:], **kwargs).dtype)
        shaped = func(*_mapped(_on_meta, args), **{key: _mapped(_on_meta, arg) for key, arg in kwargs.items()} | device)
        if not (large or unknown) and shaped.numel() <= MAX_ELEMENTS:
            return func(*args, **kwargs)
        if name in PRODUCTS and shaped.numel() <= MAX_ELEMENTS:
            zeros = torch.zeros(shaped.shape, dtype=shaped.dtype)
            return zeros + inputs[0] * kwargs.get("beta", 1) if name == "baddbmm" else zeros
        limit = _MAX_UNSET_ELEMENTS if name in _UNSET else MAX_ELEMENTS
        return _mapped(lambda tensor: stand_in(tensor.shape, tensor.dtype, limit), shaped)


def stand_in(shape: Sequence[int], dtype: Any = torch.float32, limit: int = MAX_ELEMENTS) -> Tensor:
    """Returns ones, or zeros for an index. Past `limit` elements they share one address."""
    value = int(dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)
    if math.prod(shape) > limit:
        return torch.full((), value, dtype=dtype).expand(tuple(shape))
    return torch.full(tuple(shape), value, dtype=dtype)


def built(make: Callable[[], Any]) -> Any:
    """Returns the module that `make` builds, ready for inference and with ones in every parameter."""
    with Weightless():
        module = make()
    for parameter in module.parameters():
        parameter.data = stand_in(parameter.shape, parameter.dtype, limit=1)
    return module.eval()


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def _broadcast_size(tensors: list[Tensor]) -> int:
    axes = itertools.zip_longest(*(reversed(tensor.shape) for tensor in tensors), fillvalue=1)
    size: int = math.prod(map(max, axes))
    return size


def _on_meta(tensor: Tensor) -> Any:
    if tensor.ndim == 0:  # it may be a size or an index
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _mapped(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        return type(value)([_mapped(function, item) for item in value])
    return function(value) if isinstance(value, torch.Tensor) else value
