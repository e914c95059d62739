"""The features of attention. Each is declared here once, and every other layer loops over the declarations."""

from dataclasses import dataclass

from flashgen.spec.args import HeadStrides, MaskStrides, ScalarArg, TensorArg


@dataclass(frozen=True, eq=False)
class Feature:
    """Something that a class of problems has or lacks. A kernel that lacks it has no trace of it."""

    tag: str  # its word in a class's name, of lowercase letters and digits
    field: str  # the field of Problem that turns it on, by being true or, if several features share it, their tag
    tensors: tuple[TensorArg, ...] = ()  # in a call, passing the first of these turns it on
    option: ScalarArg | None = None  # a number that is both that field and a keyword of the public functions
    scalars: tuple[ScalarArg, ...] = ()  # numbers that follow from a call's other arguments
    modifies_scores: bool = False
    registers: int = 0  # its cost to a thread, for the estimator
    instructions: int = 0  # its cost for each score


_SCORES = "batch", "heads", "seqlen_q", "seqlen_k"

SOFTCAP = Feature(
    "softcap",
    "softcap",
    option=ScalarArg("softcap", "float", 50.0, low=2.0**-100, high=2.0**100, inverse=True),  # both then fit fp32
    modifies_scores=True,
    instructions=14,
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
    modifies_scores=True,
    instructions=2,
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
# The estimator takes a boolean mask to be key padding, which touches few tiles, and a bias to be dense.
BOOL_MASK = Feature(
    "bool",
    "mask",
    tensors=(TensorArg("mask", _SCORES, "bool", "0 hides a key", MaskStrides, broadcasts=True),),
    registers=4,
)
BIAS = Feature(
    "bias",
    "mask",
    tensors=(TensorArg("mask", _SCORES, "fp32", "added to the scaled scores", MaskStrides, broadcasts=True),),
    scalars=(ScalarArg("bias_is_fp32", "bool", True, "otherwise it has Q's dtype", only_for=("fp16", "bf16")),),
    modifies_scores=True,
    registers=4,
    instructions=17,
)
# FP8 inputs turn this one on, so it has no word in a class's name and no field in a Problem.
DESCALE = Feature(
    "",
    "",
    tensors=tuple(
        TensorArg(name, ("batch", "kv_heads"), "fp32", "", HeadStrides, optional=True, broadcasts=True, host_ok=True)
        for name in ("q_descale", "k_descale", "v_descale")
    ),
    scalars=(ScalarArg("value_scale", "float", 1.0, "multiplies V, as any v_descale does"),),
)

# Features change a score, and appear in a class's name, in this order.
FEATURES = {feature.tag: feature for feature in (SOFTCAP, ALIBI, SINKS, BOOL_MASK, BIAS)}

OPTIONS = {feature.field: feature.option for feature in FEATURES.values() if feature.option}
FEATURE_ARGS = {arg.name: arg for feature in (*FEATURES.values(), DESCALE) for arg in feature.tensors}
DESCALES = tuple(arg.name for arg in DESCALE.tensors)
DIFFERENTIABLE = "q", "k", "v", *(name for name, arg in FEATURE_ARGS.items() if arg.grad_kernel)
