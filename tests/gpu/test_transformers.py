"""Transformers' models on real hardware: no waits for the GPU, and Inductor with CUDA graphs."""

import pytest

from tests.gpu.test_integrations import DEVICE, pytestmark, randn, torch, waits_forbidden  # noqa: F401

transformers = pytest.importorskip("transformers", minversion="5.27")

from flashgen.integrations.transformers import register  # noqa: E402
from tests.integrations.models import BOTH, assert_batches_as_eager, assert_close, generate, padding, tiny, tokens  # noqa: E402

register()


def batch(side):
    return {"input_ids": tokens().to(DEVICE), "attention_mask": side and padding(side).to(DEVICE)}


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


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_continuous_batching(name):
    """On a GPU, Transformers captures each kind of step as a CUDA graph, and Llama decodes in place."""
    assert_batches_as_eager(name, DEVICE, new_tokens=6, num_blocks=32)


def test_gradients_under_autocast():
    def gradients(how, mixed=True):
        model, inputs = tiny("llama", how).to(DEVICE).train(), batch("right")
        with torch.autocast(DEVICE, torch.bfloat16, enabled=mixed):
            loss = model(**inputs, labels=inputs["input_ids"]).loss
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])

    (ours, eager), exact = map(gradients, BOTH), gradients("eager", mixed=False)
    assert (ours - exact).norm() <= 2 * (eager - exact).norm()
