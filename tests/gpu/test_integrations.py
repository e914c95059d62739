"""The drop-ins on real hardware: half precision at real sizes, and no waits for the GPU."""

import contextlib

import pytest

torch = pytest.importorskip("torch")

from flashgen.integrations import flash_attn as fa  # noqa: E402
from flashgen.integrations.sdpa import patched  # noqa: E402
from flashgen.integrations.sdpa import scaled_dot_product_attention as sdpa  # noqa: E402
from tests.integrations.flash_rule import assert_passes, plain  # noqa: E402

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")]

DEVICE = "cuda"
RAGGED_LENGTHS = (113, 203), (1023, 1024), (1024, 1023)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def randn(*shape, dtype=torch.float16):
    return torch.randn(shape, dtype=dtype, device=DEVICE, generator=torch.Generator(DEVICE).manual_seed(sum(shape)))


@contextlib.contextmanager
def waits_forbidden():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("dim", "dtype", "lengths"),
    [
        (59, torch.float16, RAGGED_LENGTHS),
        (128, torch.bfloat16, (*RAGGED_LENGTHS, (512, 256), (2048, 2048))),
        (256, torch.float16, RAGGED_LENGTHS),
    ],
)
def test_flash_attn_passes_its_own_rule(dim, dtype, lengths, causal, unchecked):
    """A class's lengths are one test, so that no two processes compile the same kernel."""
    for queries, keys in lengths:
        tensors = randn(4, queries, 6, dim, dtype=dtype), *randn(2, 4, keys, 2, dim, dtype=dtype)
        assert_passes(fa.flash_attn_func, tensors, causal=causal)


def test_sdpa_with_a_padding_mask():
    def heads_first(function):
        keep = torch.arange(700, device=DEVICE) < torch.tensor([700, 333], device=DEVICE).view(2, 1, 1, 1)
        return lambda *tensors: function(*(tensor.transpose(1, 2) for tensor in tensors), keep).transpose(1, 2)

    def reference(q, k, v, keep):
        return (q @ k.mT / 8).masked_fill(~keep, -torch.inf).softmax(-1) @ v

    assert_passes(heads_first(sdpa), randn(3, 2, 700, 4, 64).unbind(), heads_first(reference))


@pytest.mark.parametrize("num_splits", [0, 1])
def test_a_cache_is_addressed_without_waiting(num_splits):
    q, (k, v) = randn(1, 1, 8, 64), randn(2, 3, 4096, 2, 64)
    row, start, end = torch.tensor([[2], [77], [3000]], dtype=torch.int32, device=DEVICE)
    options = {"cache_seqlens": end, "cache_batch_idx": row, "cache_leftpad": start, "num_splits": num_splits}
    with waits_forbidden():
        out = fa.flash_attn_with_kvcache(q, k, v, **options)
    used = q, k[2:, 77:3000], v[2:, 77:3000]
    exact = plain(*(tensor.float() for tensor in used))[0].half()
    assert (out - exact).abs().max() <= 3 * (plain(*used)[0] - exact).abs().max() + 1e-5


@pytest.mark.filterwarnings("error::flashgen.FlashgenWarning")
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)], ids=["bhsd", "bshd", "sbhd"])
@pytest.mark.parametrize("dtype, masked", [(torch.float16, False), (torch.float16, True), (torch.float32, False)])
def test_a_patched_call_has_pytorchs_values_and_strides(dtype, masked, order):
    q = torch.empty_permuted((2, 4, 128, 64), order, dtype=dtype, device=DEVICE).normal_()
    arguments = q, q, q, randn(128, 128) if masked else None
    expected = torch.nn.functional.scaled_dot_product_attention(*arguments)
    with patched():
        out = torch.nn.functional.scaled_dot_product_attention(*arguments)
    assert torch.equal(out, sdpa(*arguments)) and out.stride() == expected.stride()
    torch.testing.assert_close(out, expected, rtol=0.01, atol=0.01)
