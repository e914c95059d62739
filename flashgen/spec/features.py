"""The features of attention. Each is declared here once, and every other layer loops over the declarations."""

from dataclasses import dataclass
from typing import NamedTuple

from flashgen.spec import expr
from flashgen.spec.args import HeadStrides, MaskStrides, ScalarArg, TensorArg
from flashgen.spec.expr import KV_IDX, Q_POS, SCORE, Expr, inverse, load, scalar, tanh


class ScoreMod(NamedTuple):
    """A function of the scaled score, and what it costs a kernel."""

    expr: Expr
    instructions: int  # for each score
    registers: float = 0  # for each score that a thread holds


@dataclass(frozen=True, eq=False)
class Feature:
    """Something that a class of problems has or lacks. A kernel that lacks it has no trace of it."""

    tag: str  # its word in a class's name, of lowercase letters and digits
    field: str  # the field of Problem that turns it on, by being true or, if several features share it, their tag
    tensors: tuple[TensorArg, ...] = ()  # in a call, passing the first of these turns it on
    option: ScalarArg | None = None  # a number that is both that field and a keyword of the public functions
    scalars: tuple[ScalarArg, ...] = ()  # numbers that follow from a call's other arguments
    score_mod: ScoreMod | None = None  # it gives the CUDA, the derivative, and the float64 value with its error bound


_SCORES = "batch", "heads", "seqlen_q", "seqlen_k"

SOFTCAP = Feature(
    "softcap",
    "softcap",
    option=ScalarArg("softcap", "float", 50.0, low=2.0**-100, high=2.0**100, inverse=True),  # both then fit fp32
    score_mod=ScoreMod(scalar("softcap") * tanh(SCORE * inverse("softcap")), instructions=6),
)
ALIBI = Feature(
    "alibi",
    "alibi",
    tensors=(
        TensorArg(
            "alibi_slopes",
            ("batch", "heads"),
            "fp32",
            "a slope for each query head",
            HeadStrides,
            host_ok=True,
            c_name="slopes",
        ),
    ),
    score_mod=ScoreMod(SCORE - load("alibi_slopes") * abs(Q_POS - KV_IDX), instructions=1),
)
SINKS = Feature(
    "sinks",
    "sinks",
    tensors=(
        TensorArg(
            "sinks",
            ("heads",),
            "fp32",
            "a logit for each query head",
            host_ok=True,
            minus_infinity="no sink",
            grad_kernel="finish_sinks",
        ),
    ),
)
BOOL_MASK = Feature(
    "bool",
    "mask",
    tensors=(TensorArg("mask", _SCORES, "bool", "0 hides a key", MaskStrides, broadcasts=True),),
)
BIAS = Feature(
    "bias",
    "mask",
    tensors=(TensorArg("mask", _SCORES, "fp32", "added to the scaled scores", MaskStrides, broadcasts=True),),
    scalars=(
        ScalarArg(
            "bias_is_fp32",
            "bool",
            True,
            "otherwise it has Q's dtype",
            only_for=("fp16", "bf16"),
            tests_dtype=("mask", "float32"),
        ),
    ),
    # The costs are those of a dense bias, half of whose loads are in flight at a time.
    score_mod=ScoreMod(SCORE + expr.BIAS, instructions=17, registers=0.5),
)
# FP8 inputs turn this one on, so it has no word in a class's name and no field in a Problem.
DESCALE = Feature(
    "",
    "",
    tensors=tuple(
        TensorArg(name, ("batch", "kv_heads"), "fp32", "", HeadStrides, optional=True, broadcasts=True, host_ok=True)
        for name in ("q_descale", "k_descale", "v_descale")
    ),
    scalars=(ScalarArg("value_scale", "float", 1.0, "multiplies V, as any v_descale does", keyword="v_descale"),),
)

# Features change a score, and appear in a class's name, in this order. The bias must be last, because a kernel adds it
# when it applies the mask.
FEATURES = {feature.tag: feature for feature in (SOFTCAP, ALIBI, SINKS, BOOL_MASK, BIAS)}

OPTIONS = {feature.field: feature.option for feature in FEATURES.values() if feature.option}
FEATURE_ARGS = {arg.name: arg for feature in (*FEATURES.values(), DESCALE) for arg in feature.tensors}
DESCALES = tuple(arg.name for arg in DESCALE.tensors)
DIFFERENTIABLE = "q", "k", "v", *(name for name, arg in FEATURE_ARGS.items() if arg.grad_kernel)
