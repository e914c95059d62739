"""Transformers' masks in the forms that flashgen's kernels are fast at.

Transformers describes a mask as a function of indices, built from a few known parts. The known parts become flags, and
anything else is evaluated into a dense mask.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from transformers import masking_utils as masking
from transformers.utils.versions import require_version

from flashgen.integrations.common import Tensor
from flashgen.runtime import torch_internals as internals

require_version("transformers>=5.27", "flashgen reads the masks of that version: pip install -U transformers")

MaskFunction = Callable[..., Any]

# Closures from one factory share their code.
_AND = masking.and_masks().__code__
_LAST_KEYS = masking.sliding_window_overlay(1).__code__
_NEAR_KEYS = masking.sliding_window_bidirectional_overlay(1).__code__
_SAME_SEQUENCE = masking.packed_sequence_mask_function(None).__code__
_BY_POSITION = masking.remap_positions_for_packed_sequence(None, None).__code__

# What can be asked of a mask without reading it. Checkpointing and torch.compile inspect their inputs in these ways.
_METADATA = frozenset(("shape", "size", "ndim", "dim", "numel", "dtype", "device", "get_device", "requires_grad"))
_METADATA |= {"__len__", "ndimension", "nelement", "element_size", "itemsize", "nbytes"}
_METADATA |= {"layout", "stride", "storage_offset", "untyped_storage", "grad", "grad_fn"}
_METADATA |= {name for name in dir(torch.Tensor) if name.startswith("is_")} - {"is_nonzero"}
_METADATA |= internals.private_metadata_names(torch)


class MaskPattern(NamedTuple):
    """Describes which keys each query sees: those that every field allows."""

    causal: bool = False
    window: tuple[int, int] | None = None
    keys: int | None = None  # how many are in use; the causal mask and the window align to the last of them
    lengths: Tensor | None = None  # the same for each sequence, where only the device knows it
    visible: Tensor | None = None  # a mask with four axes, over all the keys
    offsets_q: Tensor | None = None  # where packed sequences start in the flattened batch
    offsets_k: Tensor | None = None
    longest: int | None = None  # the length of the longest packed sequence


class LazyMask(torch.Tensor):  # type: ignore[misc]
    """The float mask of eager attention, which is built only if something reads it.

    Models slice, extend and edit their masks, and some add them to scores of their own. They get the real values.
    Only a mask that reaches the attention function unread is replaced by its pattern.
    """

    pattern: MaskPattern
    build: Callable[[], Tensor]
    built: Tensor | None

    def dense(self) -> Tensor:
        if self.built is None:
            self.built = self.build()
        return self.built

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with internals.without_subclass_overrides(torch):
            name = getattr(func.__self__ if func.__name__ in ("__get__", "__set__") else func, "__name__", "")
            if name in _METADATA:
                return func(*args, **kwargs)
            if name in ("contiguous", "detach", "to") and isinstance(args[0], LazyMask) and args[0].built is None:
                if name != "to":
                    return args[0]
                like = args[0].new_empty(0, 0, 0, 0).to(*args[1:], **kwargs)
                if like.is_floating_point() and not kwargs.get("copy"):
                    return _moved(args[0], like)
        args, kwargs = internals.tree_map_only(torch, LazyMask, LazyMask.dense, (args, kwargs))
        return func(*args, **kwargs)


def _lazy(
    pattern: MaskPattern, build: Callable[[], Tensor], shape: tuple[int, ...], dtype: torch.dtype, device: Any
) -> Tensor:
    # Under torch.export, fake tensors or any other dispatch mode, a tensor cannot become a subclass.
    if not torch.compiler.is_dynamo_compiling() and internals.in_dispatch_mode(torch):
        return build()
    mask: LazyMask = torch.full((), torch.nan, dtype=dtype, device=device).expand(shape).as_subclass(LazyMask)
    mask.pattern, mask.build, mask.built = pattern, build, None
    return mask


def _moved(mask: LazyMask, like: Tensor) -> Tensor:
    """Returns the mask on `like`'s device and in its dtype, for a model that spans GPUs or casts its inputs."""
    if (like.device, like.dtype) == (mask.device, mask.dtype):
        return mask
    pattern = internals.tree_map_only(torch, torch.Tensor, lambda field: field.to(like.device), mask.pattern)
    return _lazy(pattern, lambda: mask.build().to(like), mask.shape, like.dtype, like.device)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: Any = "cpu",
    **hints: Any,
) -> Tensor:
    """Implements Transformers' mask interface."""
    if isinstance(q_offset, torch.Tensor):
        q_offset = q_offset.clone()  # a static cache advances its counter in place
    where = batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask
    how = {"use_vmap": hints.get("use_vmap", False), "device": device}
    shape = batch_size, 1, q_length, kv_length

    pattern, complete = _pattern_of(mask_function, hints)
    padding = masking.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is not None:
        pattern = pattern._replace(visible=padding[:, None, None, kv_offset : kv_offset + kv_length].bool().clone())
    if pattern.causal or pattern.window:
        used = q_offset - kv_offset + q_length
        on_device = isinstance(used, torch.Tensor)
        aligned = not on_device and (q_length <= used <= kv_length if pattern.causal else used == kv_length)
        # A compiled step of decoding would be compiled again for each value of an int.
        changing = on_device or (aligned and q_length == 1 and not hints.get("allow_is_causal_skip", True))
        if changing and pattern.causal and complete and padding is None:
            lengths = torch.zeros(batch_size, dtype=torch.int32, device=device)
            pattern = pattern._replace(lengths=lengths.add_(used))
        elif aligned and (q_length > 1 or (complete and padding is None)):
            pattern = pattern._replace(keys=None if used == kv_length else used)
        else:  # for one query, the dense mask is no larger than the padding
            pattern, complete = MaskPattern(), False
    if not complete or (pattern.offsets_q is not None and (padding is not None or q_length != kv_length)):
        visible = masking.sdpa_mask(*where, allow_is_causal_skip=False, **how)
        pattern = pattern._replace(visible=visible, offsets_q=None, offsets_k=None)
    return _lazy(pattern, functools.partial(masking.eager_mask, *where, dtype=dtype, **how), shape, dtype, device)


