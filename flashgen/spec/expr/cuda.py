"""Writes an expression as lines of CUDA."""

import itertools
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from flashgen.spec.expr.graph import REDUCTIONS, Expr, is_position, nodes, outside_reductions
from flashgen.spec.expr.ops import COMPARISONS, OPS

C_TYPES = {"float": "float", "int": "int", "long": "i64", "bool": "bool", "range": "Range", "truth": "Truth"}
_LEAVES = {"scalar": "p.{}", "number": "p.{}", "inverse": "p.inverse_{}"}  # any other leaf's code is its name
_LONGEST = 90  # of one value's code, which leaves room for its declaration
# The compiler cannot fuse a product into these.
_NEVER_FUSE = "mul", "mul_rn", "min", "max", "minimum", "maximum", "exp2", "sqrt", "div", *COMPARISONS


class CudaVariable(NamedTuple):
    kind: str  # the `op` of its node
    name: str
    value: str  # empty for a load or an index, which the template must fetch


class CudaCode(NamedTuple):
    """The body of a device function, which has `p` and the inputs in scope."""

    variables: tuple[CudaVariable, ...]  # in the order in which to define them
    results: tuple[str, ...]
    lines: tuple[str, ...]  # the declarations of the variables that have a value


def to_cuda(*roots: Expr, named: Iterable[Expr] = (), repeatable: bool = False) -> CudaCode:
    """Returns code for these values, with a variable for each node that is shared or `named`.

    `a + b * c` and `a - b * c` become one FMA. The compiler may fuse any other product with the code around it, unless
    the code must be `repeatable`, which means that it gives the same bits wherever it is inlined.
    """
    return _Writer(roots, named, unfused=nodes(*roots) if repeatable else ()).code()


def function_cuda(*roots: Expr) -> CudaCode:
    """Returns repeatable code for a user's function, in short lines. Only a product that could be fused is marked."""
    order = nodes(*roots)
    exposed = set(roots)
    for node in reversed(order):
        if node.op not in _NEVER_FUSE and (node.op != "neg" or node in exposed):
            exposed.update(node.args)
    return _Writer(roots, (), exposed, _LONGEST).code()


class _Writer:
    def __init__(self, roots: tuple[Expr, ...], named: Iterable[Expr], unfused: Iterable[Expr], longest: int = 0):
        self.roots, self.unfused, self.longest = roots, set(unfused), longest
        self.uses = Counter([*roots, *named, *(arg for node in nodes(*roots) for arg in node.args)])
        self.order, self.loops = outside_reductions(*roots)
        self.names = (f"x{index}" for index in itertools.count())
        self.text: dict[Expr, str] = {}
        self.infix: dict[Expr, bool] = {}  # whether that text needs parentheses beside an operator
        self.variables: list[CudaVariable] = []
        self.lines: list[str] = []

    def code(self) -> CudaCode:
        for node in self.order:
            if node.op in REDUCTIONS:
                self._reduce(node)
            else:
                self._write(node)
        return CudaCode(tuple(self.variables), tuple(self.text[root] for root in self.roots), tuple(self.lines))

    def _write(self, node: Expr) -> None:
        self.text[node], self.infix[node] = self._form(node)
        while 0 < self.longest < len(self.text[node]):
            parts = [x for x in self._operands(node) if not self.text[x].isidentifier()]
            if not parts:
                break
            self._name(max(parts, key=lambda x: len(self.text[x])))
            self.text[node], self.infix[node] = self._form(node)
        if node.op in ("load", "index"):
            self.variables.append(CudaVariable(node.op, node.name, ""))
        elif node.op == "gather" or (node.args and self.uses[node] > 1 and not is_position(node)):
            self._name(node)

    def _name(self, node: Expr) -> None:
        name = next(self.names)
        self.variables.append(CudaVariable(node.op, name, self.text[node]))
        self.lines.append(f"const {C_TYPES[node.type]} {name} = {self.text[node]};")
        self.text[node], self.infix[node] = name, False

    def _reduce(self, node: Expr) -> None:
        """Writes a loop. Nothing that is named inside it is in scope afterwards."""
        outer = dict(self.text), dict(self.infix), self.lines
        self.lines = []
        for each in self.loops[node]:
            self._write(each)
        name, sign = next(self.names), "+" if node.op == "sum" else "|"
        body = [*self.lines, f"{name} = {name} {sign} {self._operand(node.args[0])};"]
        self.text, self.infix, self.lines = outer
        self.lines += f"{C_TYPES[node.type]} {name} = 0;", "#pragma unroll 4"
        self.lines += f"for (int i = 0; i < {node.name}; ++i) {{", *(f"  {line}" for line in body), "}"
        self.text[node], self.infix[node] = name, False

    def _operand(self, node: Expr) -> str:
        text = self.text[node]
        return f"({text})" if self.infix[node] or text.startswith("-") else text

    def _is_fma(self, node: Expr) -> bool:
        if node.op not in ("add", "sub") or node.type != "float":
            return False
        return node.args[1].op == "mul" and self.uses[node.args[1]] == 1

    def _operands(self, node: Expr) -> tuple[Expr, ...]:
        return (node.args[0], *node.args[1].args) if self._is_fma(node) else node.args

    def _form(self, node: Expr) -> tuple[str, bool]:
        """Returns a node's code, and whether its outermost part is an infix operator."""
        args = self._operands(node)
        texts = [self.text[arg] for arg in args]
        if node.op in ("gather", "offset"):
            return f"{node.name}({', '.join(['p', *texts])})", False
        if not args:
            return _literal(node) if node.op == "constant" else _LEAVES.get(node.op, "{}").format(node.name), False
        if self._is_fma(node):
            return (
                f"fmaf({'-' + self._operand(args[1]) if node.op == 'sub' else texts[1]}, {texts[2]}, {texts[0]})",
                False,
            )
        form = self._template(node)
        if form.partition("(")[0].isidentifier():
            return form.format(*texts), False
        return form.format(*map(self._operand, args)), " " in form

    def _template(self, node: Expr) -> str:
        """Returns an operation's code, with {} for each argument."""
        if node.op == "call":
            return f"{node.name}({{}})"
        if node.type == "float":
            return "__fmul_rn({}, {})" if node.op == "mul" and node in self.unfused else OPS[node.op].cuda
        is_fixed_shift = node.op in ("shl", "shr") and node.args[1].op == "constant"
        if is_fixed_shift and 0 <= int(node.args[1].name) < {"int": 32, "long": 64}.get(node.type, 0):
            return "{} << {}" if node.op == "shl" else "{} >> {}"
        return OPS[node.op].integer_cuda or OPS[node.op].cuda


def _literal(node: Expr) -> str:
    if node.type == "float":
        return node.name.replace("inf", "infinity()") if "inf" in node.name else f"{node.name}f"
    if node.type == "bool":
        return node.name.lower()
    suffix, lowest = ("", -(2**31)) if node.type == "int" else ("ll", -(2**63))
    return f"({lowest + 1}{suffix} - 1)" if int(node.name) == lowest else node.name + suffix
