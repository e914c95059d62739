"""Noting a call for a fast path never fails it, and no plan keeps its lengths from being traced."""

import ml_dtypes
import numpy as np

import flashgen
from tests.runtime.cases import SHAPE
from tests.runtime.test_fast_paths import Comparison, is_fast
from tests.standin import on_standin


class UnhashableName:
    __hash__ = None

    def __str__(self):
        return "cuda:0"


@on_standin()
def test_an_option_may_be_spelled_in_any_way():
    compare = Comparison()
    arrays = [compare.new(*SHAPE) for _ in "qkv"]
    spellings = [
        ("out_dtype", np.float32, "fp32"),
        ("precision", np.float16, "fp16"),
        ("sm_margin", np.uint8(0), 0),
        ("device", UnhashableName(), "cuda:0"),
    ]
    for name, given, plain in spellings:
        expected = compare("attention", arrays, {name: plain})
        assert [compare.outcome(flashgen.attention, arrays, {name: given}) for _ in range(40)] == [expected] * 40
    assert is_fast(lambda: flashgen.attention(*arrays, out_dtype=np.float32))


@on_standin(gpu="h100")
def test_a_masked_call_has_a_fast_path_for_new_lengths():
    compare = Comparison()
    new = compare.new
    for keys in range(1100, 1120):
        arrays = new(2, 4, 8, 64), new(2, keys, 2, 64), new(2, keys, 2, 64)
        assert compare("attention", arrays, {"mask": new(2, 1, 4, keys, dtype=bool)})[1]
    assert compare.plans == 5  # four calls, and their trace


@on_standin()
def test_a_descale_that_rounds_to_zero_is_refused():
    compare = Comparison()
    caches = [compare.new(2, 4, 1, 8, dtype=ml_dtypes.float8_e4m3fn) for _ in "kv"]
    arrays = *caches, compare.new(1, 1, 8), compare.new(1, 1, 8), compare.new(1, dtype=np.int32)
    assert "v_descale is 0" in compare("append_kv", arrays, {"v_descale": 1e-60})
