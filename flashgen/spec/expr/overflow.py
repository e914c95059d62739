"""How far a function's integer arguments may be from those that it was traced with.

The tracer gives an operation 32 bits if the traced numbers cannot overflow them. Python traces again for other numbers,
but an exported kernel keeps its widths, so its launcher must refuse numbers that are too large for them.
"""

from collections.abc import Mapping

from flashgen.spec.expr.graph import Expr, nodes

_INT = 2**31
_CAN_OVERFLOW = "add", "sub", "mul", "neg", "abs", "floordiv", "narrow"
_POWERS = "shl", "int_pow"  # the tracer chooses these only for an exponent that is not negative


def safe_ranges(root: Expr, traced: Mapping[str, int], max_index: int) -> dict[str, tuple[int, int]]:
    """Returns the least and the greatest value of each integer argument that takes part in 32-bit arithmetic."""
    order = nodes(root)
    below = {
        node: {x.name for x in nodes(node) if x.op == "number" and x.type == "int"}
        for node in order
        if (node.type == "int" and node.op in _CAN_OVERFLOW) or node.op in _POWERS
    }
    names = set[str]().union(*below.values())
    for bits in range(30, -1, -1):
        limits = {name: max(abs(traced[name]), 2**bits) for name in names}
        largest: dict[Expr, int] = {}
        for node in order:
            largest[node] = _magnitude(node, [largest[arg] for arg in node.args], limits, max_index)
            if below.get(node) and largest[node] >= _INT:
                break
            largest[node] = min(largest[node], _INT if node.type == "int" else 2**63)
        else:
            return {name: (-limit, limit) for name, limit in limits.items()}
    return {name: (traced[name], traced[name]) for name in names}


def _magnitude(node: Expr, args: list[int], limits: Mapping[str, int], max_index: int) -> int:
    """Returns a bound on an integer's absolute value, given those on its arguments."""
    match node.op if node.type in ("int", "long") else "":
        case "constant":
            return abs(int(node.name))
        case "index" | "lane":
            return max_index
        case "number":
            return limits.get(node.name, _INT)
        case "add" | "sub":
            return args[0] + args[1]
        case "mul":
            return args[0] * args[1]
        case "shl" if node.args[1].op == "constant":
            return args[0] << min(args[1], 64)
        case "neg" | "abs" | "floordiv" | "shr" | "widen" | "narrow" | "saturate":
            return args[0]
        case "mod":
            return args[1]
        case "min" | "max" | "where":
            return max(args[-2:])
        case "and" if (mask := node.args[1]).op == "constant" and int(mask.name) >= 0:
            return args[1]
        case "and" | "or" | "xor":
            return 1 << max(args).bit_length()
    return 2**63
