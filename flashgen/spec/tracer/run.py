"""Calls a user's function on traced values, and turns what it returns into a `UserFunction`."""

import functools
import sys
import traceback
from typing import Any, NamedTuple

from flashgen.errors import ArgumentError
from flashgen.scalars import counted, shown
from flashgen.spec.expr import SCORE, Expr, dependents, nodes
from flashgen.spec.expr.graph import rewrite
from flashgen.spec.expr.ops import OPS, STEPS
from flashgen.spec.functions import (
    INPUTS,
    MAX_ARRAYS,
    MAX_INDEX,
    MAX_NODES,
    MAX_SCALARS,
    CapturedArray,
    CapturedScalar,
    UserFunction,
)
from flashgen.spec.tracer import terms
from flashgen.spec.tracer.closures import with_stand_ins
from flashgen.spec.tracer.operands import Value, operand
from flashgen.spec.tracer.terms import TAPE, Tape, Term, Untraceable

# In a ragged batch or a cache, q_idx is negative where a sequence has more queries than keys.
_ARGUMENTS = {
    kind: [Term(leaf, -MAX_INDEX * (leaf.name == "q_idx"), MAX_INDEX) for leaf in leaves]
    for kind, leaves in INPUTS.items()
}
_FP32_MAX = 2.0**128 - 2.0**104


class _Form(NamedTuple):
    """A function without examples, and where on a tape its arguments are."""

    function: UserFunction
    arrays: tuple[int, ...]
    scalars: tuple[tuple[int, bool], ...]  # each number's place, and whether the kernel takes its inverse


def trace(function: Any, kind: str, device: Any = None) -> tuple[UserFunction, dict[str, Any]]:
    """Returns the form of a "score" or "mask" function, and its arrays and numbers by name.

    Inside the function, `device` is that of each traced value. An ArgumentError gives the user's file and line.
    """
    if not callable(function):
        raise ArgumentError(f"{kind}_mod is {shown(function)}: it must be a function of {_signature(kind)}")
    try:
        try:
            return _run(function, kind, device)
        except Exception:  # it may have indexed an array that has no hook
            if (copy := with_stand_ins(function)) is function:
                raise
        return _run(copy, kind, device)
    except Exception as error:
        raise ArgumentError(_message(function, kind, error)) from error


def _run(function: Any, kind: str, device: Any) -> tuple[UserFunction, dict[str, Any]]:
    tape, torch = Tape(kind, device), sys.modules.get("torch")
    tape.guards_gradients = kind == "score" and torch is not None and torch.is_grad_enabled()
    token = TAPE.set(tape)
    try:
        root = _result(function(*[Value(term, tape) for term in _ARGUMENTS[kind]]), kind)
    finally:
        TAPE.reset(token)
    form, arrays, scalars = _form(kind, root, tuple(tape.forms))
    values: dict[str, Any] = {}
    examples: dict[str, Any] = {}
    for array, place in zip(form.arrays, arrays, strict=True):
        values[array.name], examples[array.name] = tape.arrays[place], tape.shapes[place]
    for (name, _), (place, is_inverted) in zip(form.scalars, scalars, strict=True):
        number = tape.numbers[place]
        values[name] = examples[name] = min(max(1 / number, -_FP32_MAX), _FP32_MAX) if is_inverted else number
    return UserFunction(kind, form.expr, form.arrays, form.scalars, examples, form.digest), values


def _result(returned: Any, kind: str) -> Expr:
    result = operand(returned)
    wanted = "a bool, such as a comparison" if kind == "mask" else "a number, such as where(keep, score, -inf)"
    if not isinstance(result, Term | int | float):
        raise Untraceable(f"it returns {shown(returned)}: return {wanted}")
    if isinstance(result, Term) and result.length:
        raise Untraceable(
            f"it returns a row of {counted(result.length, 'element')}: index it, or reduce it with sum or any"
        )
    if ((type := terms.type_of(result)) == "bool") != (kind == "mask"):
        raise Untraceable(f"it returns {'an int' if type in ('int', 'long') else 'a ' + type}: return {wanted}")
    return (terms.as_term(result) if kind == "mask" else terms.as_float(result)).expr


