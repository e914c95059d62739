"""Each key of a config file, in its spellings and with its traps."""

import math

import pytest

from flashgen.errors import ArgumentError, FlashgenWarning
from flashgen.models import workload
from flashgen.models.families import FAMILIES
from flashgen.models.schedule import layer_kinds
from flashgen.models.section import ConfigSection
from tests.models.configs import DEEPSEEK, GEMMA_3, GEMMA_4, LLAMA, T5, WHISPER, config, said


def shapes(model):
    return [(layer.heads, layer.kv_heads, layer.head_dim) for layer in model.layers]


def test_the_language_model_is_nested_and_towers_are_further_layers(read):
    file = {
        "model_type": "qwen3_5",
        "text_config": config(None, 16, 4, 4096),
        "vision_config": {"depth": 27},
        "audio_config": {"encoder_attention_heads": 20, "d_model": 1280},
    }
    model = read(file)
    assert shapes(model) == [(16, 4, 256), (16, 16, 72), (20, 20, 64)]
    assert [(layer.causal, layer.decodes) for layer in model.layers] == [(True, True), (False, False), (False, False)]


def test_a_tower_that_cannot_be_read_is_left_out_aloud(read):
    model = read(GEMMA_3 | {"vision_config": {"model_type": "mobilenet"}})
    assert len(model.layers) == 2 and said(model, "vision_config: left out, because it describes no attention")


@pytest.mark.parametrize(("family", "head_dim"), [("gemma", 256), ("qwen3", 128), ("gpt_oss", 64), ("llama", 40)])
def test_a_missing_or_null_head_dim_is_the_familys(read, family, head_dim):
    for more in ({}, {"head_dim": None}):
        model = read(config(family, 8, 8, 320, **more))
        assert model.layers[0].head_dim == head_dim
        assert said(model, f"head_dim is not given, so it is the family's default, {head_dim}") == (family != "llama")


@pytest.mark.parametrize(
    "heads",
    ["num_attention_heads", "n_head", "n_heads", "num_heads", "encoder_attention_heads", "decoder_attention_heads"],
)
@pytest.mark.parametrize("width", ["hidden_size", "n_embd", "d_model", "dim"])
def test_spellings_of_the_heads_and_the_width(read, heads, width):
    assert shapes(read({heads: 5, width: 400})) == [(5, 5, 80)]


def test_an_encoder_decoder_has_three_kinds_of_attention(read):
    whisper = read(WHISPER)
    assert shapes(whisper) == [(6, 6, 64), (12, 12, 32), (12, 12, 32)]
    assert [(layer.causal, layer.decodes) for layer in whisper.layers] == [(False, False), (True, True), (False, True)]
    assert [(layer.head_dim, layer.bias) for layer in read(T5).layers] == [(32, True), (32, True), (32, False)]


@pytest.mark.parametrize(
    ("keys", "kv_heads"),
    [
        ({"model_type": "mistral", "num_key_value_heads": None}, 16),
        ({"model_type": "mistral"}, 8),
        ({"model_type": "gpt_bigcode", "multi_query": True}, 1),
        ({"model_type": "gpt_bigcode", "multi_query": False}, 16),
        ({"model_type": "falcon", "num_kv_heads": 16, "multi_query": True, "new_decoder_architecture": False}, 1),
        ({"model_type": "falcon", "num_kv_heads": 4, "multi_query": True, "new_decoder_architecture": True}, 4),
        ({"model_type": "falcon", "multi_query": False}, 16),
    ],
)
def test_kv_heads(read, keys, kv_heads):
    assert shapes(read({"num_attention_heads": 16, "hidden_size": 1024, **keys})) == [(16, kv_heads, 64)]


def test_the_head_dim_is_the_first_that_is_given(read):
    file, found = DEEPSEEK | {"model_type": "new", "d_kv": 48}, []
    for dropped in ("", "kv_lora_rank", "head_dim", "d_kv"):
        file.pop(dropped, None)
        found.append(read(file).layers[0].head_dim)
    assert found == [192, 64, 48, 56]


