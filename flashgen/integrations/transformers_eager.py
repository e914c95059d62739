"""What a layer's own eager attention does with the arguments of Transformers' attention interface.

A model passes the same keywords to every implementation, and each uses only some: `sliding_window`, for one, is meant
for flash-attn alone. Eager attention defines the result, so its source says which of them count.
"""

import ast
import functools
import inspect
import sys
import textwrap
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from flashgen.errors import FlashgenWarning

ANYTHING = "*"

# The attributes of a layer that flashgen follows, or that the tensors' shapes repeat.
_FOLLOWED = {"head_dim", "is_causal", "num_key_value_groups", "sinks", "training"}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def eager_inputs(layer: type) -> tuple[str, ...]:
    """Returns the keywords that the layer's eager attention reads, and the attributes that it reads as "module.x".

    `ANYTHING` is among them if they may not be all: the function is not found, or it gets its settings another way.
    """
    return _eager_inputs(layer)


@functools.cache
def _eager_inputs(layer: type) -> tuple[str, ...]:
    names = {name for function in _eager_functions(layer) for name in _reads(function)} or {ANYTHING}
    attributes = {name.removeprefix("module.") for name in names if name.startswith("module.")}
    if unknown := ", ".join(sorted(attributes - _FOLLOWED)):
        names.add(ANYTHING)
        warnings.warn(
            f"the eager attention of {layer.__name__} reads the layer's {unknown}, which flashgen does not: "
            "compare the results with those of attn_implementation='eager'",
            FlashgenWarning,
            stacklevel=1,
        )
    return tuple(sorted(names))


def _eager_functions(layer: type) -> list[Any]:
    """Returns the eager attention functions in the layer's source file, or in that of its nearest base with any."""
    for base in layer.__mro__:
        members = getattr(sys.modules.get(base.__module__), "__dict__", {})
        if found := [value for name, value in members.items() if name.endswith("eager_attention_forward")]:
            return found
    return []


def _reads(function: Any) -> Iterator[str]:
    parameters = inspect.signature(function).parameters
    try:
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError):  # it has no source
        yield from (ANYTHING, *parameters)
        return
    module, *keywords = parameters
    whole = {module, *(name for name in keywords if parameters[name].kind is inspect.Parameter.VAR_KEYWORD)}
    for node in (node for statement in definition.body for node in ast.walk(statement)):
        match node:
            case ast.Name(name, ast.Load()) if name in keywords:
                yield name
            case ast.Constant(str(name)) if name.isidentifier():  # as in kwargs.get("softcap")
                yield name
            case ast.Attribute(ast.Name(owner), name) | ast.Call(
                ast.Name("getattr" | "hasattr"), [ast.Name(owner), ast.Constant(str(name)), *_]
            ) if owner == module:
                yield f"module.{name}"
            case ast.Call(_, positional, named):
                passed = [*positional, *(keyword.value for keyword in named)]
                if any(isinstance(argument, ast.Name) and argument.id in whole for argument in passed):
                    yield ANYTHING