@functools.lru_cache(maxsize=256)
def _form(kind: str, root: Expr, forms: tuple[tuple[int, str, bool], ...]) -> _Form:
    """Names the arrays and numbers that the result needs, and chooses how each float operation rounds."""
    order = nodes(root)
    by_score, exact = dependents(order, SCORE), set[Expr]()
    for node in reversed(order):
        if node.op in STEPS or node in exact:
            exact.update(arg for arg in node.args if arg.type == "float" and arg not in by_score)

    def round_once(node: Expr, args: tuple[Expr, ...]) -> Expr:
        if node.type == "float" and node in exact and f"{node.op}_rn" in OPS:
            return Expr(f"{node.op}_rn", args)
        if node.op == "div" and args[1].op == "number":
            return args[0] * Expr("inverse", name=args[1].name)
        if node.op == "add" and node.type == "float" and args[0].op == "mul" and args[1].op != "mul":
            return args[1] + args[0]  # a product on the right becomes an FMA
        return node.with_args(args)

    places = sorted({int(node.name) for node in order if node.op == "gather"})  # in the order of their first reads
    arrays = {place: CapturedArray(f"{kind}_array{at}", *forms[place]) for at, place in enumerate(places)}
    scalars: dict[tuple[int, bool], CapturedScalar] = {}

    def name(node: Expr, args: tuple[Expr, ...]) -> Expr:
        if node.op == "gather":
            return Expr("gather", args, arrays[int(node.name)].name, node.type)
        if node.op in ("number", "inverse"):
            scalar = CapturedScalar(f"{kind}_scalar{len(scalars)}", node.type)
            scalars[int(node.name), node.op == "inverse"] = scalar
            return Expr("number", (), *scalar)
        return node.with_args(args)

    final = rewrite(rewrite(root, round_once), name)
    if len(order) > MAX_NODES or len(nodes(final)) > MAX_NODES:
        raise terms.too_long()
    for what, count, limit in ("arrays", len(arrays), MAX_ARRAYS), ("numbers", len(scalars), MAX_SCALARS):
        if count > limit:
            raise Untraceable(f"it uses {count} {what}, and the limit is {limit}: gather some into one array")
    function = UserFunction(kind, final, tuple(arrays.values()), tuple(scalars.values()), {})
    return _Form(function, tuple(arrays), tuple(scalars))


# Messages


def _signature(kind: str) -> str:
    return f"({', '.join(leaf.name for leaf in INPUTS[kind])})"


def _message(function: Any, kind: str, error: Exception) -> str:
    """Returns what went wrong, at the last line that ran of the user's own code, or else at the function's first."""
    places = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not str(frame.f_globals.get("__name__")).startswith(("flashgen.spec.", "torch.", "numpy.", "jax."))
    ]
    cause = str(error)
    if not isinstance(error, Untraceable):
        remedy = "index only arrays with a traced value, and call only what can be traced" if places else None
        if isinstance(error, NameError | ImportError):
            remedy = "define or import that name outside the function"
        cause = f"{type(error).__name__}: {error}. Remedy: {remedy or f'make it a function of {_signature(kind)}'}"
    while isinstance(function, functools.partial):
        function = function.func
    if not places and (code := getattr(function, "__code__", getattr(function.__call__, "__code__", None))):
        places = [(code.co_filename, code.co_firstlineno)]
    if not places:
        return f"{kind}_mod cannot be traced: {cause}"
    file, line = places[-1]
    source = traceback.FrameSummary(file, line, "").line
    return f'{kind}_mod cannot be traced, in "{file}", line {line}: {cause}' + (
        f"\n    (the line is `{source[:200]}`)" if source else ""
    )
