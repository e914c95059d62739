"""The table of operations: the types that each takes, its CUDA, its NumPy function, its error and its cost."""

from typing import NamedTuple

TYPE_LETTERS = {"float": "f", "int": "i", "long": "l", "bool": "b"}


class Op(NamedTuple):
    """One operation. templates/common/functions.cuh.jinja has the device functions that CUDA lacks."""

    signatures: str  # each is the letters of its arguments' types, ">", and the letter of its result's
    cuda: str  # with {} for each argument
    ufunc: str = ""  # its name in NumPy, unless `float64` has a function for it
    ulps: float = 0  # the most error that it may add in fp32
    instructions: float = 1  # an estimate, for 32-bit operands
    integer_cuda: str = ""  # if integers need other code


_UNARY, _BINARY, _INTEGERS = "f>f i>i l>l", "ff>f ii>i ll>l", "ii>i ll>l"
_BITS, _COMPARISON = "bb>b ii>i ll>l", "ff>b ii>b ll>b"

# The ulps are those of the CUDA Programming Guide and the PTX manual, plus the half by which a rounded result is off.
OPS = {
    "add": Op(_BINARY, "{} + {}", "add", 0.5),
    "sub": Op(_BINARY, "{} - {}", "subtract", 0.5),
    "mul": Op(_BINARY, "{} * {}", "multiply", 0.5, 0.5),  # it is often half of an FMA
    "div": Op("ff>f", "divide({}, {})", "divide", 2.5, 6),
    "neg": Op(_UNARY, "-{}", "negative", 0, 0),
    "abs": Op(_UNARY, "fabsf({})", "abs", 0, 0, "abs({})"),
    # These keep a NaN. At a tie, min and max give the first argument the gradient, and the other two share it.
    "min": Op(_BINARY, "minimum({}, {})", "minimum", integer_cuda="min({}, {})"),
    "max": Op(_BINARY, "maximum({}, {})", "maximum", integer_cuda="max({}, {})"),
    "minimum": Op("ff>f", "minimum({}, {})", "minimum"),
    "maximum": Op("ff>f", "maximum({}, {})", "maximum"),
    "copysign": Op("", "copysignf({}, {})", "copysign"),  # only ever of a constant, in a derivative
    "detach": Op("f>f", "{}", "positive", 0, 0),  # its derivative is 0
    "floor": Op("f>f", "floorf({})", "floor"),
    "round": Op("f>f", "rintf({})", "rint"),
    "sqrt": Op("f>f", "square_root({})", "sqrt", 1, 4),
    "tanh": Op("f>f", "tanhf({})", "tanh", 2.5, 16),
    "exp": Op("f>f", "expf({})", "exp", 2.5, 8),
    "exp2": Op("f>f", "exp2f({})", "exp2", 2.5, 4),
    "two_to": Op("i>f", "two_to({})", "", 0, 3),  # unlike exp2f, this is exact
    "expm1": Op("f>f", "expm1f({})", "expm1", 7.5, 22),  # subtracting 1 can triple its ex2.approx's 2 ulps
    "log": Op("f>f", "logf({})", "log", 1.5, 24),
    "log2": Op("f>f", "log2f({})", "log2", 1.5, 26),
    "log1p": Op("f>f", "log1pf({})", "log1p", 1.5, 28),
    "pow": Op("ff>f", "powf({}, {})", "power", 4.5, 70),
    "erf": Op("f>f", "erff({})", "", 2.5, 24),
    "sigmoid": Op("f>f", "sigmoid({})", "", 5.5, 14),
    "sinpi": Op("f>f", "sinpif({})", "", 1.5, 20),  # unlike sinf, these two need no stack for a large argument
    "cospi": Op("f>f", "cospif({})", "", 1.5, 20),
    # These round exactly as fp32 does in PyTorch and NumPy. They feed comparisons and casts, where a tie matters.
    "add_rn": Op("ff>f", "__fadd_rn({}, {})", "add", 0.5),
    "sub_rn": Op("ff>f", "__fsub_rn({}, {})", "subtract", 0.5),
    "mul_rn": Op("ff>f", "__fmul_rn({}, {})", "multiply", 0.5),
    "div_rn": Op("ff>f", "__fdiv_rn({}, {})", "divide", 0.5, 10),
    "fma_rn": Op("fff>f", "fmaf({}, {}, {})", "", 0.5),
    "sqrt_rn": Op("f>f", "__fsqrt_rn({})", "sqrt", 0.5, 9),
    # These have Python's meaning. A zero divisor gives 0, and a negative count shifts every bit out.
    "floordiv": Op(_INTEGERS, "floor_div({}, {})", "floor_divide", 0, 4),
    "mod": Op(_INTEGERS, "floor_mod({}, {})", "mod", 0, 5),
    "shl": Op(_INTEGERS, "shift_left({}, {})", "left_shift"),
    "shr": Op(_INTEGERS, "shift_right({}, {})", "right_shift"),
    "int_pow": Op("ll>l", "int_pow({}, {})", "", 0, 40),
    "and": Op(_BITS, "{} & {}", "bitwise_and", 0, 0.5),  # a comparison can take in another predicate
    "or": Op(_BITS, "{} | {}", "bitwise_or", 0, 0.5),
    "xor": Op(_BITS, "{} ^ {}", "bitwise_xor", 0, 0.5),
    "not": Op("b>b", "!{}", "logical_not", 0, 0),
    "lt": Op(_COMPARISON, "{} < {}", "less"),
    "le": Op(_COMPARISON, "{} <= {}", "less_equal"),
    "gt": Op(_COMPARISON, "{} > {}", "greater"),
    "ge": Op(_COMPARISON, "{} >= {}", "greater_equal"),
    "eq": Op(_COMPARISON, "{} == {}", "equal"),
    "ne": Op(_COMPARISON, "{} != {}", "not_equal"),
    "where": Op("bff>f bii>i bll>l", "where({}, {}, {})"),
    "sum": Op("f>f l>l", ""),
    "any": Op("b>b", ""),
    # Casts
    "to_float": Op("", "to_float({})", "positive", 1),  # of a built-in modifier's index, in two steps
    "convert": Op("i>f l>f", "to_float({})"),
    "trunc": Op("f>l", "__float2ll_rz({})", "", 0, 2),
    "to_fp16": Op("f>f", "round_to_fp16({})", "", 0, 2),  # these two have the derivative 1
    "to_bf16": Op("f>f", "round_to_bf16({})", "", 0, 5),
    "widen": Op("i>l", "(i64){}", "positive", 0, 0.5),
    "narrow": Op("l>i", "narrow({})", "positive", 0, 0),
    "saturate": Op("l>i", "saturate({})", "", 0, 4),  # of an index
}
COMPARISONS = "lt", "le", "gt", "ge", "eq", "ne"
STEPS = "floor", "round", "trunc", *COMPARISONS  # the least change of a float can change these a lot
