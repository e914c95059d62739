"""A user's score or mask function as data: its graph, the arguments that it takes at run time, and its JSON."""

import functools
import hashlib
import json
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from flashgen.errors import ArgumentError
from flashgen.scalars import shown
from flashgen.spec import expr
from flashgen.spec.expr import KV_IDX, LANE, OPS, Q_IDX, SCORE, B, CudaCode, Expr, H, dependents, nodes
from flashgen.spec.expr.derivatives import partials
from flashgen.spec.expr.graph import REDUCTIONS, is_position, outside_reductions
from flashgen.spec.expr.ops import TYPE_LETTERS
from flashgen.spec.expr.ranges import over_ranges

MAX_INDEX = 2**24  # the most sequences, heads, queries or keys; it proves which integers fit 32 bits
MAX_NODES = 1024  # a kernel holds a copy of the function for each of a thread's scores
MAX_ARRAYS = 16
MAX_SCALARS = 128
MAX_NDIM = 6
MAX_ROW = 256  # the most elements that a reduction covers

RESULT_TYPES = {"score": "float", "mask": "bool"}
INPUTS = {"score": (SCORE, B, H, Q_IDX, KV_IDX), "mask": (B, H, Q_IDX, KV_IDX)}
# For each dtype of a captured array, the type of what is read from it.
ELEMENT_TYPES = {
    **dict.fromkeys(("fp32", "fp16", "bf16", "float64"), "float"),
    **dict.fromkeys(("int32", "int16", "int8", "uint8"), "int"),
    "int64": "long",
    "bool": "bool",
}
_GATHER_INSTRUCTIONS = 4  # for each axis: the clamp and the address


class CapturedArray(NamedTuple):
    name: str
    ndim: int
    dtype: str  # a key of ELEMENT_TYPES
    grad: bool = False  # whether a backward pass computes its gradient

    @property
    def type(self) -> str:
        return ELEMENT_TYPES[self.dtype]


class CapturedScalar(NamedTuple):
    name: str
    type: str  # "int" or "float"


@dataclass(frozen=True)
class UserFunction:
    """The form of a function. Two are equal if one kernel serves both, whatever their arrays and numbers hold."""

    kind: str = field(compare=False)  # "score" or "mask"
    expr: Expr = field(compare=False, repr=False)
    arrays: tuple[CapturedArray, ...] = field(compare=False, repr=False)
    scalars: tuple[CapturedScalar, ...] = field(compare=False, repr=False)
    # Each number's value and each array's shape in one call, by name. They only guide the check and the timing.
    examples: Mapping[str, Any] = field(compare=False, repr=False)
    digest: str = ""  # of all but the examples; it is computed if it is left out

    def __post_init__(self) -> None:
        if not self.digest:
            object.__setattr__(self, "digest", _digest(self.kind, self.expr, self.arrays, self.scalars))

    def __reduce__(self) -> tuple[Any, ...]:
        return UserFunction.from_json, (self.to_json(),)

    def reads(self, index: str) -> bool:
        """Returns whether the result can depend on "b", "h", "q_idx" or "kv_idx"."""
        return index in _indices(self.expr)

    def with_gradients(self, names: Collection[str] | None = None) -> "UserFunction":
        """Returns the function that wants gradients for just these arrays, or for all. Only a score function's float
        arrays have any."""
        names = [array.name for array in self.arrays] if names is None else names
        arrays = tuple(
            array._replace(grad=array.name in names and array.type == "float" and self.kind == "score")
            for array in self.arrays
        )
        return self if arrays == self.arrays else replace(self, arrays=arrays, digest="")

    def without_gradients(self) -> "UserFunction":
        return self.with_gradients(())

    # Estimates

    @property
    def instructions(self) -> int:
        """The instructions for each score. What depends on the key alone serves two rows, and the rest is hoisted."""
        return _costs(self.expr)[0]

    @property
    def registers(self) -> float:
        """The registers for each score that a thread holds, which go to loads that are in flight."""
        return _costs(self.expr)[1]

    # For the templates

    def cuda(self, with_derivative: bool = False) -> CudaCode:
        """Returns code whose first result is the function's, and whose second, if asked, is its derivative."""
        return _cuda(self.expr, with_derivative)

    @property
    def range_cuda(self) -> CudaCode:
        """Returns code for what is known of a mask over a tile."""
        return _cuda(over_ranges(self.expr), False)

    def wraps(self, array: str, axis: int) -> bool:
        """Returns whether an index into this axis can be negative."""
        order, signed = nodes(self.expr), set[Expr]()
        for node in order:
            if _may_be_negative(node, [arg in signed for arg in node.args]):
                signed.add(node)
        return any(node.args[axis] in signed for node in order if node.op == "gather" and node.name == array)

    @property
    def operations(self) -> frozenset[str]:
        """The operations in the function and in its derivatives, so that a source holds only the helpers it needs.

        Each is also there after its type, as in "float min".
        """
        order = nodes(self.expr)
        order = nodes(*order, *(x for node in order for x in partials(node)))
        return frozenset(name for node in order for name in (node.op, f"{node.type} {node.op}"))

    @property
    def has_longs(self) -> bool:
        return any(node.type == "long" for node in nodes(self.expr))

    @property
    def has_bit_operations(self) -> bool:
        return any(node.op in ("and", "or", "xor") and node.type != "bool" for node in nodes(self.expr))

    # JSON

    def to_json(self) -> dict[str, Any]:
        """Returns plain data. A node is its operation, its type, any name, and the places of its arguments."""
        examples = {name: list(value) if isinstance(value, tuple) else value for name, value in self.examples.items()}
        return _form_json(self.kind, self.expr, self.arrays, self.scalars) | {"examples": examples}

    @staticmethod
    def from_json(data: Any) -> "UserFunction":
        """Returns the function of `to_json`, or raises ArgumentError. No text of the data can reach CUDA as code."""
        _require(isinstance(data, dict) and data.get("kind") in ("score", "mask"), "it has no kind")
        kind = data["kind"]
        arrays = tuple(_read_array(kind, *item) for item in enumerate(_list(data, "arrays", MAX_ARRAYS)))
        types = _list(data, "scalars", MAX_SCALARS)
        _require(all(type in ("int", "float") for type in types), "a number is neither an int nor a float")
        scalars = tuple(CapturedScalar(f"{kind}_scalar{at}", type) for at, type in enumerate(types))
        leaves = {*INPUTS[kind], LANE, *(Expr("number", (), name, type) for name, type in scalars)}
        found: list[Expr] = []
        for text in _list(data, "nodes", MAX_NODES):
            found.append(_read_node(text, found, leaves, arrays))
        _require(bool(found) and found[-1].type == RESULT_TYPES[kind], f"its result is no {RESULT_TYPES[kind]}")
        _require(nodes(found[-1]) == found, "its nodes are out of order, repeated or unused")
        _require_closed_reductions(found)
        names = {node.name for node in found if node.op in ("gather", "number")}
        _require(len(names) == len(arrays) + len(scalars), "an array or a number is unused")
        return UserFunction(kind, found[-1], arrays, scalars, _read_examples(data.get("examples"), arrays, scalars))


