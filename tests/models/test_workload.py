"""Lengths, precision, tensor parallelism and the user's overrides."""

import pytest

from flashgen.errors import ArgumentError
from flashgen.models import workload
from tests.models.configs import DEEPSEEK, GEMMA_3, GEMMA_4, LLAMA, T5, WHISPER, config, problems, said


def fields(found, *names):
    return [tuple(getattr(problem, name) for name in names) for problem in found]


def lengths(found):
    return fields(found, "seqlen_q", "seqlen_k")


@pytest.mark.parametrize(
    ("context", "keys"), [(131072, [512, 2048, 8192, 32768]), (4096, [512, 2048, 4096]), (77, [77])]
)
def test_the_default_lengths_stop_at_the_models_context(read, context, keys):
    found = problems(read(LLAMA | {"max_position_embeddings": context}))
    assert lengths(found) == [*((each, each) for each in keys), *((1, each) for each in keys)]


def test_inputs_of_one_size_are_tuned_at_that_size(read):
    assert fields(problems(read(GEMMA_3))[-1:], "seqlen_q", "head_dim", "causal") == [(4096, 72, False)]
    assert lengths(problems(read(WHISPER))) == [(1500, 1500), (448, 448), (1, 448), (448, 1500), (1, 1500)]


def test_length_options(read):
    model = read(LLAMA)
    assert lengths(problems(model, seqlen_q=256, seqlen_k=9000)) == [(256, 9000), (1, 9000)]
    assert lengths(problems(model, seqlen_k=9000)) == [(9000, 9000), (1, 9000)]
    assert lengths(problems(model, kvcache=True, seqlen_q=4)) == [(4, 512), (4, 2048), (4, 8192)]
    assert lengths(problems(model, kvcache=False, seqlen_q=4)) == [(4, 4)]


def test_each_serving_option_reaches_the_phases_that_can_take_it(read):
    def found(file, **chosen):
        return fields(problems(read(file), seqlen_q=64, **chosen), "varlen", "kvcache", "page_size", "mask")

    assert found(LLAMA, page_size=16, mask="bool") == [(False, False, None, "bool"), (False, True, 16, None)]
    assert found(LLAMA, page_size=16, varlen=True) == [
        (True, False, 16, None),
        (False, True, 16, None),
        (True, False, 16, None),
    ]
    assert found(T5, varlen=True) == [
        *[(False, False, None, "bias")] * 3,
        (True, False, None, None),
        (False, True, None, None),
    ]
    assert fields(problems(read(LLAMA), seqlen_q=64, causal="top_left"), "causal") == [("top_left",), (True,)]


def test_backward_takes_the_prefill_shapes_and_leaves_out_what_has_no_gradients(read):
    found = problems(read(DEEPSEEK), seqlen_q=64, backward=True, varlen=True)
    assert fields(found, "backward", "varlen", "kvcache", "head_dim", "value_dim") == [(True, True, False, 192, 128)]
    work = workload(read(GEMMA_4 | {"global_head_dim": 512}), [{"seqlen_q": 64, "backward": True}], has_bf16=True)
    assert fields(work.problems, "head_dim", "window") == [(256, (1023, 0)), (512, None)]


def test_a_learned_bias_is_dense_and_gets_its_gradient(read):
    found = problems(read(T5), seqlen_q=64, backward=True, dropout=0.1)
    assert set(fields(found, "mask", "dense_mask", "bias_grad", "dropout")) == {
        ("bias", True, True, 0.1),
        (None, False, False, 0.1),
    }
    assert not any(problem.dense_mask for problem in problems(read(T5), seqlen_q=64) if problem.seqlen_q == 1)


def test_a_function_reaches_prefill_and_decoding(read):
    found = problems(read(LLAMA), seqlen_q=64, mask_mod=lambda b, h, q_idx, kv_idx: q_idx - kv_idx < 9, dropout=0.1)
    assert [(bool(problem.mask_mod), problem.dropout) for problem in found] == [(True, 0.1), (True, 0)]


def test_overrides_correct_the_language_model_and_leave_towers_alone(read):
    found = problems(read(GEMMA_3), seqlen_q=64, kvcache=False, heads=12, head_dim=96, window=(31, 0), batch=3)
    assert fields(found, "batch", "heads", "kv_heads", "value_dim", "window") == [
        (3, 12, 4, 96, (31, 0)),
        (3, 12, 4, 96, None),
        (3, 16, 16, 72, None),
    ]
    assert fields(problems(read(DEEPSEEK), seqlen_q=64, heads=16), "heads", "kv_heads") == [(16, 16), (16, 1)]
    assert fields(problems(read(LLAMA), seqlen_q=64, causal=False), "causal", "kvcache") == [(False, False)]


@pytest.mark.parametrize(
    ("keys", "chosen", "has_bf16", "dtype", "words"),
    [
        ({"torch_dtype": "float16"}, {}, True, "fp16", None),
        ({"dtype": "float32"}, {}, True, "fp32", "no tensor cores"),
        ({}, {}, False, "fp16", "no bf16"),
        ({}, {"dtype": "bf16"}, False, "bf16", None),
        ({"torch_dtype": None}, {}, True, "bf16", "names no dtype"),
        ({"torch_dtype": "float8_e4m3fn"}, {}, True, "bf16", "names no dtype"),
    ],
)
def test_dtype(read, keys, chosen, has_bf16, dtype, words):
    work = workload(read(LLAMA | keys), [chosen], has_bf16=has_bf16)
    assert {problem.dtype for problem in work.problems} == {dtype}
    assert said(work, words) if words else not said(work, "dtype")


@pytest.mark.parametrize(("ways", "heads"), [(2, (16, 4)), (8, (4, 1)), (16, (2, 1))])
def test_tensor_parallelism_divides_the_heads_and_copies_too_few_kv_heads(read, ways, heads):
    work = workload(read(LLAMA), [{}], has_bf16=True, tensor_parallel=ways)
    assert set(fields(work.problems, "heads", "kv_heads")) == {heads}
    assert said(work, "holds a copy") == (ways == 16)


def test_tensor_parallelism_keeps_the_latent_head_and_a_tower_that_it_cannot_divide(read):
    assert fields(problems(read(DEEPSEEK), 8, seqlen_q=64), "heads", "kv_heads") == [(16, 16), (16, 1)]
    file = GEMMA_3 | {"text_config": config("gemma3_text", 24, 6, 512)}
    assert set(fields(problems(read(file), 3), "heads", "kv_heads")) == {(8, 2), (16, 16)}


@pytest.mark.parametrize(
    ("file", "ways", "chosen", "words"),
    [
        (LLAMA, 3, {}, "3 does not divide the model's 32 heads: use one of 1, 2, 4, 8, 16, 32"),
        (config("qwen2", 28, 4, 3584), 7, {}, "7 does not divide the model's 4 KV heads"),
        ({"model_type": "bert"}, 1, {"kvcache": True}, "does not decode"),
        (LLAMA, 1, {"kvcache": True, "varlen": True}, "leave one out"),
        (LLAMA, 1, {"backward": True, "page_size": 16}, "leave out --backward"),
        (LLAMA, 1, {"backward": True, "head_dim": 576}, "every layer's head dim is over 512"),
    ],
)
def test_refusals(read, file, ways, chosen, words):
    with pytest.raises(ArgumentError, match=words):
        problems(read(file), ways, **chosen)
