"""Dropout and the gradients of biases, through each drop-in and in stock models."""

import importlib.util
import sys
import unittest
from types import SimpleNamespace

import pytest
import torch
import transformers

from flashgen.errors import ArgumentError
from flashgen.integrations import flash_attn as fa
from flashgen.integrations.sdpa import scaled_dot_product_attention as sdpa
from flashgen.integrations.transformers import NAME, register
from tests.integrations.models import BOTH, VOCABULARY, padding, tokens
from tests.integrations.test_sdpa import assert_agrees, pytorch_sdpa, randn, with_gradients

register()
slow = pytest.mark.slow

DIM = 16
OFFSETS = torch.tensor([0, DIM, 2 * DIM], dtype=torch.int32)


def through_flash_attn(q, k, v, p):
    return fa.flash_attn_func(*(x.transpose(1, 2) for x in (q, k, v)), p).transpose(1, 2)


def through_varlen(q, k, v, p):
    packed = torch.stack([x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)], 1)
    return fa.flash_attn_varlen_qkvpacked_func(packed, OFFSETS, DIM, p).unflatten(0, (2, DIM)).transpose(1, 2)


def through_transformers(q, k, v, p):
    return transformers.AttentionInterface()[NAME](torch.nn.Module(), q, k, v, None, p)[0].transpose(1, 2)


def through_sdpa(q, k, v, p):
    return sdpa(q, k, v, None, p)


DROP_INS = through_sdpa, through_flash_attn, through_transformers


def kept(attend, q, k, p, seed=0):
    """With the identity as V, the output is the weights."""
    torch.manual_seed(seed)
    return attend(q, k, torch.eye(DIM).expand(k.shape), p) != 0


@pytest.mark.parametrize("attend", [*DROP_INS, pytest.param(through_varlen, marks=slow)])
def test_both_passes_drop_the_weights_that_the_seed_picks(attend):
    tensors = randn(*[(2, 2, DIM, DIM)] * 3)
    keep = kept(attend, *tensors[:2], 0.25)
    assert abs(keep.float().mean() - 0.75) < 0.06 and torch.equal(keep, kept(through_sdpa, *tensors[:2], 0.25))
    assert not torch.equal(keep, kept(attend, *tensors[:2], 0.25, seed=1))
    expected = with_gradients(lambda q, k, v: ((q @ k.mT / 4).softmax(-1) * keep / 0.75) @ v, tensors)
    torch.manual_seed(0)
    torch.testing.assert_close(with_gradients(attend, tensors, 0.25), expected, rtol=1e-4, atol=2e-5)
    assert not torch.equal(attend(*tensors, 0.25), attend(*tensors, 0.25))


def test_a_p_of_1_gives_zeros():
    assert not any(x.any() for x in with_gradients(through_sdpa, randn(*[(2, 2, DIM, DIM)] * 3), 1))


@slow
def test_one_query_drops_the_same_weights_as_the_first_of_many():
    q, k = randn(*[(2, 2, DIM, DIM)] * 2)
    assert torch.equal(kept(through_sdpa, q[:, :, :1], k, 0.5), kept(through_sdpa, q, k, 0.5)[:, :, :1])


@pytest.mark.parametrize("p", [-0.1, 1.5, float("nan"), None, "0.1"])
@pytest.mark.parametrize("attend", DROP_INS)
def test_a_p_that_is_no_probability_is_refused(attend, p):
    with pytest.raises(ArgumentError, match=r"(dropout_p|attention dropout) is "):
        attend(*randn(*[(1, 2, 5, DIM)] * 3), p)


@slow
@pytest.mark.parametrize("attend", [through_sdpa, through_flash_attn])
def test_dropout_compiles(attend):
    tensors, results = randn(*[(1, 2, 5, DIM)] * 3), []
    torch.compiler.reset()
    for function in attend, torch.compile(attend, fullgraph=True, backend="aot_eager"):
        torch.manual_seed(0)
        results.append(with_gradients(function, tensors, 0.5))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    "shape",
    [
        (5, 7),
        (2, 3, 2, 5, 7),
        (3, 1, 5, 7),
        (2, 1, 2, 5, 7),
        *(pytest.param(s, marks=slow) for s in [(7,), (5, 1), ()]),
    ],
    ids=str,
)
def test_attn_mask_gets_its_gradient(shape):
    tensors = randn((2, 3, 2, 5, DIM), *[(2, 3, 2, 7, DIM)] * 2, shape)
    if len(shape) < 2:  # PyTorch wants two axes
        expected = with_gradients(lambda q, k, v, mask: pytorch_sdpa(q, k, v, mask.expand(5, 7)), tensors)
        torch.testing.assert_close(with_gradients(sdpa, tensors), expected, rtol=1e-4, atol=2e-5)
    else:
        assert_agrees(tensors)


def test_an_empty_call_gives_attn_mask_a_gradient_of_zeros():
    assert not with_gradients(sdpa, randn(*[(0, 2, 5, DIM)] * 3, (5, 5)))[4].any()


@slow
@pytest.mark.parametrize("queries", [1, 5])
def test_alibi_slopes_get_their_gradient(queries):
    q, k, v = randn((1, queries, 2, DIM), *[(1, 5, 2, DIM)] * 2)
    distance = (torch.arange(5 - queries, 5)[:, None] - torch.arange(5)).abs()

    def plain(slopes):
        return pytorch_sdpa(*(x.transpose(1, 2) for x in (q, k, v)), -slopes[:, None, None] * distance).transpose(1, 2)

    slopes = [torch.tensor([0.5, 0.25])]
    ours = with_gradients(lambda slopes: fa.flash_attn_func(q, k, v, alibi_slopes=slopes), slopes)
    torch.testing.assert_close(ours, with_gradients(plain, slopes), rtol=1e-4, atol=2e-5)


