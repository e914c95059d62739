"""The C launcher accepts and refuses the same calls as Python, over random numbers, strides and addresses.

No call here has an array that Python would copy first, or one with more than 2^30 rows. C refuses those.
"""

import collections
import inspect
import math
import random
from types import SimpleNamespace

import pytest

from flashgen import api
from flashgen.cache import Cache
from flashgen.devices import open_device
from flashgen.errors import ArgumentError
from flashgen.runtime.arrays import TensorDesc, TensorRef
from flashgen.runtime.arrays.base import numpy_dtype
from flashgen.runtime.bind import function_for
from flashgen.runtime.kernel import Kernel
from flashgen.runtime.options import parse_factor
from flashgen.runtime.overlap import _span, check_apart, pairs_to_check
from flashgen.runtime.selection import Choice
from flashgen.runtime.validation import check_writable
from tests.export.exported import by_keyword, stride_field
from tests.export.recorder import NO_KERNELS, Recorder, form_of, launcher, with_addresses
from tests.standin import on_standin

MMA = {"family": "mma"}
CLASSES = [
    ({"persistent": True}, {"causal": True, "mask": "bias", "softcap": 30, "alibi": True, "sinks": True}),
    (MMA, {"varlen": True, "dtype": "fp8", "window": (9, 5)}),
    ({**MMA, "splits": 8}, {"kvcache": True, "page_size": 2, "value_dim": 32}),
    ({**MMA, "splits": 1}, {"backward": True, "sinks": True, "mask": "bool"}),
]
MORE_CLASSES = [
    ({"family": "simt", "block_m": 32, "block_n": 32}, {"dtype": "fp32", "head_dim": 5, "mask": "bool"}),
    ({"splits": 8}, {"kvcache": True}),
    (MMA, {"varlen": True, "page_size": 4, "causal": True}),
    ({"splits": 1}, {"backward": True, "varlen": True, "window": (9, 5)}),
]
SIZES = "batch seqlen_q seqlen_k total_q total_k capacity pages table_width appended".split()  # noqa: SIM905
FACTORS = 0.0, -1.0, 2.0**127, -(2.0**127), 2.0**127 * 1.0001, math.inf, math.nan
EDGES = {
    "heads": (0, 1, 3, 8),
    "kv_heads": (0, 3),
    **dict.fromkeys(SIZES, (0, 0, 2**20, 2**30)),
    **dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), (-1, 1, 2**30 + 1, 2**63 - 1)),
    "window_left": (-2, -1, 0, 2**30, 2**63 - 1),  # the right side stays, so that there is a window
    **dict.fromkeys(("scale", "value_scale"), FACTORS),
    "softcap": (0.0, -1.0, 2.0**-101, 2.0**-100, 2.0**100, 2.0**101, math.nan),
    "sm_margin": (-1, 1, 130, 131, 132, 2**40),
}


def draw_numbers(library, rng):
    fields = dict(library.args()._fields_)
    if "appended" in fields:
        del fields["max_seqlen_k"]  # Python's call over a cache has no such option
    numbers = {name: rng.choice((1, 2, 3, 5)) for name in SIZES if name in fields}
    numbers |= {name: rng.random() < 0.5 for name in ("bias_is_fp32", "top_left") if name in fields}
    for name in rng.sample([name for name in EDGES if name in fields], rng.choice((0, 0, 1, 2))):
        numbers[name] = rng.choice(EDGES[name])
    return library.args(**numbers)


def draw_strides(library, variant, args, rng):
    """Axes in any order, with gaps that another array fits into. Now and then rows overlap."""
    for name in library.arrays:
        strides, shape = getattr(args, stride_field(name), None), form_of(library, args, name).shape
        if len(getattr(strides, "_fields_", ())) == 3 and math.prod(shape) < 2**20:
            shape, step = (1, *shape)[-4:], 64
            for axis in rng.sample(range(3), 3):
                step = step // 32 * 16 if rng.random() < 0.03 else step * rng.choice((1, 1, 2, 3))
                sign = rng.choice((1, 1, -1)) if variant.kv_loader == "pointers" else 1
                setattr(strides, strides._fields_[axis][0], sign * step)
                step *= max(shape[axis], 1)


