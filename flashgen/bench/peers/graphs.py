"""Turns the graph of a user's function back into PyTorch's operations, for FlexAttention to compile."""

import math
import operator
from collections.abc import Callable
from typing import Any

from flashgen.bench.peers.base import Small, Unsupported
from flashgen.spec.expr import Expr, nodes
from flashgen.spec.expr.ops import COMPARISONS
from flashgen.spec.functions import INPUTS, UserFunction

Operation = Callable[..., Any]
# Python's operators serve these, so that both operands may be numbers. Others have their own names in PyTorch.
_OPERATORS = {"div": "truediv", "and": "and_", "or": "or_", "shl": "lshift", "shr": "rshift", "int_pow": "pow"}
_OPERATORS |= {
    name: name for name in ("add", "sub", "mul", "neg", "abs", "pow", "floordiv", "mod", "xor", *COMPARISONS)
}


def as_pytorch(function: UserFunction, small: Small) -> Operation:
    """Returns a function of FlexAttention's signature. It captures the tensors and the numbers in `small`."""
    order, inputs = nodes(function.expr), INPUTS[function.kind]
    computed = [node for node in order if node not in inputs]
    places = {node: place for place, node in enumerate((*inputs, *computed))}
    steps = [(_operation(node, small), [places[arg] for arg in node.args]) for node in computed]
    result = places[function.expr]

    def run(*values: Any) -> Any:
        for operation, arguments in steps:
            values += (operation(*[values[place] for place in arguments]),)
        return values[result]

    if function.kind == "mask":  # FlexAttention tells the two kinds apart by counting the parameters
        return lambda b, h, q_idx, kv_idx: run(b, h, q_idx, kv_idx)
    return lambda score, b, h, q_idx, kv_idx: run(score, b, h, q_idx, kv_idx)


def _operation(node: Expr, small: Small) -> Operation:
    import torch

    name = node.op.removesuffix("_rn")
    if name in ("number", "constant"):
        number = small[node.name] if name == "number" else _constant(node)
        return lambda: number
    if name == "gather":
        array = small[node.name]
        is_narrow = node.type == "int" and array.dtype != torch.int32  # PyTorch does not index with such integers
        return lambda *indices: array[indices].int() if is_narrow else array[indices]
    if name in _OPERATORS:
        found: Operation = getattr(operator, _OPERATORS[name])
        return found
    if name in ("widen", "narrow", "saturate", "convert"):  # the tracer adds these, and PyTorch promotes by itself
        return lambda x: x
    if name in ("lane", "sum", "any"):
        raise Unsupported("this benchmark cannot hand it a function that reduces over a row")
    others: dict[str, Operation] = {
        "min": lambda x, y: torch.clamp(x, max=y) if torch.is_tensor(x) else torch.clamp(y, max=x),
        "max": lambda x, y: torch.clamp(x, min=y) if torch.is_tensor(x) else torch.clamp(y, min=x),
        "fma": lambda x, y, z: x * y + z,
        "two_to": lambda x: 2.0**x,
        "to_fp16": lambda x: x.half().float(),
        "to_bf16": lambda x: x.bfloat16().float(),
        "not": torch.logical_not,
        "trunc": lambda x: x.long(),
        "sinpi": lambda x: torch.sin(math.pi * x),
        "cospi": lambda x: torch.cos(math.pi * x),
    }
    return others.get(name.removesuffix("imum")) or getattr(torch, name)


def _constant(node: Expr) -> Any:
    return node.name == "True" if node.type == "bool" else float(node.name) if node.type == "float" else int(node.name)