def _pattern_of(function: MaskFunction, hints: dict[str, Any]) -> tuple[MaskPattern, bool]:
    """Returns a pattern that keeps every key that the function keeps, and whether it equals the function."""
    if torch.compiler.is_compiling():
        # The compiler cannot look into a closure that holds a tensor. Transformers allows a skip only if there is
        # none, or for chunks.
        skips = hints.get("allow_is_causal_skip") or hints.get("allow_is_bidirectional_skip")
        chunks = getattr(hints.get("config"), "attention_chunk_size", None)
        plain = function is masking.causal_mask_function or function is masking.bidirectional_mask_function
        if not plain and (not skips or chunks):
            return MaskPattern(), False
    elif packed := _packed(function):
        function, offsets = packed
        pattern, complete = _flags(function)  # within a sequence, positions differ as indices do
        return pattern._replace(offsets_q=offsets, offsets_k=offsets, longest=int(offsets.diff().max())), complete
    return _flags(function)


def _flags(function: MaskFunction) -> tuple[MaskPattern, bool]:
    left, right, complete = _window_sizes(function)
    return MaskPattern(right == 1, (left - 1, right - 1) if left else None), complete


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _window_sizes(function: MaskFunction) -> tuple[int, int, bool]:
    """Returns the keys that a query sees on each side (with its own; 0 is all), and whether that is the whole mask."""
    lefts, rights, complete = [], [], True
    for term in _terms(function):
        code = getattr(term, "__code__", None)
        size = _captured(term)["sliding_window"] if code in (_LAST_KEYS, _NEAR_KEYS) else None
        if term is masking.causal_mask_function:
            rights.append(1)
        elif not isinstance(size, int) or size < 1:
            complete &= term is masking.bidirectional_mask_function
        elif code is _LAST_KEYS:
            lefts.append(size)
        else:
            lefts.append(size + 1)
            rights.append(size + 1)
    return min(lefts, default=0), min(rights, default=0), complete


def _packed(function: MaskFunction) -> tuple[MaskFunction, Tensor] | None:
    """Returns the function within each sequence and the sequences' offsets, if the positions restart."""
    terms = list(_terms(function))
    if [getattr(term, "__code__", None) for term in terms] != [_BY_POSITION, _SAME_SEQUENCE]:
        return None
    inner, sequences = _captured(terms[0]), _captured(terms[1])["packed_sequence_mask"]
    if masking.is_tracing(sequences) or inner["position_ids"].shape != sequences.shape:
        return None
    # Transformers has just waited for the device, to learn that the rows are packed, so these waits are short.
    steps = sequences.diff()
    if not torch.equal(steps, (inner["position_ids"].diff() != 1).to(steps.dtype)):
        return None
    starts = torch.nn.functional.pad(steps, (1, 0), value=1).flatten()
    return inner["mask_function"], torch.nn.functional.pad(starts, (0, 1), value=1).nonzero()[:, 0].int()


def _terms(function: MaskFunction) -> Iterator[MaskFunction]:
    """Yields the functions that must all be true."""
    if getattr(function, "__code__", None) is _AND:
        for part in _captured(function)["mask_functions"]:
            yield from _terms(part)
    else:
        yield function


def _captured(function: Any) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__, strict=True)
    return {name: cell.cell_contents for name, cell in cells}
