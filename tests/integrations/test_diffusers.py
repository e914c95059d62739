"""Tiny Diffusers models give their own results and gradients on flashgen."""

import sys
from pathlib import Path

import diffusers
import pytest
import torch
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry, dispatch_attention_fn

from flashgen.errors import FlashgenWarning
from flashgen.integrations.diffusers import register

pytestmark = pytest.mark.filterwarnings("error::flashgen.FlashgenWarning")
slow = pytest.mark.slow

HEADS = {"attention_head_dim": 16, "num_attention_heads": 2}


def diffusers_modules():
    return {name: module for name, module in list(sys.modules.items()) if name.startswith("diffusers.models.")}


@pytest.fixture(autouse=True)
def _unregistered():
    """Each test first runs Diffusers' own attention."""
    native = _AttentionBackendRegistry._backends[AttentionBackendName.NATIVE]
    yield
    _AttentionBackendRegistry._backends[AttentionBackendName.NATIVE] = native
    for module in diffusers_modules().values():
        if "F" in vars(module):
            module.F = torch.nn.functional


def flux(masked=False):
    sizes = {"joint_attention_dim": 8, "pooled_projection_dim": 8, "axes_dims_rope": (4, 4, 8)}
    model = diffusers.FluxTransformer2DModel(in_channels=4, num_layers=1, num_single_layers=1, **HEADS, **sizes)
    inputs = {"hidden_states": torch.randn(2, 6, 4), "encoder_hidden_states": torch.randn(2, 3, 8)}
    inputs |= {"pooled_projections": torch.randn(2, 8), "timestep": torch.rand(2)}
    inputs |= {"img_ids": torch.randn(6, 3), "txt_ids": torch.zeros(3, 3)}
    if masked:
        inputs["joint_attention_kwargs"] = {"attention_mask": torch.arange(9) >= torch.tensor([[0], [2]])}
    return model, inputs


def wan():
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 8, "rope_max_seq_len": 8}
    inputs = {"hidden_states": torch.randn(1, 4, 2, 4, 4), "encoder_hidden_states": torch.randn(1, 3, 8)}
    return diffusers.WanTransformer3DModel(num_layers=1, **HEADS, **sizes), inputs | {"timestep": torch.ones(1)}


def unet():
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "layers_per_block": 1}
    sizes = {"block_out_channels": [32], "attention_head_dim": 2, "cross_attention_dim": 8, "norm_num_groups": 2}
    inputs = {"sample": torch.randn(2, 4, 2, 3), "timestep": 1, "encoder_hidden_states": torch.randn(2, 3, 8)}
    inputs["encoder_attention_mask"] = torch.tensor([[1, 1, 1], [1, 1, 0]])
    return diffusers.UNet2DConditionModel(**blocks, **sizes), inputs


def vae():
    return diffusers.AutoencoderKL(block_out_channels=[16], norm_num_groups=2), {"sample": torch.randn(1, 3, 2, 3)}


def with_gradients(model, inputs):
    out = model(**inputs).sample
    return out, torch.autograd.grad(out.square().mean(), list(model.parameters()), allow_unused=True)


@pytest.mark.parametrize(
    "build, layers, masked",
    [
        pytest.param(flux, 2, 0, id="flux"),
        pytest.param(lambda: flux(masked=True), 2, 2, id="masked flux"),
        pytest.param(unet, 4, 2, id="unet"),
        pytest.param(wan, 2, 0, id="wan", marks=slow),
        pytest.param(vae, 2, 0, id="vae", marks=slow),
    ],
)
def test_a_model_matches_its_own_attention(build, layers, masked, calls):
    model, inputs = build()
    expected = with_gradients(model, inputs)
    assert not calls
    register()
    torch.testing.assert_close(with_gradients(model, inputs), expected, rtol=1e-4, atol=1e-5)
    assert [call["function"] for call in calls] == ["attention"] * layers + ["attention_backward"] * layers
    assert sum(call["mask"] is not None for call in calls[:layers]) == masked


@slow
@pytest.mark.parametrize("build, layers", [(flux, 2), (unet, 4)])
def test_a_model_compiles_into_one_graph_and_recomputes(build, layers, calls):
    model, inputs = build()
    expected = with_gradients(model, inputs)
    register()
    torch.compiler.reset()
    with torch.no_grad():
        out = torch.compile(model, fullgraph=True, backend="eager")(**inputs).sample
    torch.testing.assert_close(out, expected[0], rtol=1e-4, atol=1e-5)
    assert len(calls) == layers
    model.enable_gradient_checkpointing()
    torch.testing.assert_close(with_gradients(model, inputs), expected, rtol=1e-4, atol=1e-5)


def test_other_code_and_other_back_ends_keep_pytorchs_attention(calls):
    register()
    register()
    q = torch.randn(1, 3, 2, 16)
    torch.nn.functional.scaled_dot_product_attention(q, q, q)
    dispatch_attention_fn(q, q, q, backend="_native_math")
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        dispatch_attention_fn(q, q, q)
    assert not calls


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=slow)])
def test_a_head_that_is_too_wide_goes_to_pytorch(compiled, calls):
    q = torch.randn(1, 3, 1, 640)
    expected = dispatch_attention_fn(q, q, q)
    register()
    with pytest.warns(FlashgenWarning, match="head dim is over"):
        assert torch.equal(dispatch_attention_fn(q, q, q), expected)
    if compiled:
        assert torch.equal(torch.compile(dispatch_attention_fn, fullgraph=True, backend="eager")(q, q, q), expected)
    assert not calls


def test_every_model_that_calls_sdpa_is_reached_or_named_in_the_docs():
    register()
    reached = {module.__file__ for module in diffusers_modules().values() if "F" in vars(module)}
    assert all(vars(module).get("F") is not torch.nn.functional for module in diffusers_modules().values())
    sources = {path: path.read_text() for path in Path(diffusers.__file__).parent.glob("models/**/*.py")}
    assert all(str(path) in reached for path, text in sources.items() if "F.scaled_dot_product_attention(" in text)
    others = {path.stem for path, text in sources.items() if "functional.scaled_dot_product_attention(" in text}
    assert others == {"attention_dispatch", "autoencoder_kl_hunyuanimage_refiner", "autoencoder_kl_hunyuanvideo15"}