@functools.lru_cache(maxsize=1024)
def _digest(kind: str, root: Expr, arrays: tuple[CapturedArray, ...], scalars: tuple[CapturedScalar, ...]) -> str:
    return hashlib.sha256(json.dumps(_form_json(kind, root, arrays, scalars)).encode()).hexdigest()[:12]


@functools.lru_cache(maxsize=256)
def _cuda(root: Expr, with_derivative: bool) -> CudaCode:
    return expr.function_cuda(root, *[expr.derivative(root)] if with_derivative else [])


@functools.lru_cache(maxsize=1024)
def _indices(root: Expr) -> tuple[str, ...]:
    return expr.leaf_names(root, "index")


@functools.lru_cache(maxsize=256)
def _costs(root: Expr) -> tuple[int, float]:
    order = nodes(root)
    by_score, by_query, by_key = (dependents(order, leaf) for leaf in (SCORE, Q_IDX, KV_IDX))
    repeats = {x: int(node.name) for node, loop in outside_reductions(root)[1].items() for x in (*loop, node)}
    instructions = loads = 0.0
    for node in order:
        share = 1 if node in by_score or (node in by_query and node in by_key) else 0.5 * (node in by_key)
        if node.op == "gather":
            instructions += share * repeats.get(node, 1) * (1 + _GATHER_INSTRUCTIONS * len(node.args))
            loads += share
        elif node.args and not is_position(node):
            is_wide = any(x.type == "long" for x in node.args)
            instructions += share * repeats.get(node, 1) * OPS[node.op].instructions * (1 + is_wide)
    return math.ceil(instructions), min(loads, 1) / 2


def _may_be_negative(node: Expr, args: list[bool]) -> bool:
    """Returns whether an integer can be negative, given that for its arguments."""
    if node.op == "constant":
        return node.name.startswith("-")
    if node.op in ("floordiv", "shr", "min", "where", "widen", "saturate"):
        return any(args)
    if node.op == "abs" or node.type == "bool":
        return False
    if node.op in ("max", "and"):
        return all(args)
    return args[1] if node.op == "mod" else node not in (B, H, KV_IDX, LANE)


# JSON

_NODE = re.compile(r"([a-z_0-9]{1,9}) (float|int|long|bool)(?: <([\w.+-]{1,32})>)?((?: [0-9]{1,4}){0,8})", re.ASCII)


