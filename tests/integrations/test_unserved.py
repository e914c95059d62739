"""Every row of the docs' table of what is not served raises an error that names it, wherever the row says.

The rows of the hosts in ELSEWHERE are tested with those hosts.
"""

from pathlib import Path

import pytest
import torch
import transformers
from torch.autograd import forward_ad

import flashgen
from flashgen.integrations import flash_attn as fa
from flashgen.integrations import flex
from flashgen.integrations.sdpa import scaled_dot_product_attention as sdpa
from flashgen.integrations.transformers import NAME, register
from flashgen.integrations.transformers_batching import UPDATE
from tests.integrations.models import tiny, tokens

register()

PAGE = Path(__file__).parents[2] / "docs" / "unserved.md"
OFFSETS = torch.tensor([0, 2], dtype=torch.int32)
ZERO = OFFSETS[:1]


class Layer(torch.nn.Module):
    """Of a model whose source file this one stands for."""


def eager_attention_forward(module, query, key, value, attention_mask, sinks=None, sliding_window=None, **kwargs):
    raise NotImplementedError(sinks, sliding_window)


def in_a_layer(q, k, v, mask=None, **keywords):
    return transformers.AttentionInterface()[NAME](Layer(), q, k, v, mask, **keywords)


FUNCTIONS = {
    "flashgen": flashgen.attention,
    "Flex": flex.flex_attention,
    "SDPA": sdpa,
    "flash-attn": fa.flash_attn_func,
    "Transformers": in_a_layer,
}


def ones(*shape, dtype=torch.float32, learned=False):
    return torch.ones(shape or (2, 2, 2, 16)).to(dtype).requires_grad_(learned)


def call(tensor=None, *args, **options):
    """Of the function for that place, with the tensor as Q, K and V."""
    return lambda where: FUNCTIONS[where](*[ones() if tensor is None else tensor] * 3, *args, **options)


def cached(tensor=None, **options):
    functions = {"flashgen": flashgen.attention_with_kvcache, "flash-attn": fa.flash_attn_with_kvcache}
    return lambda where: functions[where](*[ones() if tensor is None else tensor] * 3, **options)


def paged(where):
    tensors = ones(2, 2, 16, learned=True), ones(), ones(), OFFSETS, OFFSETS
    if where == "flashgen":
        return flashgen.attention_varlen(*tensors, block_table=ZERO[None])
    return fa.flash_attn_varlen_func(*tensors, 2, 2, block_table=ZERO[None])


def double_backward(_):
    q = ones(learned=True)
    torch.autograd.grad(flashgen.attention(q, q, q).sum(), q, create_graph=True)[0].sum().backward()


def forward_mode(_):
    with forward_ad.dual_level():
        flashgen.attention(forward_ad.make_dual(ones(), ones()), ones(), ones())


def continuous_batching(_):
    tiny("bloom").init_continuous_batching(transformers.GenerationConfig(max_new_tokens=1, eos_token_id=2))


