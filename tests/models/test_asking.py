"""Models that Transformers builds with no weights."""

import json
import time

import huggingface_hub
import pytest
import torch
import transformers

from flashgen.errors import ArgumentError, FlashgenWarning
from flashgen.models import read_model
from tests.models.configs import DEEPSEEK, GEMMA_3, LLAMA, T5, WHISPER, config, problems, said

pytestmark = pytest.mark.filterwarnings("error::flashgen.errors.FlashgenWarning")
SHALLOW = LLAMA | {"num_hidden_layers": 2}


def fields(things, *names):
    return [tuple(getattr(thing, name) for name in names) for thing in things]


def test_mimo_has_more_kv_heads_and_sinks_in_its_sliding_layers(ask):
    model = ask({"model_type": "mimo_v2_flash", "num_hidden_layers": 6})
    assert fields(model.layers, "heads", "kv_heads", "head_dim", "value_dim", "window", "sinks") == [
        (64, 4, 192, 128, None, False),
        (64, 8, 192, 128, (128, 0), True),
    ]
    assert max(problem.seqlen_k for problem in problems(model)) == 32768
    assert "by running MiMoV2FlashModel of Transformers" in model.reading


def test_zamba2_has_attention_between_its_recurrent_layers(ask):
    model = ask({"model_type": "zamba2", "num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "mamba"]})
    assert fields(model.layers, "heads", "kv_heads", "head_dim", "decodes") == [(32, 32, 160, True)]
    assert said(model, "2 layers of 3 made no call of softmax attention")


def test_granite_swa_has_sinks(ask):
    assert {problem.sinks for problem in problems(ask({"model_type": "granite_swa", "num_hidden_layers": 4}))} == {True}


@pytest.mark.parametrize("backbone", [{}, {"backbone": "resnet50", "backbone_kwargs": {"out_indices": [1, 2, 3, 4]}}])
def test_detr_is_not_causal_and_does_not_decode(ask, backbone):
    found = problems(ask({"model_type": "detr", "encoder_layers": 1, "decoder_layers": 1, **backbone}))
    assert set(fields(found, "heads", "head_dim", "causal", "kvcache")) == {(8, 32, False, False)}
    assert {(100, 100), (100, 512), (512, 512)} <= set(fields(found, "seqlen_q", "seqlen_k"))


def test_deepseek_prefill_is_unpaged_and_its_decoding_is_absorbed(ask):
    found = problems(ask(DEEPSEEK | {"num_hidden_layers": 4}), seqlen_q=64, varlen=True, page_size=64)
    assert fields(found, "head_dim", "value_dim", "kv_heads", "page_size", "varlen", "causal") == [
        (192, 128, 128, None, True, True),
        (192, 128, 128, None, True, False),
        (576, 512, 1, 64, False, True),
        (576, 512, 1, 64, True, True),
    ]


SAME = {
    "a window and a softcap": config("gemma2", 32, 16, 4608, num_hidden_layers=2, query_pre_attn_scalar=144),
    "chunks": config("llama4_text", 40, 8, 5120, num_hidden_layers=4, attention_chunk_size=6000),
    "a window on both sides": config("modernbert", 12, None, 768, num_hidden_layers=2, local_attention=128),
    "ALiBi": {"model_type": "falcon", "num_hidden_layers": 1, "alibi": True},
    "a learned bias": T5 | {"num_layers": 1},
    "inputs of one size": WHISPER | {"encoder_layers": 1, "decoder_layers": 1},
    "a tower": GEMMA_3
    | {"text_config": {"num_hidden_layers": 6}, "vision_config": GEMMA_3["vision_config"] | {"num_hidden_layers": 1}},
}


@pytest.mark.parametrize("name", SAME)
def test_asking_agrees_with_the_key_readers_table(ask, request, name):
    asked = ask(SAME[name])
    keyed = request.getfixturevalue("read")(SAME[name])
    assert "with no weights" in asked.reading and "keys, because Transformers is not installed" in keyed.reading
    assert problems(asked, seqlen_q=9000, mask=None) == problems(keyed, seqlen_q=9000)
    names = "name", "tokens", "source_tokens", "tower"
    assert fields(asked.layers, *names) == fields(keyed.layers, *names)


def test_the_masked_problems_of_a_padded_batch_are_left_out_for_an_engine(ask):
    model = ask(config("mistral", 4, 2, 64, num_hidden_layers=1, sliding_window=16))
    assert fields(problems(model, seqlen_q=64), "seqlen_q", "seqlen_k", "causal", "window", "mask", "kvcache") == [
        (64, 64, True, (15, 0), None, False),
        (64, 64, True, (15, 0), "bool", False),
        (1, 64, True, (15, 0), None, True),
        (1, 16, False, None, "bool", False),
    ]
    for chosen in ({"mask": None}, {"varlen": True}, {"page_size": 16}, {"kvcache": True}):
        assert not any(problem.mask for problem in problems(model, **chosen))


def test_transformers_passes_chunks_as_a_dense_mask(ask):
    found = problems(ask(SAME["chunks"]), seqlen_q=9000, kvcache=False)
    assert fields(found[:2], "seqlen_q", "mask", "dense_mask") == [(6000, None, False), (6000, "bool", True)]


def test_a_mistral_file_with_layer_types_keeps_its_full_layers(ask):
    kinds = {"num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"]}
    file = config("mistral", 4, 2, 64, head_dim=16, sliding_window=16, architectures=["MistralForCausalLM"], **kinds)
    assert [layer.window for layer in ask(file).layers] == [None, (15, 0)]


def test_a_tower_that_attends_inside_squares_of_patches_says_so(ask):
    tower = {"depth": 1, "hidden_size": 64, "num_heads": 2}
    model = ask({"model_type": "qwen2_5_vl", "text_config": {"num_hidden_layers": 1}, "vision_config": tower})
    assert said(model, "some vision layers attend inside parts of their input, which needs --varlen")


def test_an_old_transformers_is_not_asked(ask, monkeypatch):
    monkeypatch.setattr("transformers.__version__", "4.57.6")
    assert ask(SHALLOW).reading == "Read the model from its keys, because Transformers 4.57.6 is older than 5.25."


def test_a_layer_that_computes_attention_itself_is_seen(ask):
    (layer,) = ask({"model_type": "xglm", "num_layers": 1, "attention_heads": 4, "d_model": 96}).layers
    assert (layer.heads, layer.head_dim, layer.value_dim, layer.causal, layer.bias) == (4, 24, 24, True, False)
    (layer,) = ask({"model_type": "xlnet", "n_layer": 1}).layers
    assert (layer.heads, layer.head_dim, layer.causal, layer.bias) == (16, 64, False, True)


def test_what_the_run_does_not_reach_is_said_and_a_tower_is_then_read_from_its_keys(ask):
    text = {"num_hidden_layers": 1, "vocab_size_per_layer_input": 8}
    model = ask({"model_type": "gemma4", "text_config": text, "vision_config": {"num_hidden_layers": 1}})
    assert fields(model.layers, "name", "heads", "head_dim") == [("full", 8, 512), ("vision full", 12, 64)]
    assert "did not reach vision_config" in model.reading
    model = ask({"model_type": "led", "encoder_layers": 1, "decoder_layers": 1})
    assert said(model, "are left out: LEDEncoderAttention")


def test_the_class_that_the_file_names_is_built(ask):
    assert [layer.name for layer in ask(T5 | {"architectures": ["T5EncoderModel"]}).layers] == ["full"]


def test_a_file_that_the_library_rejects_is_read_from_its_keys_with_a_warning(ask):
    with pytest.warns(FlashgenWarning, match="from its keys, which may mislead, because Transformers could not run"):
        model = ask(SHALLOW | {"hidden_act": "a new one"})
    assert fields(model.layers, "heads", "kv_heads", "head_dim") == [(32, 8, 128)]
    with pytest.raises(ArgumentError, match="num_key_value_heads is 5: it must be a divisor"):
        ask(SHALLOW | {"num_key_value_heads": 5})


@pytest.mark.filterwarnings("ignore::flashgen.errors.FlashgenWarning")
@pytest.mark.parametrize("model_type", ["llama", "planted"])
def test_a_repositorys_code_and_hub_kernels_are_never_loaded(tmp_path, monkeypatch, model_type):
    marker, loaded = tmp_path / "ran", []
    (tmp_path / "planted.py").write_text(f"open({str(marker)!r}, 'w').close()\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    monkeypatch.setattr(
        "transformers.modeling_utils.lazy_import_flash_attention", lambda *given, **_: loaded.append(given)
    )
    file = SHALLOW | {
        "model_type": model_type,
        "architectures": ["PlantedForCausalLM"],
        "auto_map": dict.fromkeys(("AutoConfig", "AutoModel", "AutoModelForCausalLM"), "planted.Planted"),
        "trust_remote_code": True,
        "_name_or_path": str(tmp_path),
        **dict.fromkeys(
            ("attn_implementation", "_attn_implementation", "_attn_implementation_internal"), "maker/kernel"
        ),
    }
    (tmp_path / "config.json").write_text(json.dumps(file))
    model = read_model(str(tmp_path))
    assert fields(model.layers, "heads", "kv_heads") == [(32, 8)] and not marker.exists() and not loaded
    assert said(model, "never run") == ("with no weights" in model.reading) == (model_type == "llama")


def test_a_layer_can_reach_neither_the_hub_nor_its_kernels(ask, monkeypatch):
    """RWKV, YOSO and MRA fetch a kernel as they are built on a machine with a GPU."""
    kind, seen = transformers.models.llama.modeling_llama.LlamaMLP, []
    hub_kernels, build = transformers.integrations.hub_kernels, kind.__init__

    def fetching(layer, config):
        with pytest.raises(FileNotFoundError, match="does not load the hub kernel"):
            hub_kernels.get_kernel("maker/kernel")
        seen.append(huggingface_hub.is_offline_mode())
        build(layer, config)

    monkeypatch.setattr(hub_kernels, "get_kernel", seen.append)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(kind, "__init__", fetching)
    state = torch.get_rng_state()
    ask(SHALLOW)
    assert seen == [True, True] and not huggingface_hub.is_offline_mode()
    assert torch.equal(state, torch.get_rng_state())


HUGE = {
    "num_hidden_layers is 1000000000": LLAMA | {"num_hidden_layers": 10**9},
    "num_attention_heads is 1000000000000": LLAMA | {"num_attention_heads": 10**12},
    "layer_types has 50000 entries": LLAMA | {"layer_types": ["full_attention"] * 50_000},
    "hybrid_override_pattern has 4000000": {
        **LLAMA,
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "*" * 4_000_000,
    },
    "head dim 33554432 are left out": SHALLOW | {"hidden_size": 2**30},
    "too large to build, at num_layers": {"_class_name": "FluxTransformer2DModel", "num_layers": 10**9},
}


@pytest.mark.parametrize("cause", HUGE)
def test_a_huge_config_is_refused_quickly(ask, cause):
    ask(SHALLOW)  # the imports are not timed
    start = time.process_time()
    with pytest.raises(ArgumentError, match=cause):
        ask(HUGE[cause])
    assert time.process_time() - start < 2


def test_huge_weights_and_tables_take_no_memory_and_a_long_run_is_cut_short(ask, monkeypatch):
    sizes = {"vocab_size": 10**12, "intermediate_size": 10**12, "max_position_embeddings": 10**9, "num_labels": 10**9}
    assert "with no weights" in ask(SHALLOW | sizes).reading
    monkeypatch.setattr("flashgen.models.weightless.MAX_STEPS", 500)
    with pytest.warns(FlashgenWarning, match="more than 500 steps"):
        assert ask(LLAMA).layers[0].kv_heads == 8
