"""Tiny random Transformers models, and a comparison of flashgen's attention with eager attention in them."""

import torch
import transformers

VOCABULARY = 50
WINDOW = 4
BOTH = "fgen", "eager"

# One head dim and one group size, so that the models share their kernels.
_COMMON = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "initializer_range": 0.2}
_DECODER = {**_SIZES, "num_hidden_layers": 2, "num_key_value_heads": 1, "head_dim": 16}
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
_NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_MODELS = {
    "llama": ("LlamaForCausalLM", _DECODER),
    "mistral": ("MistralForCausalLM", {**_DECODER, "sliding_window": WINDOW}),
    "diffllama": ("DiffLlamaForCausalLM", {**_DECODER, "num_key_value_heads": 2}),
    "gemma2": (
        "Gemma2ForCausalLM",
        {**_DECODER, "sliding_window": WINDOW, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 9},
    ),
    "gpt_oss": ("GptOssForCausalLM", {**_DECODER, **_EXPERTS, "sliding_window": WINDOW}),
    "llama4": ("Llama4ForCausalLM", {**_DECODER, **_EXPERTS, "intermediate_size_mlp": 32, "attention_chunk_size": 4}),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0},
    ),
    "bert": ("BertForMaskedLM", {**_SIZES, **_NO_DROPOUT, "num_hidden_layers": 2}),
    "modernbert": (
        "ModernBertForMaskedLM",
        {**_SIZES, "num_hidden_layers": 2, "local_attention": WINDOW, "cls_token_id": 1, "sep_token_id": 2},
    ),
    "bart": (
        "BartForConditionalGeneration",
        {"d_model": 32, "init_std": 0.2, "forced_eos_token_id": None}
        | {
            f"{side}_{key}": size
            for side in ("encoder", "decoder")
            for key, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
        },
    ),
    "bloom": ("BloomForCausalLM", {"hidden_size": 32, "n_head": 2, "n_layer": 2, "initializer_range": 0.2}),
    "gpt_neo": (
        "GPTNeoForCausalLM",
        {"hidden_size": 32, "num_heads": 2, "num_layers": 2, "attention_types": [[["global", "local"], 1]]},
    ),
    "git": (
        "GitForCausalLM",
        {**_SIZES, "num_hidden_layers": 1, "vision_config": {**_SIZES, "num_hidden_layers": 1, "image_size": 32}},
    ),
    "mpt": ("MptForCausalLM", {"d_model": 32, "n_heads": 2, "n_layers": 2, "initializer_range": 0.2}),
}


def tiny(name, attn_implementation="fgen", **changes):
    """The same weights each time."""
    class_name, settings = _MODELS[name]
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(**_COMMON | settings | changes, attn_implementation=attn_implementation)
    config.decoder_start_token_id = 1
    torch.manual_seed(0)
    return model_class(config).eval()


def tokens(batch=2, length=9, seed=0):
    return torch.randint(3, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(seed))


def padding(side, batch=2, length=9):
    """The last row has three pads."""
    if side is None:
        return None
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[-1, slice(3) if side == "left" else slice(-3, None)] = 0
    return mask


def assert_close(actual, expected, real=None):
    """To fp32 rounding, on the tokens that `real` marks. Eager attention's outputs for padding are arbitrary."""
    assert actual.isfinite().all()
    chosen = slice(None) if real is None else real.bool()
    torch.testing.assert_close(actual[chosen], expected[chosen], rtol=1e-4, atol=1e-4)


def assert_matches_eager(name, real=None, **inputs):
    with torch.no_grad():
        assert_close(tiny(name)(**inputs).logits, tiny(name, "eager")(**inputs).logits, real)


def generate(model, input_ids, new_tokens=3, **options):
    """The greedy tokens, and each step's logits."""
    result = model.generate(
        input_ids,
        max_new_tokens=new_tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return result.sequences, torch.stack(result.logits)


def generate_batch(model, prompts, new_tokens=3, **settings):
    """The greedy tokens of each prompt, and their log probabilities. Long prompts come in chunks, beside decodes."""
    settings = {"num_blocks": 12, "page_size": 4, "max_batch_tokens": 8, "return_logprobs": True} | settings
    greedy = transformers.GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1)
    results = model.generate_batch(prompts, greedy, transformers.ContinuousBatchingConfig(**settings)).values()
    assert [result.error for result in results] == [None] * len(prompts)
    return [result.generated_tokens for result in results], torch.tensor([result.logprobs for result in results])


def assert_batches_as_eager(name, device="cpu", new_tokens=3, **settings):
    """Eager attention takes each prompt alone. The last prompt starts with a page of the first."""
    first, second = tokens(length=10).tolist()
    prompts = [first, second[:3], first[:5] + second[:2]]
    ours, our_logprobs = generate_batch(tiny(name).to(device), prompts, new_tokens, **settings)
    for prompt, generated, logprobs in zip(prompts, ours, our_logprobs, strict=True):
        expected, logits = generate(tiny(name, "eager"), torch.tensor([prompt]), new_tokens)
        assert prompt + generated == expected[0].tolist()
        assert_close(logprobs, logits[:, 0].log_softmax(-1).amax(-1))


def assert_generates_as_eager(name, input_ids, **options):
    (ours, our_logits), (eager, eager_logits) = (generate(tiny(name, how), input_ids, **options) for how in BOTH)
    assert_close(our_logits, eager_logits)
    assert torch.equal(ours, eager)
