"""What surrounds the attention layers: other towers, checkpointing, tracers, and the library's version."""

import importlib.metadata
import runpy
import types

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from flashgen import FlashgenWarning
from flashgen.integrations import transformers_masks
from flashgen.integrations.transformers import NAME, register
from tests.integrations.models import BOTH, assert_close, padding, tiny, tokens

register()

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}


def packed(*offsets):
    return dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor(offsets, dtype=torch.int32))


@torch.no_grad()
def test_the_offsets_of_the_text_do_not_cut_up_the_images(calls):
    def logits(how):
        config = transformers.LlavaConfig(
            vision_config=transformers.CLIPVisionConfig(**SIZES, image_size=8, patch_size=4),
            text_config=transformers.LlamaConfig(**SIZES, vocab_size=9),
            image_token_index=1,
            vision_feature_layer=-1,
            attn_implementation=how,
        )
        torch.manual_seed(0)
        model, images = transformers.LlavaForConditionalGeneration(config).eval(), torch.randn(2, 3, 8, 8)
        ids, positions = torch.tensor([[1, 1, 1, 1, 5, 6, 1, 1, 1, 1]]), torch.tensor([[*range(6), *range(4)]])
        return model(ids, images, position_ids=positions, use_cache=False, **packed(0, 6, 10)).logits

    assert_close(*map(logits, BOTH))
    assert [call["function"] for call in calls] == ["attention", "attention_varlen"]


@torch.no_grad()
def test_a_text_encoder_keeps_its_offsets():
    model, positions = tiny("bert"), torch.tensor([[*range(4), *range(5)]])
    together = model(tokens(1), position_ids=positions, **packed(0, 4, 9)).logits
    assert_close(together[:, 4:], tiny("bert", "eager")(tokens(1)[:, 4:]).logits)


def test_keys_that_the_batch_shares():
    q, k = torch.randn(2, 2, 3, 16), torch.randn(1, 2, 5, 16)
    out, _ = transformers.AttentionInterface()[NAME](types.SimpleNamespace(), q, k, k, None)
    assert_close(out, torch.nn.functional.scaled_dot_product_attention(q, k, k).transpose(1, 2))


def test_checkpointing_does_not_build_the_mask():
    mask = transformers_masks.make_mask(1, 5, 5)
    torch.utils.checkpoint.detach_variable((mask,))  # the reentrant form does this
    assert (mask.get_device(), len(mask), mask.element_size()) == (-1, 1, 4)  # both ask a CUDA tensor for its device
    assert mask.built is None


def test_a_copy_of_a_mask_is_its_own():
    mask = transformers_masks.make_mask(1, 5, 5)
    mask.to(torch.float32, copy=True).zero_()
    assert mask.any()


@torch.no_grad()
def test_a_model_runs_under_a_dispatch_mode():
    with FlopCounterMode(display=False):
        logits = tiny("llama")(tokens()).logits
    assert_close(logits, tiny("llama", "eager")(tokens()).logits)


@pytest.mark.slow
@torch.no_grad()
def test_a_model_is_exported():
    program = torch.export.export(tiny("llama"), (tokens(),), {"attention_mask": padding("right"), "use_cache": False})
    inputs = {"attention_mask": padding("left"), "use_cache": False}
    assert_close(
        program.module()(tokens(), **inputs).logits, tiny("llama", "eager")(tokens(), **inputs).logits, padding("left")
    )


def test_a_model_that_asks_for_no_mask_either_says_so_once():
    register()
    with pytest.warns(FlashgenWarning, match="no effect on xlm") as caught:
        transformers.XLMModel(transformers.XLMConfig(vocab_size=9, emb_dim=16, n_layers=1, attn_implementation=NAME))
    assert [warning.category for warning in caught].count(FlashgenWarning) == 1


def test_an_old_version_is_named(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "4.57.0")
    with pytest.raises(ImportError, match=r"transformers>=5.27 is required.*4.57.0"):
        runpy.run_path(transformers_masks.__file__)