def test_latent_dims(read):
    (layer,) = read(DEEPSEEK | {"qk_nope_head_dim": 64, "qk_rope_head_dim": 32, "kv_lora_rank": 256}).layers
    assert (layer.head_dim, layer.value_dim, layer.latent) == (96, 128, (288, 256))


@pytest.mark.parametrize(
    ("keys", "full"),
    [
        ({"global_head_dim": 384, "num_global_key_value_heads": 4, "attention_k_eq_v": False}, [(32, 16, 384)]),
        ({"num_global_key_value_heads": 4, "attention_k_eq_v": True}, [(32, 4, 512)]),
        (
            {"per_layer_config": {"05": {"head_dim": 512, "num_key_value_heads": 4}, "11": {"head_dim": 128}}},
            [(32, 4, 512), (32, 16, 128)],
        ),
    ],
)
def test_dims_of_single_layers(read, keys, full):
    assert shapes(read(GEMMA_4 | keys)) == [(32, 16, 256), *full]


NAMED = ["sliding_attention", "linear_attention", "chunked_attention", "full_attention"]


@pytest.mark.parametrize(
    ("family", "keys", "initials"),
    [
        ("gemma2", {"layer_types": NAMED}, "s-cf----"),
        ("gemma2", {}, "sfsfsfsf"),
        ("gpt_oss", {"layer_types": None}, "sfsfsfsf"),
        ("gemma3_text", {}, "sssssfss"),
        ("gemma3_text", {"sliding_window_pattern": 3}, "ssfssfss"),
        ("qwen3_next", {}, "---f---f"),
        ("qwen3_next", {"full_attention_interval": 2}, "-f-f-f-f"),
        ("modernbert", {}, "fssfssfs"),
        ("modernbert", {"global_attn_every_n_layers": 4}, "fsssfsss"),
        ("llama4_text", {"no_rope_layers": []}, "cccfcccf"),
        ("llama4_text", {"no_rope_layers": [0, 1, 1, 1, 1, 1, 0, 0]}, "fcccccff"),
        ("llama4_text", {"attention_chunk_size": None}, "ffffffff"),
        ("jamba", {}, "----f---"),
        ("llama", {"hybrid_override_pattern": "M-M*M-M*"}, "---f---f"),
        ("qwen2", {"sliding_window": 64, "max_window_layers": 0}, "ffffffff"),
        ("qwen2", {"sliding_window": 64, "max_window_layers": 3, "use_sliding_window": True}, "fffsssss"),
        ("qwen3", {"sliding_window": 64, "max_window_layers": 8, "use_sliding_window": True}, "ffffffff"),
        ("mistral", {}, "ssssssss"),
    ],
)
def test_the_kind_of_each_layer(family, keys, initials):
    kinds = layer_kinds(ConfigSection("", {"num_hidden_layers": 8, **keys}, FAMILIES[family], []))
    assert "".join(kinds.get(index, "-")[0] for index in range(8)) == initials


@pytest.mark.parametrize(
    ("family", "keys", "window"),
    [
        ("mistral", {"sliding_window": 100}, (99, 0)),
        ("mistral", {"sliding_window": 0}, None),
        ("modernbert", {"local_attention": 256}, (128, 128)),
        ("gemma3_text", {"sliding_window": 512, "use_bidirectional_attention": True}, (256, 256)),
    ],
)
def test_windows(read, family, keys, window):
    assert {layer.window for layer in read(config(family, 8, 8, 512, **keys)).layers} | {None} == {window, None}


def test_only_attentions_own_softcap_counts(read):
    keys = {"attn_logit_softcapping": 20}, {"attn_logit_softcapping": None}, {}
    found = [read(config("gemma2", 8, 4, 512, final_logit_softcapping=30, **more)).layers[0].softcap for more in keys]
    assert found == [20, 0, 50]


YARN = {"rope_scaling": {"type": "yarn", "factor": 40, "mscale_all_dim": 1.0}}


