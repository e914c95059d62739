"""A keyword or an attribute counts just where the layer's own eager attention reads it, with a mask or with none."""

import ast
import importlib
import re
import sys
import types
from pathlib import Path

import pytest
import torch
import transformers

from flashgen import FlashgenWarning
from flashgen.integrations.transformers import NAME, register
from flashgen.integrations.transformers_eager import eager_inputs
from tests.integrations.models import BOTH, VOCABULARY, assert_close, assert_matches_eager, tiny, tokens

register()

attention = transformers.AttentionInterface()[NAME]
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "head_dim": 16}
CAUSAL = torch.full((1, 1, 5, 7), -torch.inf).triu(3)
OFFSETS = torch.tensor([0, 2, 5], dtype=torch.int32)


def inputs(queries=5, keys=7):
    return torch.randn(1, 2, queries, 16), *torch.randn(2, 1, 1, keys, 16)


def attention_layer(name):
    return next(part for part in tiny(name).modules() if type(part).__name__.endswith("Attention"))


@torch.no_grad()
def assert_attends_as_eager(layer, tensors, mask=None, **keywords):
    eager = sys.modules[type(layer).forward.__module__].eager_attention_forward
    keywords = {"scaling": 0.3} | keywords
    assert_close(attention(layer, *tensors, mask, **keywords)[0], eager(layer, *tensors, mask, **keywords)[0])


@pytest.fixture
def custom_layer(tmp_path, monkeypatch):
    """Makes a causal layer whose source file has an eager attention with the given body."""

    def make(body):
        (tmp_path / "custom_model.py").write_text(
            "class Layer:\n    is_causal = True\n"
            f"def eager_attention_forward(self, query, key, value, attention_mask, **kwargs):\n    {body}\n"
        )
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module("custom_model").Layer()

    yield make
    del sys.modules["custom_model"]


@torch.no_grad()
def test_diffusion_gemma_sees_its_whole_canvas_and_cache(calls):
    def logits(how):
        text = SIZES | {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "num_key_value_heads": 1}
        text |= {"num_experts": 2, "top_k_experts": 1, "moe_intermediate_size": 32, "global_head_dim": 16}
        config = transformers.DiffusionGemmaConfig(
            text_config=text | {"sliding_window": 8, "initializer_range": 0.2},
            vision_config=SIZES | {"model_type": "gemma4_vision", "num_hidden_layers": 1, "num_key_value_heads": 1},
            canvas_length=4,
            attn_implementation=how,
        )
        torch.manual_seed(0)
        model = transformers.DiffusionGemmaForBlockDiffusion(config).eval()
        return model(input_ids=tokens(1, 12), decoder_input_ids=tokens(1, 4, seed=1)).logits

    assert_close(*map(logits, BOTH))
    assert [(call["causal"], call["window"]) for call in calls] == [(True, (7, 0)), (True, None), *[(False, None)] * 2]


@torch.no_grad()
def test_a_causal_model_that_is_given_no_masks():
    assert_matches_eager("gemma2", input_ids=tokens(), attention_mask=dict.fromkeys(tiny("gemma2").config.layer_types))


@pytest.mark.parametrize("mask", [None, CAUSAL], ids=["no mask", "mask"])
@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"is_causal": True},
        {"is_causal": False},
        {"sliding_window": 2},
        {"sliding_window": (2, 0)},
        {"softcap": 0.5},
        {"s_aux": torch.ones(2)},
        {"position_bias": torch.arange(7.0).expand(1, 2, 5, 7)},
        {"dropout": 0.5},
        {"use_cache": True, "num_items_in_batch": 3, "output_attentions": False},
    ],
    ids=" ".join,
)
def test_what_eager_attention_ignores_is_ignored(keywords, mask):
    assert_attends_as_eager(attention_layer("llama"), inputs(), mask, **keywords)


def test_one_query_with_no_mask_sees_every_key():
    assert_attends_as_eager(attention_layer("mistral"), inputs(queries=1), sliding_window=2)


