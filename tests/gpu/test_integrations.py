"""The drop-ins on real hardware: half precision at real sizes, no waits for the GPU, and Inductor with CUDA graphs."""

import contextlib

import pytest
import torch
import transformers

from flashgen.integrations import flash_attn as fa
from flashgen.integrations.sdpa import scaled_dot_product_attention as sdpa
from flashgen.integrations.transformers import register
from tests.integrations.flash_rule import assert_passes, plain
from tests.integrations.models import BOTH, assert_close, generate, padding, tiny, tokens

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")]
register()

DEVICE = "cuda"


def randn(*shape, dtype=torch.float16):
    return torch.randn(shape, dtype=dtype, device=DEVICE, generator=torch.Generator(DEVICE).manual_seed(sum(shape)))


def batch(side):
    return {"input_ids": tokens().to(DEVICE), "attention_mask": side and padding(side).to(DEVICE)}


@contextlib.contextmanager
def waits_forbidden():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dim, dtype", [(59, torch.float16), (128, torch.bfloat16), (256, torch.float16)])
@pytest.mark.parametrize("queries, keys", [(113, 203), (512, 256), (1023, 1024), (1024, 1023), (2048, 2048)])
def test_flash_attn_passes_its_own_rule(queries, keys, dim, dtype, causal):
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


@pytest.mark.parametrize("side", [None, "left"])
def test_a_mask_is_made_and_used_without_waiting(side):
    config, mask = tiny("mistral").config, batch(side)["attention_mask"]
    q = randn(2, 2, 9, 16)
    with waits_forbidden():
        made = transformers.masking_utils.create_sliding_window_causal_mask(config, q[:, 0], mask, None)
        out, _ = transformers.AttentionInterface()["fgen"](torch.nn.Module(), q, q, q, made)
    expected = torch.nn.functional.scaled_dot_product_attention(q, q, q, made == 0).transpose(1, 2)
    torch.testing.assert_close(out[:, 3:], expected[:, 3:], rtol=0.01, atol=0.01)


@pytest.mark.parametrize("side", [None, "left"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_generation(name, cache, side):
    """On a GPU, Transformers compiles the steps over a static cache with Inductor, and replays them as CUDA graphs."""
    torch.compiler.reset()
    ours = generate(tiny(name).to(DEVICE), **batch(side), new_tokens=6, cache_implementation=cache)
    eager = generate(tiny(name, "eager").to(DEVICE), **batch(side), new_tokens=6)
    assert_close(ours[1], eager[1])


def test_gradients_under_autocast():
    def gradients(how, mixed=True):
        model, inputs = tiny("llama", how).to(DEVICE).train(), batch("right")
        with torch.autocast(DEVICE, torch.bfloat16, enabled=mixed):
            loss = model(**inputs, labels=inputs["input_ids"]).loss
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])

    (ours, eager), exact = map(gradients, BOTH), gradients("eager", mixed=False)
    assert (ours - exact).norm() <= 2 * (eager - exact).norm()
