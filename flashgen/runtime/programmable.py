"""Turns a call's functions, block mask and dropout into plain arguments: graphs, arrays and numbers.

Everything after this sees only those, so a plan or a fast path never holds on to a captured value. torch.compile traces
`expand`, but not the tracer.
"""

import sys
from collections.abc import Mapping
from typing import Any

from flashgen.errors import ArgumentError
from flashgen.runtime.options import BLOCK_LISTS, BLOCK_NUMBERS, OPTIONS
from flashgen.runtime.watching import function_arguments, with_gradients
from flashgen.scalars import shown
from flashgen.spec.features import FUNCTION_FIELDS
from flashgen.spec.functions import UserFunction

Arguments = dict[str, Any]
KEYWORDS = frozenset(("score_mod", "mask_mod", "block_mask", "dropout", "seed", "captured_grad"))
# PyTorch gives these to a BlockMask that has no function, and to a slice of one.
_NO_MASK, _SLICED = "noop_mask", "_sliced_mask_mod_error"


class Unexpanded(dict[str, Any]):
    """Arguments that still have the `KEYWORDS` as the caller gave them. A dispatcher expands them."""


def expand(given: Mapping[str, Any], traces: bool = True) -> Arguments:
    """Returns the arguments with the `KEYWORDS` replaced by what they stand for now. Without `traces`, the functions
    stay as they are."""
    args = {**given}
    block_mask, wanted = args.pop("block_mask", None), args.pop("captured_grad", False)
    dropout, seed = args.pop("dropout", None), args.pop("seed", None)
    if block_mask is not None:
        _add_block_mask(args, block_mask)
    if dropout is not None and (dropout := _probability(dropout)) != 0:
        args["dropout"], args["seed"] = dropout, draw_seed(args["q"]) if seed is None and draws(args) else seed
    for name in FUNCTION_FIELDS:
        function = args.pop(name, None)
        if function is None:
            continue
        if not callable(function) and type(function) is not UserFunction:
            raise ArgumentError(f"{name} is {shown(function)}: pass a function, and an array as mask=")
        args[name] = function
        if traces and callable(function):
            args |= function_arguments(name, function, getattr(args.get("q"), "device", None))
    if wanted is not False and wanted is not None:
        _want_gradients(args, wanted, traces)
    return args


def _want_gradients(args: Arguments, wanted: Any, traced: bool) -> None:
    """`wanted` is a flag, or a loaded kernel's own graph, which says for each array whether it gets a gradient."""
    names = gradient_names(wanted) if type(wanted) is UserFunction else None
    if names is None and not OPTIONS["captured_grad"][1](wanted):
        return
    if "score_mod" not in args:
        raise ArgumentError("captured_grad asks for the gradients of what score_mod reads: pass score_mod too")
    if traced:
        args["score_mod"] = with_gradients(args["score_mod"], names)
    else:
        args["captured_grad"] = True


def gradient_names(graph: UserFunction) -> tuple[str, ...]:
    return tuple([array.name for array in graph.arrays if array.grad])


def _add_block_mask(args: Arguments, block_mask: Any) -> None:
    if getattr(block_mask, "kv_num_blocks", None) is None or getattr(block_mask, "kv_indices", None) is None:
        raise ArgumentError(
            f"block_mask is {shown(block_mask)}: pass the result of flashgen.block_mask, or PyTorch's BlockMask"
        )
    for name in BLOCK_LISTS:
        if getattr(block_mask, name) is not None:
            args[name] = getattr(block_mask, name)
    args[BLOCK_NUMBERS[0]], args[BLOCK_NUMBERS[1]] = block_mask.BLOCK_SIZE
    if block_mask.seq_lengths is not None:
        args[BLOCK_NUMBERS[2]], args[BLOCK_NUMBERS[3]] = block_mask.seq_lengths
    own = own_mask_mod(block_mask)
    if args.get("mask_mod") is None:
        args["mask_mod"] = own
    elif own is not None and args["mask_mod"] != own:
        raise ArgumentError(
            "block_mask was made from another mask_mod, and its full blocks would skip this one: "
            "combine the two functions, and make the block mask from that"
        )
    if args["mask_mod"] is None and getattr(block_mask.mask_mod, "__name__", None) == _SLICED:
        raise ArgumentError(
            "block_mask is a slice, which has lost its function: pass mask_mod= with the slice's offset"
        )


def own_mask_mod(block_mask: Any) -> Any:
    """Returns the function that a block mask brings, or None."""
    function: Any = getattr(block_mask, "mask_mod", None)
    is_pytorchs = getattr(function, "__module__", None) == "torch.nn.attention.flex_attention"
    return None if is_pytorchs and function.__name__ in (_NO_MASK, _SLICED) else function


def _probability(dropout: Any) -> Any:
    """A float may be symbolic, and the parser would pin it to its present value."""
    return dropout if type(dropout) is float and 0 <= dropout <= 1 else OPTIONS["dropout"][1](dropout)


def draws(args: Mapping[str, Any]) -> bool:
    """Returns whether PyTorch's generator gives this call a seed that it lacks."""
    return "dout" not in args and isinstance(args.get("q"), getattr(sys.modules.get("torch"), "Tensor", ()))


def draw_seed(like: Any) -> Any:
    """Draws on the tensor's device and outside any op, so checkpointing repeats it and a graph's replay does not."""
    return sys.modules["torch"].randint(2**63 - 1, (1,), device=like.device)


def for_planning(given: Mapping[str, Any]) -> Arguments:
    """Returns the arguments with a seed of zeros where a call would draw one, so that the generator is left alone."""
    if given.get("dropout") is None or _probability(given["dropout"]) == 0 or given.get("seed") is not None:
        return {**given}
    return {**given, "seed": given["q"].new_zeros(1, dtype=sys.modules["torch"].int64) if draws(given) else None}