# Only the sizes differ from each family's defaults.
_TEXT = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
STOCK = {
    "BertForMaskedLM": _TEXT | {"intermediate_size": 32},
    "GPT2LMHeadModel": _TEXT | {"bos_token_id": 1, "eos_token_id": 2},
    "T5ForConditionalGeneration": _TEXT | {"d_kv": DIM, "d_ff": 32, "num_layers": 2, "decoder_start_token_id": 0},
    "SwinForImageClassification": {
        "image_size": 32,
        "embed_dim": 32,
        "depths": [2],
        "num_heads": [2],
        "window_size": 4,
    },
}


def stock(name, how, dropout=None):
    """In training mode. `dropout` replaces every rate, and the weights are then large enough for attention to count."""
    model_class = getattr(transformers, name)
    config = model_class.config_class(**STOCK[name], attn_implementation=how)
    if dropout is not None:
        rates = [key for key, value in config.to_dict().items() if "drop" in key and isinstance(value, float)]
        config.update(dict.fromkeys(rates, dropout) | {"initializer_range": 0.2})
    torch.manual_seed(0)
    return model_class(config).train()


def batch(name):
    if name.startswith("Swin"):
        pixels = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
        return {"pixel_values": pixels, "labels": torch.tensor([0, 1])}
    return {"input_ids": tokens(), "attention_mask": padding("right"), "labels": tokens()}


def gradients(model, name):
    model(**batch(name)).loss.backward()
    return {key: weight.grad for key, weight in model.named_parameters() if weight.grad is not None}


@pytest.mark.parametrize("name", [name if "Swin" in name else pytest.param(name, marks=slow) for name in STOCK])
def test_without_dropout_a_stock_model_has_eager_attentions_gradients(name):
    ours, eager = (gradients(stock(name, how, 0.0), name) for how in BOTH)
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-5)
    biases = [gradient for key, gradient in ours.items() if "relative" in key]
    assert len(biases) == 2 * name.startswith(("T5", "Swin")) and all(bias.abs().max() > 1e-3 for bias in biases)


@slow
@pytest.mark.parametrize(("name", "dropout"), [*((name, None) for name in STOCK), ("SwinForImageClassification", 0.1)])
def test_a_stock_model_trains(name, dropout, calls):
    """Swin's attention has no dropout by default."""
    model, inputs = stock(name, NAME, dropout), batch(name)
    optimizer, before = torch.optim.Adam(model.parameters(), 3e-3), model.eval()(**inputs).loss.item()
    assert calls and not any(call["dropout"] for call in calls)
    calls.clear()
    for _ in range(3):
        optimizer.zero_grad()
        model.train()(**inputs).loss.backward()
        optimizer.step()
    assert {call["dropout"] or 0 for call in calls} == {0 if "Swin" in name and dropout is None else 0.1}
    assert model.eval()(**inputs).loss < before - 0.1


@slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_a_models_dropout(reentrant):
    name, found = "T5ForConditionalGeneration", []
    for checkpoints in False, True:
        model = stock(name, NAME)
        if checkpoints:
            model.activation_checkpointing_enable({"use_reentrant": reentrant})
        found.append(gradients(model, name))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


@slow
@pytest.mark.filterwarnings("ignore:.*no kernel computes float64")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_no_sample_of_pytorchs_opinfo_is_refused(dtype, monkeypatch):
    """A sample with dropout is compared under the weights that were kept. PyTorch's own kernel runs float64."""
    if not importlib.util.find_spec("expecttest"):  # PyTorch's test helpers import it, and the samples do not use it
        monkeypatch.setitem(sys.modules, "expecttest", SimpleNamespace(TestCase=unittest.TestCase))
    monkeypatch.setattr(torch.backends, "disable_global_flags", lambda: None)  # it would outlast this test
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention")
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=True))
    assert len(samples) > 20 and any(sample.kwargs["dropout_p"] for sample in samples)
    for sample in samples:
        options = dict(sample.kwargs)
        mask = [options.pop("attn_mask")] if "attn_mask" in options else []
        q, k, v = (x.detach() for x in (sample.input, *sample.args))
        identity = torch.eye(*v.shape[-2:], dtype=dtype).expand(v.shape)
        torch.manual_seed(0)
        factor = (sdpa(0 * q, k, identity, **options) != 0) / (1 - options["dropout_p"])

        def exact(q, k, v, *mask, identity=identity, factor=factor, causal=options["is_causal"]):
            weights = pytorch_sdpa(q, k, identity.double(), *mask, is_causal=causal) * factor
            return weights[..., : v.shape[-2]] @ v

        torch.manual_seed(0)
        ours = with_gradients(sdpa, [q, k, v, *mask], **options)
        expected = with_gradients(exact, [x.double() for x in (q, k, v, *mask)])
        # The samples reach 9, so a gradient's terms reach several hundred, and 16-bit types round the O in each.
        unit = max(torch.finfo(dtype).eps, 2e-5)
        for actual, wanted in zip(ours, expected, strict=True):
            assert actual.dtype == dtype and (actual - wanted).abs().max() <= 8 * unit * max(wanted.abs().max(), 9)
