"""The features of attention. Each is declared here once, and every other layer loops over the declarations."""

import functools
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from flashgen.spec import expr
from flashgen.spec.args import HeadStrides, MaskStrides, ScalarArg, TensorArg
from flashgen.spec.expr import KV_IDX, Q_POS, SCORE, Expr, inverse, load, scalar, tanh

if TYPE_CHECKING:
    from flashgen.spec.functions import UserFunction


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
    gradient_of: str = ""  # the array of another feature whose gradient it asks for


_MAX_FP32 = (2 - 2.0**-23) * 2.0**127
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
# Without this one, a kernel is written for a mask that is the same for every query, although it serves any.
DENSE_MASK = Feature("dense", "dense_mask")
BLOCK_MASK = Feature(
    "blocks",
    "block_mask",
    tensors=(
        TensorArg.of_any_shape("kv_num_blocks", 3, "int32", "how many partial blocks each row of blocks has"),
        TensorArg.of_any_shape("kv_indices", 4, "int32", "which those are"),
        TensorArg.of_any_shape("full_kv_num_blocks", 3, "int32", "the same for full blocks", optional=True),
        TensorArg.of_any_shape("full_kv_indices", 4, "int32", "which those are", optional=True),
    ),
    scalars=tuple(
        ScalarArg(name, "int", 128, f"the {what} of a listed block", low=1, high=2**30, keyword=name)
        for name, what in (("block_size_q", "queries"), ("block_size_kv", "keys"))
    ),
)
DROPOUT = Feature(
    "dropout",
    "dropout",
    tensors=(TensorArg("seed", ("1",), "int64", "dropout's seed", host_ok=True),),
    option=ScalarArg("dropout", "float", 0.1, "the probability of dropping", low=0, high=1, allowed="from 0 to 1"),
)
BIAS_GRAD = Feature("dbias", "bias_grad", gradient_of="mask")
ALIBI_GRAD = Feature("dalibi", "alibi_grad", gradient_of="alibi_slopes")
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
_BEFORE_FUNCTIONS = SOFTCAP, ALIBI, SINKS
_AFTER_FUNCTIONS = BOOL_MASK, BIAS, DENSE_MASK, BLOCK_MASK, DROPOUT, BIAS_GRAD, ALIBI_GRAD
FEATURES = {feature.tag: feature for feature in (*_BEFORE_FUNCTIONS, *_AFTER_FUNCTIONS)}
# The kind of function that each of these fields of Problem holds.
FUNCTION_FIELDS = {"score_mod": "score", "mask_mod": "mask"}

OPTIONS = {feature.field: feature.option for feature in FEATURES.values() if feature.option}
FEATURE_ARGS = {arg.name: arg for feature in (*FEATURES.values(), DESCALE) for arg in feature.tensors}
DESCALES = tuple(arg.name for arg in DESCALE.tensors)
DIFFERENTIABLE = "q", "k", "v", *(name for name, arg in FEATURE_ARGS.items() if arg.grad_kernel)


def features_of(tags: tuple[str, ...], functions: tuple["UserFunction", ...]) -> tuple[Feature, ...]:
    """Returns the features with these tags and those of a user's functions, in the order in which they apply."""
    every = *_BEFORE_FUNCTIONS, *(own := [function_feature(function) for function in functions]), *_AFTER_FUNCTIONS
    return tuple(feature for feature in every if feature.tag in tags or feature in own)


def with_gradients(features: tuple[Feature, ...]) -> list[TensorArg]:
    """Returns the features' arrays, marking those whose gradient one of the features asks for."""
    wanted = {feature.gradient_of for feature in features}
    every = (arg for feature in features for arg in feature.tensors)
    return [replace(arg, added_grad=True) if arg.name in wanted else arg for arg in every]


@functools.lru_cache(maxsize=256)
def function_feature(function: "UserFunction") -> Feature:
    """Returns the feature that a user's function is. Its arguments are what the function captures."""
    field = f"{function.kind}_mod"
    about = f"read by {field}"
    tensors = (TensorArg.of_any_shape(a.name, a.ndim, a.dtype, about, added_grad=a.grad) for a in function.arrays)
    scalars = (_captured_scalar(one.name, one.type, about) for one in function.scalars)
    score_mod = ScoreMod(function.expr, function.instructions, function.registers) if function.kind == "score" else None
    return Feature(function.kind + function.digest, field, (*tensors,), scalars=(*scalars,), score_mod=score_mod)


def _captured_scalar(name: str, kind: str, about: str) -> ScalarArg:
    if kind == "int":
        return ScalarArg(name, "int", 1, about, low=-(2**31), high=2**31 - 1, keyword=name)
    return ScalarArg(name, "float", 1.0, about, low=-_MAX_FP32, high=_MAX_FP32, keyword=name)