def test_offsets_with_no_mask_are_another_layers():
    layer = attention_layer("llama")
    del layer.config
    assert_attends_as_eager(layer, inputs(keys=5), cu_seq_lens_q=OFFSETS, cu_seq_lens_k=OFFSETS)


def test_the_softcap_and_the_default_scale_are_eager_attentions():
    layer = attention_layer("gemma2")
    layer.head_dim = 4
    assert_attends_as_eager(layer, inputs(), softcap=0.5, scaling=None, sliding_window=2)


@pytest.mark.parametrize("s_aux", [None, torch.full((2,), 5.0)])
def test_the_sinks_are_the_layers(s_aux):
    assert_attends_as_eager(attention_layer("gpt_oss"), inputs(), s_aux=s_aux)


def test_a_subclass_follows_the_eager_attention_of_its_base():
    layer = attention_layer("llama")
    layer.__class__ = type("Subclass", (type(layer),), {"__module__": __name__})
    assert_attends_as_eager(layer, inputs(), sliding_window=2)


def test_a_compiled_call_with_no_mask():
    layer, tensors = attention_layer("llama"), inputs()
    compiled = torch.compile(attention, fullgraph=True, backend="eager")
    ours, _ = compiled(layer, *tensors, None, sliding_window=2, softcap=0.5)
    assert_close(ours, torch.nn.functional.scaled_dot_product_attention(*tensors).transpose(1, 2))


def assert_is_causal_and_refuses_a_window(layer):
    q, k, v = inputs()
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, CAUSAL).transpose(1, 2)
    assert_close(attention(layer, q, k, v, None)[0], expected)
    with pytest.raises(ValueError, match="sliding_window"):
        attention(layer, q, k, v, None, sliding_window=2)


def test_a_layer_with_no_eager_attention():
    assert_is_causal_and_refuses_a_window(types.SimpleNamespace(is_causal=True))


@pytest.mark.parametrize(
    "body",
    [
        "return other(query, key, value, attention_mask, **kwargs)",
        "return other(self, query, key, value, attention_mask)",
        "return other(query, key, value, self.is_causal, kwargs.get('sliding_window'))",
    ],
)
def test_an_eager_attention_that_may_make_its_own_mask(body, custom_layer):
    assert_is_causal_and_refuses_a_window(custom_layer(body))


@pytest.mark.parametrize("read", ["self.temperature", "getattr(self, 'temperature', 1)"])
def test_an_attribute_that_only_eager_attention_reads_is_named(read, custom_layer):
    with pytest.warns(FlashgenWarning, match="eager attention of Layer reads the layer's temperature"):
        assert_is_causal_and_refuses_a_window(custom_layer(f"return other(query / {read}, key, value)"))


@pytest.mark.slow
@pytest.mark.filterwarnings("error::flashgen.FlashgenWarning")
def test_every_eager_attention_of_transformers_is_understood(tmp_path, monkeypatch):
    """A new keyword or attribute in a new version of Transformers needs a decision."""
    sources = set()
    for path in Path(transformers.__file__).parent.glob("models/*/modeling_*.py"):
        found = re.findall(r"^def \w*eager_attention_forward\(.*?^    return .*?$", path.read_text(), re.M | re.S)
        sources.update(ast.unparse(ast.parse(source)) for source in found)
    for index, source in enumerate(sources):
        (tmp_path / f"eager_{index}.py").write_text(f"from __future__ import annotations\nclass Layer: ...\n{source}")
    monkeypatch.syspath_prepend(tmp_path)
    read = {name for i in range(len(sources)) for name in eager_inputs(importlib.import_module(f"eager_{i}").Layer)}
    tensors = {"query", "key", "value", "query_states", "key_states", "value_states", "attention_mask"}
    attributes = {"module.head_dim", "module.num_key_value_groups", "num_key_value_groups"}
    attributes |= {"module.sinks", "module.training"}
    assert read - tensors - attributes == {"dropout", "position_bias", "scaling", "sinks", "softcap"}