def draw_neighbours(library, args, rng):
    """Move one array into the range of another, or give K and V one cache."""

    def move(name, other, offset, alike):
        setattr(args, name, getattr(args, other) + offset)
        strides = getattr(args, stride_field(other), None)
        if alike and strides is not None and type(strides) is type(getattr(args, stride_field(name), None)):
            setattr(args, stride_field(name), strides)

    if "new_k" in library.arrays and rng.random() < 0.3:
        for name, other in ("v", "k"), ("new_v", "new_k"):
            move(name, other, rng.choice((0, 0, 0, 128)), rng.random() < 0.8)
    elif rng.random() < 0.7:
        name = rng.choice([name for name in ("o", "o", "lse", "k", "dq", "dk", "workspace") if hasattr(args, name)])
        other = rng.choice([other for other in library.arrays if other != name])
        low, high = _span(form_of(library, args, other))
        offset = rng.choice((0, 128, 256, rng.randint(low - 256, max(high, low)) // 64 * 64))
        move(name, other, offset, rng.random() < 0.5)


def check_in_python(kernel, library, args):
    from tests.standin.arrays import CupyArray, current_stream

    def lent(address, form):
        block = SimpleNamespace(address=address, stream=current_stream(0))
        return CupyArray(block, form.shape, numpy_dtype(form.dtype), form.strides)

    problem, given = kernel.problem, {name: getattr(args, name) for name, _ in args._fields_}
    forms = {name: form_of(library, args, name) for name in library.arrays}
    forms["workspace"] = TensorDesc.compact((args.workspace_bytes,), "uint8")
    arrays = {name: lent(given[name], form) for name, form in forms.items()}
    options = {name: given[name] for name in ("scale", "softcap", "sm_margin") if name in given}
    if problem.varlen:
        options |= {name: given[name] or None for name in ("max_seqlen_q", "max_seqlen_k")}
    if problem.window:
        options["window"] = args.window_left, args.window_right
    if problem.dtype == "fp8":
        parse_factor("v_descale", args.value_scale)  # Python takes this number or the array, and C takes both
    options |= by_keyword(problem, arrays) | {"workspace": arrays["workspace"]}
    if problem.backward:
        kernel.workspace_bytes(*(arrays[name] for name in ("dout", "q", "k", "v", "o", "lse")), **options)
    else:
        kernel.workspace_bytes(*(arrays[name] for name in "qkv"), out=arrays["o"], **options)

    # Python allocates these outputs itself. In C they follow its rules for `out`.
    outputs = [name for name in ("dq", "dk", "dv", "dsinks") if name in forms] or ["lse"]
    operands = {name: TensorRef(form, given[name], None) for name, form in forms.items()}
    check_apart(pairs_to_check(operands, outputs), operands)
    for name in outputs:
        check_writable(name, forms[name])


@pytest.mark.parametrize(
    ("classes", "calls"), [(CLASSES, 200), pytest.param(CLASSES + MORE_CLASSES, 1500, marks=pytest.mark.slow)]
)
@on_standin(gpu="h100")
def test_c_and_python_refuse_the_same_calls(classes, calls, tmp_path):
    from tests.standin.arrays import install_doubles

    install_doubles()
    stream = Recorder().context.default_stream
    stream.enqueue = lambda work: setattr(stream, "last", work)  # nothing runs
    rng = random.Random(0)
    for index, (pins, fields) in enumerate(classes):
        variant, problem, library = launcher(tmp_path / str(index), "h100", pins, **fields)
        parameters = inspect.signature(getattr(api, function_for(problem).name)).parameters
        kernel = Kernel(problem, Choice(variant, NO_KERNELS, "pinned"), open_device("cuda:0"), Cache(), parameters)
        assert library.load() == "OK" and problem.backward != hasattr(library.args(), "sm_margin")
        outcomes = collections.Counter()
        for _ in range(calls):
            args = draw_numbers(library, rng)
            draw_strides(library, variant, args, rng)
            if not with_addresses(library, args) or args.workspace > 2**47:  # more than any address space
                continue
            draw_neighbours(library, args, rng)
            needed = library.workspace_bytes(args)
            args.workspace += rng.choice((0, 1, 200))
            args.workspace_bytes = 256 + (0 if isinstance(needed, str) else needed)
            try:
                refusal = check_in_python(kernel, library, args)
            except ArgumentError as error:
                refusal = str(error)
            status = library.run(args)
            if "TMA needs" not in library.error or status == "OK":  # Python copies such an array
                assert (status == "OK") == (refusal is None), (fields, refusal, status, library.error)
            outcomes["overlap" if status == "LAYOUT" and "in memory" in library.error else status] += 1
        assert min(outcomes[name] for name in ("OK", "ARGUMENT", "LAYOUT", "overlap")) > calls // 100, outcomes


@on_standin(gpu="h100")
def test_large_slices_of_one_buffer_are_told_apart(tmp_path):
    Recorder()
    *_, library = launcher(tmp_path, "h100")
    assert library.load() == "OK"
    row, length = 4 * 64, 2**20
    for q_rows, o_rows, gap in (2, 2, 0), (2, 2, 8), (4, 6, 0):
        args = with_addresses(library, library.args(batch=8, seqlen_q=length))
        for strides, rows in (args.q_stride, q_rows), (args.o_stride, o_rows):
            strides.row, strides.batch = rows * row, 6 * row * length + gap
        args.workspace_bytes, args.q = 256, 2**50
        for offset, status in (2 * row, "OK"), (2 * row - 16, "LAYOUT"), (2 * row + 16, "LAYOUT"):
            args.o = args.q + offset
            assert library.run(args) == status, (q_rows, o_rows, gap, offset, library.error)
