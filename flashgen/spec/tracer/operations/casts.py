"""Casts, and what only makes, moves or reshapes a tensor."""

import functools
from typing import Any

from flashgen.spec.tracer import terms
from flashgen.spec.tracer.operations.logic import compare, promoted_where
from flashgen.spec.tracer.operations.registry import named
from flashgen.spec.tracer.terms import Operand, Term, Untraceable, as_float, as_term, fits, lane, literal, node, type_of


def cast(input: Operand, dtype: Any) -> Term:
    """Every float is held in fp32, even after it is rounded to 16 bits. An integer is already as wide as it must be."""
    name = terms.dtype_name(dtype)
    if name in ("bool", "bool_"):
        return terms.as_bool(input)
    if name in ("fp16", "half", "bf16"):
        return node("to_bf16" if name == "bf16" else "to_fp16", "float", as_float(input))._replace(is_double=False)
    if name == "fp32":
        return as_float(input)._replace(is_double=False)
    if name in ("float64", "double") or dtype is float:  # fp32 holds an index exactly, but not every integer
        x = as_float(input)
        return x._replace(is_double=True) if x.from_array and type_of(input) != "float" else x
    if name == "float":  # this is a term's own type
        return as_float(input)
    x = terms.as_integer(input)._replace(dtype="")
    if name in ("int64", "int", "long"):
        return x
    if name == "int32":
        return terms.narrowed(x)
    if name in terms.WRAPPING and fits(x, name):
        return x._replace(dtype=name)
    raise Untraceable(f"a cast to {name} is not supported: use bool, int32, int64 or float32")


def _dtype_of(x: Term) -> str:
    return x.dtype or x.type


for _name in "double", "half", "bfloat16", "long", "bool":
    named(_name)(functools.partial(cast, dtype=_name))
named("float")(functools.partial(cast, dtype="float32"))
named("int")(functools.partial(cast, dtype="int32"))
named("astype type")(lambda input, dtype, copy=True: cast(input, dtype))


@named("to type_as as_tensor")
def to(input: Operand, *targets: Any, dtype: Any = None, device: Any = None, non_blocking: bool = False) -> Term:
    for target in (*targets, dtype):
        if isinstance(target, Term):
            input = cast(input, _dtype_of(target))
        elif isinstance(target, type) or type(target).__name__.lower().endswith("dtype"):
            input = cast(input, target)
    return as_term(input)


@named("full_like")
def full_like(input: Term, fill_value: Operand, dtype: Any = None, device: Any = None) -> Term:
    value = cast(fill_value, _dtype_of(input) if dtype is None else dtype)
    return promoted_where(compare("ge", lane(input.length), literal(0)), value, value) if input.length else value


def _new_full(input: Term, size: Any, fill_value: Operand, dtype: Any = None, device: Any = None) -> Term:
    if any(length != 1 for length in (size if isinstance(size, tuple | list) else (size,))):
        raise Untraceable("it makes an array of several elements: make that outside the function")
    return full_like(input._replace(length=0), fill_value, dtype)


named("zeros_like")(lambda input, dtype=None, device=None: full_like(input, False, dtype))
named("ones_like")(lambda input, dtype=None, device=None: full_like(input, True, dtype))
named("new_zeros")(lambda input, size, dtype=None, device=None: _new_full(input, size, False, dtype))
named("new_ones")(lambda input, size, dtype=None, device=None: _new_full(input, size, True, dtype))
named("new_tensor")(lambda input, data, dtype=None, device=None: _new_full(input, (), data, dtype))
named("new_full")(_new_full)
named("pos positive clone copy contiguous cpu cuda squeeze view_as")(lambda input, *unused, **options: as_term(input))


@named("unsqueeze expand_dims")
def unsqueeze(input: Term, dim: Any) -> Term:
    if input.length:
        raise terms.second_axis()
    return input


named("masked_fill")(lambda input, mask, value: promoted_where(mask, cast(value, _dtype_of(input)), input))
