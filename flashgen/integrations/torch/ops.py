"""The custom ops. Each takes the arguments of a public function, by the same names."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from flashgen.runtime.dispatch import DISPATCHERS
from flashgen.runtime.options import BLOCK_LISTS, OPTIONS
from flashgen.runtime.request import ARRAYS
from flashgen.spec import features

Arguments = Mapping[str, Any]

_SCHEMA_TYPES = {str: "str", int: "SymInt", float: "float", bool: "bool"}
_TYPES = {
    **{name: _SCHEMA_TYPES[plain] for name, (plain, _) in OPTIONS.items() if plain in _SCHEMA_TYPES},
    **dict.fromkeys(ARRAYS, "Tensor"),
    "causal": "str",
    "window": "SymInt[]",
}
# The released schemas have these arguments in this order. Those of later features follow, so that none of these moves.
_SCORES = "causal scale window softcap alibi_slopes sinks"
_OUTPUT = "precision q_descale k_descale v_descale out_dtype sm_margin device batch_invariant"
_RELEASED = f"mask {_SCORES} {_OUTPUT}".split()
_PROGRAMMABLE = "dropout", "seed", *BLOCK_LISTS
_LATER = [name for name in (*features.OPTIONS, *features.FEATURE_ARGS) if name not in (*_RELEASED, *_PROGRAMMABLE)]


def _define(function: str, optional: str, name: str = "", mutated: Collection[str] = ()) -> tuple[Any, tuple[str, ...]]:
    """Returns the op and the names of its arguments. The op returns new, compact tensors on the current stream."""
    backward, dispatcher = function == "attention_backward", DISPATCHERS[function]
    required = [name for name in dispatcher.function.tensors if name not in optional.split()]
    names = *required, *optional.split(), *_LATER

    def declared(name: str) -> str:
        kind = _TYPES[name] + (f"({name[0]}!)" if name in mutated else "")
        return f"{kind} {name}" if name in required else f"{kind}? {name}=None"

    def run(*values: Any) -> Any:
        arguments = dict(zip(names, values, strict=False))
        if not backward:
            return dispatcher.call(arguments | {"return_lse": True})
        gradients = dispatcher.call(arguments)
        return tuple(gradients.dq.new_empty(0, dtype=torch.float32) if found is None else found for found in gradients)

    def fake(*values: Any) -> Any:
        return (_empty_gradients if backward else _empty_results)(dict(zip(names, values, strict=False)))

    results = ["Tensor"] * (len(features.DIFFERENTIABLE) if backward else 2)
    schema = f"({', '.join(map(declared, names))}) -> ({', '.join(results)})"
    op = torch.library.custom_op(f"flashgen::{name or function}", run, mutates_args=mutated, schema=schema)
    op.register_fake(fake)
    return op, names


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


def _empty_gradients(arguments: Arguments) -> tuple[Any, ...]:
    """Returns the fake gradients. That of a feature's array is float32, and is empty if the call lacks the array."""
    q, inputs = arguments["q"], {name: arguments.get(name) for name in features.DIFFERENTIABLE}
    return tuple(
        q.new_empty(0 if given is None else given.shape, dtype=torch.float32 if name in features.FEATURE_ARGS else None)
        for name, given in inputs.items()
    )


_VARLEN = "cu_seqlens_k max_seqlen_q max_seqlen_k"
OPS = {
    "attention": _define("attention", f"layout mask {_SCORES} deterministic {_OUTPUT}"),
    "attention_varlen": _define(
        "attention_varlen", f"{_VARLEN} block_table seqused_k {_SCORES} deterministic {_OUTPUT}"
    ),
    "attention_with_kvcache": _define("attention_with_kvcache", f"cache_seqlens block_table {_SCORES} {_OUTPUT}"),
    "append_and_attend": _define(
        "attention_with_kvcache",
        f"cache_seqlens block_table k v {_SCORES} {_OUTPUT} rotary_cos rotary_sin rotary_interleaved rotary_seqlens",
        name="append_and_attend",
        mutated=("k_cache", "v_cache"),
    ),
    "attention_backward": _define(
        "attention_backward",
        f"deterministic dlse layout mask cu_seqlens_q {_VARLEN} seqused_k {_SCORES} precision device",
    ),
}


def run_op(name: str, arguments: Arguments) -> Any:
    op, names = OPS[name]
    assert all(arguments.get(key) is None for key in (*_PROGRAMMABLE, *features.FUNCTION_FIELDS))
    return op(*[arguments.get(name) for name in names])
