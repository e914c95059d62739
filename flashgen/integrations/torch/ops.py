"""The custom ops. Each takes the arguments of a public function, by the same names.

Each has a twin, such as `programmable_attention`, that also takes functions, block lists, dropout and the requests for
more gradients. So the released schemas stay as they are.
"""

from collections.abc import Collection
from typing import Any

import torch

from flashgen.integrations.torch.functions import Arguments, with_graphs, with_lists, with_text, without_lists
from flashgen.runtime.dispatch import DISPATCHERS, Dispatcher
from flashgen.runtime.gradients import as_gradients, gradient_of
from flashgen.runtime.options import BLOCK_LISTS, BLOCK_NUMBERS, OPTIONS
from flashgen.runtime.request import ARRAYS
from flashgen.spec import features

_SCHEMA_TYPES = {str: "str", int: "SymInt", float: "float", bool: "bool"}
_TYPES = {
    **{name: _SCHEMA_TYPES[plain] for name, (plain, _) in OPTIONS.items() if plain in _SCHEMA_TYPES},
    **dict.fromkeys(ARRAYS, "Tensor"),
    "causal": "str",
    "window": "SymInt[]",
    **dict.fromkeys(("score_mod", "mask_mod", "wanted"), "str"),
    **dict.fromkeys(("score_arrays", "mask_arrays"), "Tensor[]"),
    **dict.fromkeys(("score_ints", "mask_ints"), "SymInt[]"),
    **dict.fromkeys(("score_floats", "mask_floats"), "float[]"),
}
GRADIENT_FLAGS = {feature.gradient_of: feature.field for feature in features.FEATURES.values() if feature.gradient_of}
# The released schemas have these arguments in this order. Those of later features follow, so that none of these moves.
_SCORES = "causal scale window softcap alibi_slopes sinks"
_OUTPUT = "precision q_descale k_descale v_descale out_dtype sm_margin device batch_invariant"
_RELEASED = f"mask {_SCORES} {_OUTPUT}".split()
_FUNCTIONS = "score_mod score_arrays score_ints score_floats mask_mod mask_arrays mask_ints mask_floats"
_BLOCKS = " ".join((*BLOCK_LISTS, *BLOCK_NUMBERS))
_NEEDS_THE_TWIN = *features.FUNCTION_FIELDS, "dropout", "seed", *BLOCK_LISTS, *GRADIENT_FLAGS.values()
_LATER = [name for name in (*features.OPTIONS, *features.FEATURE_ARGS) if name not in (*_RELEASED, *_NEEDS_THE_TWIN)]


def _define(function: str, optional: str, name: str, mutated: Collection[str] = ()) -> tuple[Any, tuple[str, ...]]:
    """Returns the op and the names of its arguments. The op returns new, compact tensors on the current stream."""
    backward, dispatcher = function == "attention_backward", DISPATCHERS[function]
    required = [name for name in dispatcher.function.tensors if name not in optional.split()]
    names = *required, *optional.split(), *_LATER
    programmable = "score_mod" in names

    def declared(name: str) -> str:
        kind = _TYPES[name] + (f"({name[0]}!)" if name in mutated else "")
        return f"{kind} {name}" if name in required else f"{kind}? {name}=None"

    def run(*values: Any) -> Any:
        arguments = dict(zip(names, values, strict=False))
        if programmable:
            with torch.no_grad():
                return _run_programmable(dispatcher, dict.fromkeys(names) | arguments)
        if not backward:
            return dispatcher.call(arguments | {"return_lse": True})
        gradients = dispatcher.call(arguments)
        return tuple(gradients.dq.new_empty(0, dtype=torch.float32) if found is None else found for found in gradients)

    def fake(*values: Any) -> Any:
        arguments = without_lists(dict(zip(names, values, strict=False)))
        if not backward:
            return _empty_results(arguments)
        if programmable:
            return [_empty_gradient(arguments, name) for name in differentiated(arguments)]
        return tuple(_empty_gradient(arguments, name) for name in features.DIFFERENTIABLE)

    results = ["Tensor"] * (len(features.DIFFERENTIABLE) if backward else 2)
    returned = "Tensor[]" if backward and programmable else f"({', '.join(results)})"
    schema = f"({', '.join(map(declared, names))}) -> {returned}"
    op = torch.library.custom_op(f"flashgen::{name}", run, mutates_args=mutated, schema=schema)
    op.register_fake(fake)
    return op, names