@pytest.mark.parametrize(
    ("file", "scale"),
    [
        (config("gemma2", 32, 16, 4608, head_dim=128, query_pre_attn_scalar=144), 1 / 12),
        (config("gemma3_text", 32, 16, 5376, head_dim=128, query_pre_attn_scalar=168), 168**-0.5),
        (config("granite", 32, 8, 4096, attention_multiplier=0.0078125), 0.0078125),
        (T5, 1),
        (GEMMA_4, 1),
        (DEEPSEEK, 192**-0.5),
        (DEEPSEEK | YARN, 192**-0.5 * (1 + 0.1 * math.log(40)) ** 2),
    ],
)
def test_a_scale_that_is_not_the_default_is_said(read, file, scale):
    model = read(file)
    assert model.layers[0].scale == pytest.approx(scale) and said(model, f"scale={scale:.6g},")


@pytest.mark.parametrize(
    ("family", "keys", "alibi", "sinks"),
    [
        ("gpt_oss", {}, False, True),
        ("deepseek_v4", {}, False, True),
        ("falcon", {"alibi": True}, True, False),
        ("falcon", {}, False, False),
        ("mpt", {"attn_config": {"alibi": True}}, True, False),
        ("mpt", {"attn_config": {"alibi": False}}, False, False),
        ("bloom", {}, True, False),
    ],
)
def test_alibi_and_sinks(read, family, keys, alibi, sinks):
    assert {(layer.alibi, layer.sinks) for layer in read({"model_type": family, **keys}).layers} == {(alibi, sinks)}


def test_an_unknown_family_has_each_assumption_said_and_a_whole_file_has_none(read):
    model = read({"model_type": "new", "n_head": 4, "n_embd": 256, "sliding_window": 32})
    for words in ("'new' is not known", "taken as a decoder", "width over the heads", "keys of its own", "so all do"):
        assert said(model, words)
    assert read(LLAMA).notes == []
    assert not read({"model_type": "new", "n_head": 4, "dim": 64, "architectures": ["NewForMaskedLM"]}).layers[0].causal


def test_counts_of_one_agree_with_their_nouns(read):
    model = read(config("llama", 1, 1, 64, layer_types=["mamba", "full_attention"], max_position_embeddings=512))
    assert said(model, "1 of 2 layers is 'mamba', which flashgen does not serve: it is left out")
    assert "the length is 512: --seqlen changes it" in workload(model, [{}], has_bf16=True).notes
    with pytest.raises(ArgumentError, match="the model's 1 head:"):
        workload(model, [{}], has_bf16=True, tensor_parallel=2)


NAS = {"model_type": "nemotron-nas", "num_attention_heads": 64, "hidden_size": 8192, "num_key_value_heads": None}


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"block_configs": [{"attention": {"n_heads_in_group": 8}, "ffn": {"ffn_mult": 2.6}}]}, "block_configs"),
        ({"swa_num_key_value_heads": 8, "add_sink": True}, "swa_num_key_value_heads, add_sink"),
        ({"causal": False}, "causal"),
        ({"vision_config": {"num_heads": 4, "dim": 64, "window_size": 7}}, "vision_config.window_size"),
        ({f"head{n}": 1 for n in range(1000)}, "head0, head1, .*head7 and others"),
    ],
)
def test_an_unknown_key_that_may_change_the_attention_is_named(read, keys, named):
    with pytest.warns(FlashgenWarning, match=f"does not read {named} in the config"):
        read(NAS | keys)


@pytest.mark.filterwarnings("error")
def test_known_and_harmless_keys_get_no_warning(read):
    harmless = {"attention_bias": True, "attention_dropout": 0.1, "use_sinks": False, "window": None, "colour": "red"}
    harmless |= {"num_local_experts": 8, "parallel_attn": True, "attn_config": {"attn_impl": "torch"}}
    for file in (NAS | harmless, DEEPSEEK | YARN, GEMMA_3, WHISPER, {"model_type": "gpt_neo", "window_size": 9}):
        assert read(file).layers
