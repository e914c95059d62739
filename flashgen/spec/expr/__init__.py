"""The typed expression graph of a score or mask function, which gives its CUDA, its derivatives, and its value with an
error bound."""

from flashgen.spec.expr.cuda import CudaCode, function_cuda, to_cuda
from flashgen.spec.expr.derivatives import LoadGradient, derivative, gradients
from flashgen.spec.expr.graph import (
    BIAS,
    KV_IDX,
    LANE,
    ONE,
    Q_IDX,
    Q_POS,
    SCORE,
    ZERO,
    B,
    Expr,
    H,
    compose,
    constant,
    dependents,
    inverse,
    leaf_names,
    load,
    nodes,
    offset_of,
    scalar,
    tanh,
)
from flashgen.spec.expr.ops import OPS

__all__ = [
    "BIAS", "KV_IDX", "LANE", "ONE", "OPS", "Q_IDX", "Q_POS", "SCORE", "ZERO", "B", "CudaCode", "Expr", "H",
    "LoadGradient", "compose", "constant", "dependents", "derivative", "function_cuda", "gradients", "inverse",
    "leaf_names", "load", "nodes", "offset_of", "scalar", "tanh", "to_cuda",
]  # fmt: skip
