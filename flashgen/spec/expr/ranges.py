"""Range analysis: a mask's expression over a whole tile, where each integer is an interval.

The result is only for `function_cuda`. templates/common/function_ranges.cuh.jinja has the arithmetic of its two types.
"""

from flashgen.spec.expr.graph import KV_IDX, Q_IDX, Expr, dependents, nodes, rewrite

_TYPES = {"int": "range", "long": "range", "bool": "truth"}
_UNKNOWN = {"range": "Range()", "truth": "Truth()"}


def over_ranges(mask: Expr) -> Expr:
    """Returns the mask with q_idx and kv_idx as intervals. Nothing is known of what comes from a float that varies."""
    varying = dependents(nodes(mask), Q_IDX, KV_IDX)

    def rule(node: Expr, args: tuple[Expr, ...]) -> Expr:
        if node not in varying or node.type == "float":
            return node
        type = _TYPES[node.type]
        if any(arg.type == "float" for arg in node.args):
            return Expr("symbol", name=_UNKNOWN[type], type=type)
        return args[0] if node.op == "widen" else Expr(node.op, args, node.name, type)

    return rewrite(mask, rule)