def _run_programmable(dispatcher: Dispatcher, given: Arguments) -> Any:
    arguments, captured = with_graphs(given)
    if "dout" not in given:
        return dispatcher.call(arguments | {"return_lse": True})
    gradients, inputs = dispatcher.call(arguments), without_lists(given)
    names = differentiated(inputs)
    in_graph = *names[: len(names) - len(captured)], *captured
    return [
        _empty_gradient(inputs, name).zero_() if found is None else gradient_of(gradients, found)
        for name, found in zip(names, in_graph, strict=True)
    ]


def differentiated(arguments: Arguments) -> list[str]:
    """Returns the inputs whose gradients a backward pass returns, in the order of the programmable op's results."""
    usual = [name for name in features.DIFFERENTIABLE if arguments.get(name) is not None]
    asked = [name for name, flag in GRADIENT_FLAGS.items() if arguments.get(flag) and arguments.get(name) is not None]
    return [*usual, *asked, *(arguments.get("wanted") or "").split()]


def _empty_results(arguments: Arguments) -> tuple[Any, Any]:
    """Returns the fake output and LSE. It accepts any shapes, since the runtime refuses wrong ones when the op runs."""
    q, v = arguments["q"], arguments.get("v_cache", arguments.get("v"))
    dtype = q.dtype
    if arguments.get("out_dtype") == "fp32":
        dtype = torch.float32
    elif dtype == torch.float8_e4m3fn:
        dtype = torch.float16 if arguments.get("out_dtype") == "fp16" else torch.bfloat16
    rows = q.shape[:-1] if arguments.get("layout") == "bhsd" else (*q.shape[:-3], *q.shape[-2:-4:-1])
    return q.new_empty((*q.shape[:-1], *v.shape[-1:]), dtype=dtype), q.new_empty(rows, dtype=torch.float32)


def _empty_gradient(arguments: Arguments, name: str) -> Any:
    """Returns a fake gradient. That of a feature's array is float32, and is empty if the call lacks the array."""
    shape = 0 if arguments.get(name) is None else arguments[name].shape
    return arguments["q"].new_empty(shape, dtype=None if name in ("q", "k", "v") else torch.float32)


_VARLEN = "cu_seqlens_k max_seqlen_q max_seqlen_k"
_ROTARY = "rotary_cos rotary_sin rotary_interleaved rotary_seqlens"
_SIGNATURES = {  # each op's public function, its optional arguments, and those that its programmable twin adds
    "attention": ("attention", f"layout mask {_SCORES} deterministic {_OUTPUT}", f"dropout seed {_BLOCKS}"),
    "attention_varlen": (
        "attention_varlen",
        f"{_VARLEN} block_table seqused_k {_SCORES} deterministic {_OUTPUT}",
        "dropout seed",
    ),
    "attention_with_kvcache": ("attention_with_kvcache", f"cache_seqlens block_table {_SCORES} {_OUTPUT}", ""),
    "append_and_attend": ("attention_with_kvcache", f"cache_seqlens block_table k v {_SCORES} {_OUTPUT} {_ROTARY}", ""),
    "attention_backward": (
        "attention_backward",
        f"deterministic dlse layout mask cu_seqlens_q {_VARLEN} seqused_k {_SCORES} precision device",
        f"dropout seed {_BLOCKS} bias_grad alibi_grad wanted",
    ),
}
OPS, PROGRAMMABLE_OPS = {}, {}
for _name, (_function, _optional, _added) in _SIGNATURES.items():
    _mutated = ("k_cache", "v_cache") if _name == "append_and_attend" else ()
    OPS[_name] = _define(_function, _optional, _name, _mutated)
    PROGRAMMABLE_OPS[_name] = _define(
        _function, f"{_optional} {_FUNCTIONS} {_added}", f"programmable_{_name}", _mutated
    )


def run_op(name: str, arguments: Arguments) -> Any:
    """Runs the op of that name, or its programmable twin if the call needs that. A backward pass returns Gradients."""
    programmable = any(arguments.get(key) is not None for key in _NEEDS_THE_TWIN)
    op, names = (PROGRAMMABLE_OPS if programmable else OPS)[name]
    if programmable:
        arguments = with_lists(with_text(arguments))
    results = op(*[arguments.get(name) for name in names])
    if name != "attention_backward":
        return results
    inputs = differentiated(arguments)
    return as_gradients([f"d{name}" for name in inputs], results[: len(inputs)])
