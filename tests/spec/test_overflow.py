"""The integer arguments that an exported function takes are those that cannot overflow its 32-bit operations."""

import pytest

from flashgen.spec.expr.overflow import safe_ranges
from flashgen.spec.functions import MAX_INDEX
from flashgen.spec.tracer import trace
from tests.export.recorder import Recorder, launcher, with_addresses
from tests.standin import on_standin


@pytest.mark.parametrize(
    ("mask_mod", "allowed"),
    [
        (lambda b, h, q, kv: q - kv < 1000, None),  # a comparison cannot overflow
        (lambda b, h, q, kv: q + 1000 >= kv, (-(2**30), 2**30)),
        (lambda b, h, q, kv: q * 3 >= kv, (-64, 64)),
        (lambda b, h, q, kv: q * 100 >= kv, (-100, 100)),
        (lambda b, h, q, kv: q * 1000 >= kv, None),  # this product has 64 bits
        (lambda b, h, q, kv: q % 8 * 1000 >= kv, (-(2**28), 2**28)),
    ],
)
def test_the_range_of_an_integer_argument(mask_mod, allowed):
    function, values = trace(mask_mod, "mask")
    assert safe_ranges(function.expr, values, MAX_INDEX).get("mask_scalar0") == allowed


@on_standin(gpu="a100")
def test_the_c_launcher_refuses_an_integer_that_would_overflow(tmp_path):
    recorder = Recorder()
    *_, library = launcher(tmp_path, mask_mod=lambda b, h, q, kv: q * 3 >= kv)
    assert library.load() == "OK"
    args = with_addresses(library, library.args())
    args.mask_scalar0 = 1000
    assert library.run(args) == "ARGUMENT"
    assert "mask_scalar0 is 1000: it must be from -64 to 64" in library.error
    assert recorder.take() == []