LEARNED = ones(learned=True)
KEYWORDS = "head_mask", "alibi_slopes", "block_indices", "block_table", "k_cache", "v_cache"
# For each row: a word of the message, and the call that draws it.
CASES = {
    "double backward": {"double backward": double_backward},
    "forward-mode derivatives": {"forward-mode": forward_mode},
    "gradients through `torch.func`": {
        "torch.func": lambda _: torch.func.grad(lambda q: flashgen.attention(q, q, q).sum())(ones())
    },
    "`torch.vmap`": {"torch.vmap": lambda where: torch.vmap(lambda q: call(q)(where))(ones()[None])},
    "gradients of a call with `k_cache`": {"k_cache": cached(LEARNED)},
    "gradients of a call with `block_table`": {"block_table": paged},
    "gradients in FP8": {"FP8": call(ones(dtype=torch.float8_e4m3fn, learned=True))},
    "gradients at a head dim over 512": {"512": call(ones(2, 2, 2, 520, learned=True))},
    "`out=` under autograd": {"out=": call(LEARNED, out=ones())},
    "`stream=` under autograd or tracing": {"stream=": call(LEARNED, stream=0)},
    "`workspace=` under autograd or tracing": {"workspace=": call(LEARNED, workspace=ones(8, dtype=torch.uint8))},
    "float64": {"float64": call(ones(dtype=torch.float64))},
    "a head dim over 576, or a value dim over 512": {
        "head_dim is 584": call(ones(2, 2, 2, 584)),
        "value_dim .* is 520": call(ones(2, 2, 2, 520)),
    },
    "a nested tensor": {
        "nested": lambda _: sdpa(*[torch.nested.nested_tensor([ones(2, 2, 16)], layout=torch.jagged)] * 3)
    },
    "`max_scores`": {"max_scores": call(return_aux=flex.AuxRequest(max_scores=True))},
    "`cache_leftpad` on a cache that is head-major, or cut along its length": {
        "cache_leftpad": cached(ones().transpose(1, 2), cache_leftpad=OFFSETS),
        "cache_leftpad needs": cached(ones(2, 3, 2, 16)[:, :2], cache_leftpad=OFFSETS),
    },
    "`output_attentions`": {"output_attentions": lambda _: tiny("llama")(tokens(), output_attentions=True)},
    ", ".join(f"`{name}`" for name in KEYWORDS): {name: call(**{name: ones(2)}) for name in KEYWORDS},
    "any other keyword that the model's eager attention reads, such as per-token `sinks`": {
        "sinks": call(sinks=ones(2, 2, 2, 1)),
        "sliding_window": call(sliding_window=2),
    },
    "`sliding_window` with no mask, from a layer whose eager attention is not known": {
        "sliding_window comes with no mask": lambda _: transformers.AttentionInterface()[NAME](
            torch.nn.Module(), ones(), ones(), ones(), None, sliding_window=2
        )
    },
    "`cu_seq_lens_q` with cached keys, or across two lengths": {
        "cu_seq_lens_q": lambda _: in_a_layer(
            ones(2, 2, 1, 16), ones(), ones(), ones(2, 1, 1, 2), cu_seq_lens_q=OFFSETS, cu_seq_lens_k=OFFSETS
        )
    },
    "`cu_seq_lens_q` with no mask, in a causal layer of text": {
        "cu_seq_lens_q comes with no mask": lambda _: transformers.AttentionInterface()[NAME](
            tiny("llama").model.layers[0].self_attn, ones(), ones(), ones(), None, cu_seq_lens_q=OFFSETS
        )
    },
    "`cu_seq_lens_q` in the decoder of an encoder-decoder model": {
        "an encoder and its decoder": lambda _: tiny("bart").model.decoder(
            tokens(1, 2), cu_seq_lens_q=OFFSETS, cu_seq_lens_k=OFFSETS
        )
    },
    "continuous batching in a model with its own attention, masks or biases": {
        "continuous batching cannot use": continuous_batching,
        "a mask, a bias or keys of its own": call(None, ones(2, 1, 2, 2), read_index=[]),
    },
    "decoding in place in a layer that changes its cached K or V, as in DiffLlama": {
        "cannot decode in place": call(
            None, None, read_index=[], block_table=ones(), **{UPDATE: (None, ones(), ones())}
        )
    },
}
ELSEWHERE = "FlashAttention-3", "flash-attn's private passes", "JAX", "vLLM"
TABLE = [line.split(" | ") for line in PAGE.read_text().splitlines() if "|" in line][2:]
ROWS = [row for row in TABLE if row[0][2:] not in ELSEWHERE]


def test_the_table_has_a_row_for_each_case():
    assert [what for _, what, _ in ROWS] == list(CASES)


@pytest.mark.filterwarnings("ignore:.*no effect on bloom")
@pytest.mark.parametrize("places, what", [(places[2:], what) for places, what, _ in ROWS])
def test_row(places, what):
    for where in FUNCTIONS if places == "all" else places.split(", "):
        for word, attempt in CASES[what].items():
            with pytest.raises(ValueError, match=word):
                attempt(where)


def test_a_2d_mask_that_bypasses_the_model_is_not_guessed_at():
    with pytest.raises(ValueError, match=r"attention_mask is torch.bool of shape \(2, 2\)"):
        in_a_layer(ones(), ones(), ones(), ones(2, 2, dtype=torch.bool))


@pytest.mark.parametrize(
    "message, attempt",
    [
        ("window_size is None", lambda: call(window_size=None)("flash-attn")),
        ("window_size is 3", lambda: call(window_size=3)("flash-attn")),
        ("attn_mask is a list", lambda: call(attn_mask=[True])("SDPA")),
        ("on the device meta", lambda: call(ones().to("meta"))("SDPA")),
        ("and k has", lambda: fa.flash_attn_func(ones(1, 1, 2, 16), ones(), ones())),
        ("and v is float16", lambda: fa.flash_attn_func(ones(2, 1, 2, 16), ones(), ones().half())),
    ],
)
def test_a_mistake_is_named_in_the_callers_words(message, attempt):
    with pytest.raises(ValueError, match=message):
        attempt()


def test_the_functions_are_in_the_package_too():
    assert flashgen.integrations.scaled_dot_product_attention is sdpa
    assert all(getattr(flashgen.integrations, name) is getattr(fa, name) for name in fa.__all__ if name != "install")
    assert not hasattr(flashgen.integrations, "flash_attn_triton")
