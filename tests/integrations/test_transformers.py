"""Models give eager attention's results, and reach the kernels in the fast forms."""

import pytest
import torch
import transformers

from flashgen.emulator import Program
from flashgen.integrations.transformers import register
from tests.integrations.models import (
    BOTH,
    WINDOW,
    assert_close,
    assert_generates_as_eager,
    assert_matches_eager,
    generate,
    padding,
    tiny,
    tokens,
)

register()

LENGTHS = 4, 7, 2


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def packed_inputs(**options):
    features = [{"input_ids": tokens(1, length, seed=length)[0].tolist()} for length in LENGTHS]
    return transformers.DataCollatorWithFlattening(**options)(features), features


def logits_one_by_one(name, features):
    model = tiny(name, "eager")
    return torch.cat([model(torch.tensor([feature["input_ids"]])).logits for feature in features], 1)


@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize("name", ["llama", "mistral", "bert", slow("modernbert")])
def test_a_padded_batch_needs_no_dense_mask(name, side, calls):
    assert_matches_eager(name, padding(side), input_ids=tokens(), attention_mask=padding(side))
    assert len(calls) == 2
    for call in calls:
        assert call["causal"] == (name in ("llama", "mistral"))
        assert call["mask"] is None if side is None else call["mask"].shape == (2, 1, 1, 9)
    windows = {"mistral": [(WINDOW - 1, 0)] * 2, "modernbert": [None, (WINDOW // 2, WINDOW // 2)]}
    assert [call["window"] for call in calls] == windows.get(name, [None, None])


@pytest.mark.parametrize("side", [slow(None), "left"])
@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
def test_softcap_and_sinks(name, side):
    assert_matches_eager(name, padding(side), input_ids=tokens(), attention_mask=padding(side))


@pytest.mark.parametrize("side", [None, "right"])
@pytest.mark.parametrize("name", ["t5", "bart"])
def test_cross_attention_and_position_biases(name, side):
    inputs = {"attention_mask": padding(side), "decoder_attention_mask": padding(side, length=5)}
    inputs |= {"input_ids": tokens(), "decoder_input_ids": tokens(length=5, seed=1)}
    assert_matches_eager(name, padding(side, length=5), **inputs)


@pytest.mark.parametrize("side", [None, "left"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "mistral", *map(slow, ["gemma2", "gpt_oss", "t5", "bart", "llama4"])])
def test_generation(name, cache, side):
    """With 3 tokens the window fills while decoding; with 6 the prompt has passed it."""
    for length in (6,) if side else (3, 6):
        mask = padding(side, length=length)
        assert_generates_as_eager(name, tokens(length=length), attention_mask=mask, cache_implementation=cache)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_decoding_reads_each_kv_head_once(cache, calls):
    generate(tiny("llama"), tokens(), 2, cache_implementation=cache)
    assert calls[-1]["function"] == "attention_with_kvcache"
    generate(tiny("llama"), tokens(), 2, cache_implementation=cache, attention_mask=padding("left"))
    assert (calls[-1]["q"].shape, calls[-1]["k"].shape[2]) == ((2, 1, 2, 16), 1)  # K is not repeated for the group


@pytest.mark.parametrize("gpu", ["a100", slow("h100")])
@pytest.mark.parametrize("cache", ["DynamicCache", "StaticCache"])
def test_padded_decoding_splits_its_keys(cache, gpu, monkeypatch):
    """Two sequences with one KV head would otherwise take two blocks."""
    length, launches, run = 1024, [], Program.run

    def watched(program, entry, **options):
        launches.append((entry, options["grid"][0]))
        return run(program, entry, **options)

    def step(how):
        model, mask = tiny("llama", how, num_hidden_layers=1), padding("left", length=length + 1)
        size = {"max_cache_len": length + 8} if cache == "StaticCache" else {}
        filled = getattr(transformers, cache)(config=model.config, **size)
        filled.update(*torch.randn(2, 2, 1, length, 16), 0)
        with torch.no_grad():
            return model(tokens(length=1), attention_mask=mask, cache=filled).logits

    monkeypatch.setenv("FLASHGEN_DEVICE", f"emu:{gpu}")
    monkeypatch.setattr(Program, "run", watched)
    assert_close(*map(step, BOTH))
    (_, blocks), (last, _) = launches[-2:]
    assert blocks >= 16 and "combine" in last


@pytest.mark.parametrize("side", [None, "left"])
@pytest.mark.parametrize("cache", ["DynamicCache", "StaticCache"])
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_prompt_in_chunks(name, cache, side):
    model, mask = tiny(name), padding(side)
    cache = getattr(transformers, cache)(config=model.config, **{"max_cache_len": 12} if cache == "StaticCache" else {})
    with torch.no_grad():
        chunks = [
            model(tokens()[:, start:end], attention_mask=None if mask is None else mask[:, :end], cache=cache).logits
            for start, end in ((0, 2), (2, 4), (4, 9))
        ]
        assert_close(torch.cat(chunks, 1), tiny(name, "eager")(tokens(), attention_mask=mask).logits, mask)


@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize("use_cache, offsets", [(False, False), (False, True), (True, True)])
def test_packed_rows_run_as_a_ragged_batch(name, use_cache, offsets, calls):
    inputs, features = packed_inputs(return_flash_attn_kwargs=offsets, return_seq_idx=True)
    with torch.no_grad():
        assert_close(tiny(name)(**inputs, use_cache=use_cache).logits, logits_one_by_one(name, features))
    assert [(call["function"], call["max_seqlen_q"]) for call in calls] == [("attention_varlen", 7)] * 2


def test_several_packed_rows():
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 0], [1, 2, 3, 4, 5, 6, 7, 0, 1]])
    assert_matches_eager("llama", input_ids=tokens(), position_ids=positions, use_cache=False)


