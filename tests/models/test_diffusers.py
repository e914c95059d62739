"""Diffusers' components and pipelines."""

import json

import pytest

from flashgen.errors import ArgumentError
from flashgen.models import read_model
from tests.models.configs import T5, problems, said

FLUX = {
    "_class_name": "FluxTransformer2DModel",
    "attention_head_dim": 128,
    "num_attention_heads": 24,
    "num_layers": 1,
    "num_single_layers": 1,
}
# In a UNet, `attention_head_dim` is the number of heads.
UNET = {
    "_class_name": "UNet2DConditionModel",
    "attention_head_dim": 8,
    "block_out_channels": [320, 640],
    "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"],
    "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"],
    "layers_per_block": 1,
    "cross_attention_dim": 768,
}
COMPONENTS = {
    "unet": (["diffusers", "UNet2DConditionModel"], UNET),
    "vae": (["diffusers", "AutoencoderKL"], {"_class_name": "AutoencoderKL", "block_out_channels": [512]}),
    "text_encoder": (["transformers", "CLIPTextModel"], {"model_type": "clip_text_model", "num_hidden_layers": 1}),
    "scheduler": (["diffusers", "PNDMScheduler"], None),
    "tokenizer": (["transformers", "CLIPTokenizer"], None),
    "safety_checker": ([None, None], None),
    "image_encoder": (["transformers", "CLIPVisionModel"], None),
}


def save(folder, components):
    index = {name: entry for name, (entry, _) in components.items()}
    (folder / "model_index.json").write_text(json.dumps({"_class_name": "StableDiffusionPipeline", **index}))
    for name, (_, config) in components.items():
        if config:
            (folder / name).mkdir()
            (folder / name / "config.json").write_text(json.dumps(config))
    return str(folder)


def test_flux_has_24_heads_of_128_and_is_not_causal(ask):
    model = ask(FLUX)
    found = {(one.heads, one.kv_heads, one.head_dim, one.causal, one.kvcache, one.mask) for one in problems(model)}
    assert found == {(24, 24, 128, False, False, None)} and not model.notes
    assert "by running FluxTransformer2DModel of Diffusers" in model.reading


def test_a_given_length_stops_at_the_text_encoders_longest_prompt(tmp_path):
    model = read_model(save(tmp_path, {name: COMPONENTS[name] for name in ("vae", "text_encoder")}))
    assert {(one.causal, one.seqlen_k) for one in problems(model, seqlen_q=4096)} == {(False, 4096), (True, 77)}


def test_without_diffusers_the_refusal_says_what_is_missing(read):
    with pytest.raises(ArgumentError, match="Diffusers is not installed"):
        read(FLUX)


def test_linear_attention_is_left_out(ask):
    model = ask({"_class_name": "SanaTransformer2DModel", "num_layers": 1})
    assert [(layer.name, layer.heads, layer.head_dim) for layer in model.layers] == [("cross", 20, 112)]
    assert said(model, "call no softmax attention")


def test_a_pipeline_has_the_layers_of_each_component(tmp_path):
    model = read_model(save(tmp_path, COMPONENTS))
    assert [(one.name, one.heads, one.head_dim, one.causal, one.source_tokens) for one in model.layers] == [
        ("unet full", 8, 40, False, None),
        ("unet cross", 8, 40, False, 77),
        ("unet full", 8, 80, False, None),
        ("unet cross", 8, 80, False, 77),
        ("vae full", 1, 512, False, None),
        ("text_encoder full", 8, 64, True, None),
    ]
    assert said(model, "image_encoder: left out, because cannot read")
    assert read_model(str(tmp_path / "model_index.json")) == model
    assert {problem.heads for problem in problems(model, 4)} == {2, 1}


def test_a_pipeline_on_the_hub_has_only_its_configs_fetched(tmp_path, monkeypatch):
    encoder = ["transformers", "T5EncoderModel"], T5 | {"num_layers": 1}
    save(tmp_path, {"transformer": (["diffusers", "FluxTransformer2DModel"], FLUX), "text_encoder_2": encoder})
    fetched = []

    def download(name, file):
        fetched.append(file)
        return (tmp_path / file).resolve(strict=True)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    model = read_model("maker/pipeline")
    assert [(one.name, one.bias) for one in model.layers] == [
        ("transformer full", False),
        ("text_encoder_2 full", True),
    ]
    assert fetched == ["config.json", "model_index.json", "transformer/config.json", "text_encoder_2/config.json"]


@pytest.mark.parametrize(
    ("components", "cause"),
    [
        ({"unet": (["diffusers", "UNet2DModel"], None)}, "unet: cannot read"),
        ({"../outside": (["diffusers", "UNet2DModel"], None)}, "not the name of a component"),
        ({f"unet{n}": (["diffusers", "UNet2DModel"], None) for n in range(17)}, "17 models, and the limit is 16"),
        ({}, "describes no attention"),
    ],
)
def test_a_broken_pipeline_is_refused(tmp_path, components, cause):
    with pytest.raises(ArgumentError, match=cause):
        read_model(save(tmp_path, components))
