"""What programs written for flash-attn pass on a GPU: lengths in GPU tensors, and dropout's `rng_state`."""

import pytest

torch = pytest.importorskip("torch")

from flashgen.integrations import flash_attn as fa  # noqa: E402
from flashgen.integrations.flash_attn_modules import padding, passes  # noqa: E402
from tests.integrations.flash_rule import assert_passes  # noqa: E402

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")]


def qkv():
    torch.manual_seed(0)
    return torch.randn(3, 2, 300, 4, 64, dtype=torch.float16, device="cuda").unbind()


def test_a_packed_batch_whose_longest_length_is_on_the_gpu():
    def packed(*tensors, causal):
        rows, indices, offsets, *_ = padding.unpad_input(torch.stack(tensors, 2), torch.ones(2, 300, device="cuda"))
        out = fa.flash_attn_varlen_qkvpacked_func(rows, offsets, offsets.diff().max(), causal=causal)
        return padding.pad_input(out, indices, 2, 300)

    assert_passes(packed, qkv(), causal=True)


def test_the_separate_passes_share_their_dropout():
    tensors, options = [tensor.detach().requires_grad_() for tensor in qkv()], (0.5, 0.125, True, -1, -1, 0.0, None)
    out, lse, _, rng_state = passes._flash_attn_forward(*tensors, *options, False)
    dout, found = torch.randn_like(out), [torch.empty_like(tensor) for tensor in tensors]
    passes._flash_attn_backward(dout, *tensors, out, lse, *found, *options, False, rng_state)
    for ours, autograds in zip(found, torch.autograd.grad(out, tensors, dout), strict=True):
        assert (ours - autograds).float().norm() < 2**-10 * autograds.float().norm()  # dQ's sums have no fixed order