def test_offsets_beside_a_padding_mask():
    inputs, features = packed_inputs(return_flash_attn_kwargs=True)
    mask = padding("right", 1, sum(LENGTHS))
    with torch.no_grad():
        assert_close(tiny("llama")(**inputs, attention_mask=mask).logits, logits_one_by_one("llama", features), mask)


def test_a_decoder_as_an_encoder():
    assert_matches_eager("llama", input_ids=tokens(), is_causal=False)


def test_a_loaded_model_can_switch(calls):
    model = tiny("llama", "sdpa").requires_grad_(False)
    expected = model(tokens()).logits
    model.set_attn_implementation("fgen")
    assert_close(model(tokens()).logits, expected)
    assert len(calls) == 2


def test_autocast(calls):
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        ours, eager = (tiny("llama", how)(tokens()).logits.float() for how in BOTH)
    exact = tiny("llama", "eager")(tokens()).logits
    assert {call[name].dtype for call in calls for name in "qkv"} == {torch.bfloat16}
    assert (ours - exact).norm() <= 2 * (eager - exact).norm()


def test_training_follows_eager_loss():
    def losses(how):
        model = tiny("llama", how).train()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
        for _ in range(4):
            loss = model(tokens(), labels=tokens()).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.detach()

    ours, eager = (torch.stack(list(losses(how))) for how in BOTH)
    assert_close(ours, eager)
    assert ours[-1] < 0.8 * ours[0]


def gradients(model, **inputs):
    model.train()(**inputs).loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def test_sinks_get_their_gradient():
    ours, eager = (gradients(tiny("gpt_oss", how), input_ids=tokens(), labels=tokens()) for how in BOTH)
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-5)
    assert all(ours[f"model.layers.{layer}.self_attn.sinks"].abs().max() > 1e-3 for layer in range(2))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_packed_training(reentrant, calls):
    inputs, _ = packed_inputs()
    models = [tiny("llama", how) for how in BOTH]
    for model in models:
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(*(gradients(model, **inputs, use_cache=False) for model in models), rtol=1e-4, atol=1e-5)
    assert all(call["cu_seqlens_q"] is not None for call in calls)


@pytest.mark.slow
def test_t5_trains_with_its_position_bias_frozen():
    models = [tiny("t5", how) for how in BOTH]
    for model in models:
        for name, weight in model.named_parameters():
            weight.requires_grad_("relative_attention_bias" not in name)
    inputs = {"input_ids": tokens(), "attention_mask": padding("right"), "labels": tokens(length=5)}
    torch.testing.assert_close(*(gradients(model, **inputs) for model in models), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("prompts", [["The capital of France is"], ["Hello, my name is", "Once"]])
def test_distilgpt2(prompts):
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(prompts, return_tensors="pt", padding=True)
    ours, eager = (transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation=how) for how in BOTH)
    with torch.no_grad():
        assert_close(ours(**inputs).logits, eager(**inputs).logits, inputs["attention_mask"])
    assert torch.equal(*(generate(model, **inputs, new_tokens=4)[0] for model in (ours, eager)))