def _form_json(
    kind: str, root: Expr, arrays: tuple[CapturedArray, ...], scalars: tuple[CapturedScalar, ...]
) -> dict[str, Any]:
    places = {node: str(at) for at, node in enumerate(nodes(root))}
    return {
        "kind": kind,
        "arrays": [{"ndim": array.ndim, "dtype": array.dtype, "grad": array.grad} for array in arrays],
        "scalars": [scalar.type for scalar in scalars],
        "nodes": [
            " ".join((node.op, node.type, *[f"<{node.name}>"] * bool(node.name), *(places[x] for x in node.args)))
            for node in places
        ],
    }


def _invalid(problem: str) -> ArgumentError:
    return ArgumentError(f"the stored graph of a function is not valid: {problem}. Trace the function again")


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise _invalid(problem)


def _list(data: dict[str, Any], key: str, limit: int) -> list[Any]:
    items = data.get(key)
    _require(isinstance(items, list) and len(items) <= limit, f"`{key}` is not a list of at most {limit}")
    return items  # type: ignore[return-value]


def _read_array(kind: str, at: int, item: Any) -> CapturedArray:
    _require(isinstance(item, dict), f"array {at} is {shown(item)}")
    ndim, dtype, grad = (item.get(key) for key in ("ndim", "dtype", "grad"))
    _require(type(ndim) is int and 0 <= ndim <= MAX_NDIM, f"array {at} has {shown(ndim)} axes")
    _require(isinstance(dtype, str) and dtype in ELEMENT_TYPES, f"array {at} has the dtype {shown(dtype)}")
    may_have_gradient = kind == "score" and ELEMENT_TYPES[dtype] == "float"
    _require(grad is False or (grad is True and may_have_gradient), f"array {at} cannot have a gradient")
    return CapturedArray(f"{kind}_array{at}", ndim, dtype, grad)


def _read_node(text: Any, earlier: list[Expr], leaves: set[Expr], arrays: tuple[CapturedArray, ...]) -> Expr:
    match = _NODE.fullmatch(text) if isinstance(text, str) else None
    places = [int(place) for place in match[4].split()] if match else []
    if match and all(place < len(earlier) for place in places):
        node = Expr(match[1], tuple(earlier[place] for place in places), match[3] or "", match[2])
        if node in leaves or _is_valid(node, arrays):
            return node
    raise _invalid(f"node {len(earlier)} is {shown(text)}")


def _is_valid(node: Expr, arrays: tuple[CapturedArray, ...]) -> bool:
    letters = "".join(TYPE_LETTERS[arg.type] for arg in node.args)
    if node.op == "constant":
        return not node.args and _is_constant(node.name, node.type)
    if node.op == "gather":
        return any((node.name, letters, node.type) == (x.name, "i" * x.ndim, x.type) for x in arrays)
    if node.op not in OPS or f"{letters}>{TYPE_LETTERS[node.type]}" not in OPS[node.op].signatures.split():
        return False
    return node.name in map(str, range(1, MAX_ROW + 1)) if node.op in REDUCTIONS else not node.name


def _is_constant(text: str, type: str) -> bool:
    """Returns whether this is just how Python writes a value that fits the type."""
    if type == "bool":
        return text in ("True", "False")
    try:
        number = float(text) if type == "float" else int(text)
    except ValueError:
        return False
    if type == "float":
        return text == repr(number) and (abs(number) < 2.0**127 or math.isinf(number))
    limit = 2**31 if type == "int" else 2**63
    return text == repr(number) and -limit <= number < limit


def _require_closed_reductions(order: list[Expr]) -> None:
    varying, reduced = dependents(order, LANE), dependents(order, *(x for x in order if x.op in REDUCTIONS))
    _require(order[-1] not in varying, "it reads a row outside a reduction")
    bodies = [node.args[0] for node in order if node.op in REDUCTIONS]
    _require(all(body in varying and body not in reduced for body in bodies), "a reduction is nested or has no row")


def _read_examples(data: Any, arrays: tuple[CapturedArray, ...], scalars: tuple[CapturedScalar, ...]) -> dict[str, Any]:
    _require(isinstance(data, dict), "it has no examples")
    examples: dict[str, Any] = {}
    for array in arrays:
        shape = data.get(array.name)
        is_shape = isinstance(shape, list) and all(type(size) is int and 0 < size < 2**31 for size in shape)
        _require(is_shape and len(shape) == array.ndim, f"{array.name} has the shape {shown(shape)}")
        examples[array.name] = tuple(shape)
    for name, kind in scalars:
        value = examples[name] = data.get(name)
        fits = type(value).__name__ == kind and abs(value) < (2**31 if kind == "int" else 2.0**128)
        _require(fits, f"{name} is {shown(value)}")
    return examples
