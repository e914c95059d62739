"""The nodes of an expression, and walks over them.

A built-in modifier is made from the leaves below with Python's operators, as in `SCORE + load("gain") * (KV_IDX -
Q_POS)`. The tracer makes a user's function. Nothing here reorders terms, so a kernel rounds in the order that was
written, but for the rewrites in `lowering`.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

REDUCTIONS = "sum", "any"  # each runs LANE from 0 up to the number in its name


class Expr:
    """A leaf, or an operation of `OPS` on `args`. Nodes of equal structure are one object, so comparing is cheap."""

    __slots__ = "__weakref__", "args", "name", "op", "type"
    op: str
    args: tuple["Expr", ...]
    name: str  # of a leaf, a gather's array or a call's device function; the digits of a constant or a length
    type: str  # "float", "int", "long" or "bool"; the first two have 32 bits

    def __new__(cls, op: str, args: tuple["Expr", ...] = (), name: str = "", type: str = "float") -> "Expr":
        key = op, args, name, type
        if (node := _NODES.get(key)) is None:
            node = object.__new__(cls)
            node.op, node.args, node.name, node.type = key
            with _LOCK:
                node = _NODES.setdefault(key, node)
        return node

    def __reduce__(self) -> tuple[Any, ...]:
        return Expr, (self.op, self.args, self.name, self.type)

    def __add__(self, other: "Expr | float") -> "Expr":
        return apply("add", self, other)

    def __radd__(self, other: float) -> "Expr":
        return apply("add", other, self)

    def __sub__(self, other: "Expr | float") -> "Expr":
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> "Expr":
        return apply("sub", other, self)

    def __mul__(self, other: "Expr | float") -> "Expr":
        return apply("mul", self, other)

    def __rmul__(self, other: float) -> "Expr":
        return apply("mul", other, self)

    def __neg__(self) -> "Expr":
        return apply("neg", self)

    def __abs__(self) -> "Expr":
        return apply("abs", self)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value, since only the kernel knows its inputs")

    def __repr__(self) -> str:
        return self._shown(levels=6)

    def _shown(self, levels: int) -> str:
        if not self.args:
            return self.name
        return f"{self.name or self.op}({', '.join(x._shown(levels - 1) for x in self.args) if levels else '...'})"

    def with_args(self, args: Iterable["Expr"]) -> "Expr":
        return Expr(self.op, tuple(args), self.name, self.type)


_NODES: weakref.WeakValueDictionary[Any, Expr] = weakref.WeakValueDictionary()
_LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release)


# Leaves

SCORE = Expr("input", name="score")  # Q·K times the softmax scale, after any earlier modifier
BIAS = Expr("input", name="bias")  # this score's element of a float mask
B, H, Q_IDX, KV_IDX = (Expr("index", name=name, type="int") for name in ("b", "h", "q_idx", "kv_idx"))
Q_POS = Expr("index", name="q_pos", type="int")  # the key that the query lines up with, by the causal offset
LANE = Expr("lane", name="i", type="int")  # the place in a gathered row, inside a reduction


def constant(value: float) -> Expr:
    """Returns a float that is compiled into the kernel."""
    if not abs(value) < 2.0**127:
        raise ValueError(f"the constant {value} does not fit fp32")
    return Expr("constant", name=repr(float(value)))


def scalar(name: str) -> Expr:
    """Returns a run-time number: the field of this name in `Problem`, and in the kernel's `Params`."""
    return Expr("scalar", name=name)


def inverse(name: str) -> Expr:
    """Returns 1 / scalar(name). The host does the division, and passes it in the `Params` field `inverse_NAME`."""
    return Expr("inverse", name=name)


def load(name: str) -> Expr:
    """Returns the query's element of an fp32 array of shape (batch, heads), which `Params` holds with its strides."""
    return Expr("load", name=name)


ZERO, ONE = constant(0), constant(1)


# Operations


def tanh(x: Expr) -> Expr:
    return apply("tanh", x)


def offset_of(gather: Expr) -> Expr:
    """Returns, for CUDA alone, the offset of a gather's element in the gradient of its array."""
    return Expr("offset", gather.args, f"d{gather.name}_offset", "long")


def apply(op: str, *operands: Expr | float) -> Expr:
    """Returns the node for an operation. The difference of two indices is exact, and other operations work in fp32."""
    args = tuple(x if isinstance(x, Expr) else constant(x) for x in operands)
    if op == "sub" and all(x.type == "int" for x in args):
        return Expr("sub", args, type="int")
    return Expr(op, tuple(Expr("to_float", (x,)) if x.type == "int" else x for x in args))


def is_position(node: Expr) -> bool:
    """Returns whether CUDA holds a node as a base and a compile-time offset: a query, a key, or their difference."""
    return all(x in (Q_IDX, Q_POS, KV_IDX) for x in (node.args if node.op == "sub" else (node,)))


# Walking and rewriting


def nodes(*roots: Expr, children: Callable[[Expr], Iterable[Expr]] = lambda node: node.args) -> list[Expr]:
    """Returns each distinct node once, after its arguments."""
    found: dict[Expr, None] = {}
    parents: list[Expr] = []
    waiting = [iter(roots)]
    while waiting:
        if (node := next(waiting[-1], None)) is None:
            waiting.pop()
            if parents:
                found[parents.pop()] = None
        elif node not in found:
            parents.append(node)
            waiting.append(iter(children(node)))
    return list(found)


def dependents(order: Iterable[Expr], *leaves: Expr) -> set[Expr]:
    """Returns these leaves and the nodes of a walk that change with them. A reduction does not change with LANE."""
    found = set(leaves)
    for node in order:
        if any(arg in found for arg in node.args) and not (leaves == (LANE,) and node.op in REDUCTIONS):
            found.add(node)
    return found


def outside_reductions(*roots: Expr) -> tuple[list[Expr], dict[Expr, list[Expr]]]:
    """Returns the nodes that are computed once, in order, and for each reduction those that its loop computes."""
    order = nodes(*roots)
    varying = dependents(order, LANE)
    loops = {node: [x for x in nodes(*node.args) if x in varying] for node in order if node.op in REDUCTIONS}

    def children(node: Expr) -> Iterable[Expr]:
        return (
            [arg for x in (*loops[node], node) for arg in x.args if arg not in varying] if node in loops else node.args
        )

    return nodes(*roots, children=children) if loops else order, loops


def leaf_names(expr: Expr, *kinds: str) -> tuple[str, ...]:
    """Returns the names of the nodes of these kinds, such as "index", "scalar", "load" or "gather"."""
    return tuple(dict.fromkeys(node.name for node in nodes(expr) if node.op in kinds))


def rewrite(root: Expr, rule: Callable[[Expr, tuple[Expr, ...]], Expr]) -> Expr:
    """Returns the graph in which `rule(node, new_args)` stands for each node."""
    new: dict[Expr, Expr] = {}
    for node in nodes(root):
        new[node] = rule(node, tuple(new[arg] for arg in node.args))
    return new[root]


def compose(first: Expr, then: Expr) -> Expr:
    """Returns `then` with `first` as its score."""
    return rewrite(then, lambda node, args: first if node == SCORE else node.with_args(args))
