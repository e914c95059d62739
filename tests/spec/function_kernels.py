"""Runs the CUDA of traced functions on the emulator, apart from any attention kernel."""

from types import SimpleNamespace

import numpy as np

from flashgen.compiler import render
from flashgen.spec.expr import derivative
from flashgen.spec.expr.float64 import Approximation, evaluate
from flashgen.spec.tracer import trace
from tests.emulator.harness import compiled, launch

PRELUDE = """using u32 = unsigned;
using i64 = long long;
__device__ __forceinline__ float infinity() { return __int_as_float(0x7f800000); }
"""
# A thread takes one point, which for a mask is also the corner of a tile.
BODIES = {
    "score": "out[2 * t] = user_score_mod(p, scores[t], at[0], at[1], {at[2] - 8, 8}, {at[3] - 1, 1}, out[2 * t + 1]);",
    "mask": """out[2 * t] = mask_mod(p, at[0], at[1], {at[2] - 8, 8}, {at[3] - 1, 1});
        const Truth tile = mask_mod_range(p, at[0], at[1], {at[2], at[2] + at[4] - 1}, {at[3], at[3] + at[5] - 1});
        out[2 * t + 1] = tile.all + tile.any;""",
}
EMPTY, UNSETTLED, FULL = 0, 1, 2


def numbers_of(form, values):
    numbers = {name: values[name] for name, _ in form.scalars}
    for array in form.arrays:
        data = np.array(values[array.name], order="C")
        for axis in range(array.ndim):
            numbers[f"{array.name}_size{axis}"] = data.shape[axis]
            numbers[f"{array.name}_stride{axis}"] = data.strides[axis] // data.itemsize
    return numbers


def source_of(name, form, values):
    spec = SimpleNamespace(functions=(form,), mask_mod=form, backward=True)
    parts = ["functions", *["function_ranges"] * (form.kind == "mask")]
    code = "".join(render(f"common/{part}.cuh.jinja", cfg=SimpleNamespace(spec=spec)) for part in parts)
    assert max(map(len, code.splitlines())) <= 120, code
    pointers = {x.name: f"const unsigned char (*{x.name})[{values[x.name].itemsize}]" for x in form.arrays}
    numbers = {name: type(value).__name__ for name, value in numbers_of(form, values).items()}
    fields = [*pointers.values(), *(f"{kind} {name}" for name, kind in numbers.items())]
    given = [*pointers, *(f"((const {kind}*)numbers)[{at}]" for at, kind in enumerate(numbers.values()))]
    parameters = "float* out", "const int* points", "const float* scores", "const int* numbers", *pointers.values()
    return f"""namespace {name}_space {{
        using ::abs; using ::max; using ::min;
        struct Params {{ {"".join(f"{field}; " for field in fields)} }};
        {code}
        extern "C" __global__ void run_{name}({", ".join(parameters)}) {{
          const int t = blockIdx.x * blockDim.x + threadIdx.x, *at = points + 6 * t;
          const Params p = {{ {", ".join(given)} }};
          {BODIES[form.kind]}
        }} }}
    """


class Kernels:
    """Some functions of one kind, by name, in one program."""

    def __init__(self, functions, kind):
        self.traces = {name: trace(function, kind) for name, function in functions.items()}
        self.program = compiled(PRELUDE + "".join(source_of(name, *found) for name, found in self.traces.items()))

    def run(self, name, points, scores=None):
        """Returns, for rows of (b, h, q, kv, height, width), a mask's value and its tile's class, or a score's value
        and derivative."""
        form, values = self.traces[name]
        numbers = [(np.float32 if isinstance(x, float) else np.int32)(x) for x in numbers_of(form, values).values()]
        out = np.zeros((len(points), 2), np.float32)
        inputs = np.array(points, np.int32), np.array([0] if scores is None else scores, np.float32)
        arrays = [np.array(values[array.name], order="C", ndmin=1) for array in form.arrays]
        words = np.array([*(x.view(np.int32) for x in numbers), 0], np.int32)
        launch(self.program, out, *inputs, words, *arrays, entry=f"run_{name}", blocks=len(out) // 256, threads=256)
        return out.T

    def in_float64(self, name, indices, score=None):
        """Returns a function's value and derivative at these b, h, q and kv."""
        form, values = self.traces[name]
        named = dict(zip(("b", "h", "q_idx", "kv_idx"), indices, strict=False)) | values
        leaves = {key: Approximation(value) for key, value in named.items()} | {"score": score}
        return evaluate(form.expr, derivative(form.expr), leaves=leaves)
