"""Batch invariance, and an FP8 K and V under a 16-bit Q, through autograd and the ops."""

import pytest
import torch

from flashgen import attention
from tests.integrations.tensors import assert_equal, gradients_of, leaves


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize("wrap", [None, pytest.param(compiled, marks=pytest.mark.slow)])
def test_a_batch_invariant_call_has_the_usual_gradients(wrap, calls):
    found = gradients_of(wrap(attention) if wrap else attention, leaves(), batch_invariant=True)
    assert calls[0]["batch_invariant"] is True
    torch.testing.assert_close(found, gradients_of(attention, leaves()), atol=4e-3, rtol=4e-3)


@pytest.mark.slow
@pytest.mark.parametrize("out_dtype", [None, "fp32"])
def test_a_compiled_call_on_an_fp8_k_and_v_is_the_eager_one(out_dtype):
    q, k, v = (leaf.detach() for leaf in leaves())
    arrays, options = (q, k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)), {"k_descale": 0.5, "v_descale": 2.0}

    def doubled(*arrays):  # the product has the dtype that the op's fake result states
        return 2 * attention(*arrays, out_dtype=out_dtype, **options)

    out = compiled(doubled)(*arrays)
    assert out.dtype == (torch.float32 if out_dtype else torch.float16)
    assert_equal([out], [doubled(*arrays)])
