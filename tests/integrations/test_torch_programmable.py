"""Functions, block masks, dropout and the gradients of biases, under autograd and PyTorch's tracers."""

import functools
import math
import operator

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils.checkpoint import checkpoint

import flashgen
from flashgen import attention
from flashgen.errors import ArgumentError
from flashgen.integrations.torch import functions, ops
from flashgen.integrations.torch.recording import record_functions
from flashgen.runtime.programmable import expand
from tests.integrations.tensors import assert_equal
from tests.integrations.test_torch_compile import BACKENDS, compiled
from tests.spec import user_functions

BATCH, HEADS, QUERIES, KEYS, DIM = 2, 2, 5, 9, 8
GRID = user_functions.grid(BATCH, HEADS, QUERIES, KEYS, torch)


@pytest.fixture(autouse=True)
def _no_compiled_code():
    torch.compiler.reset()


def learned(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def qkv():
    return [learned(BATCH, rows, HEADS, DIM) for rows in (QUERIES, KEYS, KEYS)]


def exact(q, k, v, score_mod=None, mask_mod=None, mask=0, alibi_slopes=None):
    scores = torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double()) / DIM**0.5
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[..., None, None] * abs(GRID[2] + KEYS - QUERIES - GRID[3])
    scores = (score_mod(scores, *GRID) if score_mod else scores) + mask
    scores = scores.masked_fill(~mask_mod(*GRID), -torch.inf) if mask_mod else scores
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v.double()).to(q.dtype)


def results(function, inputs, **options):
    """The output, and the gradient of each input."""
    out = function(*inputs, **options)
    return out, *torch.autograd.grad(out, inputs, torch.linspace(-1, 1, out.numel()).view(out.shape).to(out))


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def gated(attend, q, k, v, gates, table, factor=0.5, reach=4):
    """It reads one tensor twice, one that is no leaf, and one that needs no gradient."""
    doubled, fixed = 2 * table, table.detach()

    def score_mod(score, b, h, q_idx, kv_idx):
        return factor * score + gates[q_idx] * gates[kv_idx] + doubled[h, q_idx - kv_idx] * fixed[h, kv_idx]

    return attend(q, k, v, score_mod=score_mod, mask_mod=lambda b, h, q, kv: (kv - q <= reach) & (gates[kv] < 9))


def gated_inputs(length=16):
    return [*qkv(), learned(length), learned(HEADS, length)]


def test_captured_tensors_get_gradients(calls):
    inputs = gated_inputs()
    assert_close(*(results(lambda *given, f=f: gated(f, *given), inputs) for f in (attention, exact)))
    assert [array.grad for array in calls[-1]["score_mod"].arrays].count(True) == 2
    assert not any(array.grad for array in calls[0]["score_mod"].arrays)


def test_a_backward_pass_sees_what_the_forward_pass_saw():
    inputs, table, factor = qkv(), np.linspace(-1, 1, 2 * KEYS, dtype=np.float32)[::-2], 0.5
    expected = results(exact, inputs, mask=0.5 * torch.tensor(table.copy()))

    def attend(*given):
        nonlocal factor
        out = attention(*given, score_mod=lambda score, b, h, q_idx, kv_idx: score + factor * table[kv_idx])
        table[:], factor = 0, 7.0
        return out

    assert_close(results(attend, inputs), expected)
    tensor = torch.ones(KEYS)
    out = attention(*inputs, score_mod=lambda score, b, h, q_idx, kv_idx: score + factor * tensor[kv_idx])
    tensor += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def biased(attend, **options):
    return lambda q, k, v, bias, slopes: attend(q, k, v, mask=bias, alibi_slopes=slopes, **options)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_bias_of_any_broadcast_shape_and_the_slopes_get_gradients(deterministic):
    shapes = (BATCH, HEADS, QUERIES, KEYS), (HEADS, QUERIES, KEYS), (BATCH, 1, QUERIES, KEYS), (QUERIES, 1)
    for shape, slopes in zip(shapes, ((HEADS,), (BATCH, HEADS), (1, HEADS), (HEADS,)), strict=True):
        inputs = [*qkv(), learned(*shape), learned(*slopes, dtype=torch.float64)]
        assert_close(results(biased(attention, deterministic=deterministic), inputs), results(biased(exact), inputs))


def test_gradients_are_computed_only_when_wanted():
    q, k, v = qkv()
    for wanted in (False, False), (True, False), (False, True):
        bias, slopes = (torch.zeros(size, requires_grad=on) for size, on in zip((KEYS, HEADS), wanted, strict=True))
        graph = make_fx(
            lambda *given: torch.autograd.grad(biased(attention)(*given).sum(), given[0]), tracing_mode="fake"
        )(q, k, v, bias, slopes).graph
        (node,) = (node for node in graph.nodes if "attention_backward" in str(node.target))
        given = dict(zip((argument.name for argument in node.target._schema.arguments), node.args, strict=False))
        assert (bool(given.get("bias_grad")), bool(given.get("alibi_grad"))) == wanted


def test_a_gradient_that_cannot_repeat_is_refused_unless_pytorch_only_warns(request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    inputs = gated_inputs()
    torch.use_deterministic_algorithms(True, warn_only=True)
    with pytest.warns(flashgen.FlashgenWarning, match="not deterministic, because the gradient of an array"):
        found = results(functools.partial(gated, attention), inputs)
    assert_close(found, results(functools.partial(gated, exact), inputs))
    for mode, asked in ("default", True), ("warn", True), ("error", False):
        torch.set_deterministic_debug_mode(mode)
        with pytest.raises(ArgumentError, match="no fixed order"):
            gated(functools.partial(attention, deterministic=asked), *inputs).sum().backward()


@pytest.mark.slow
def test_pytorchs_block_mask_brings_its_function():
    def mask_mod(b, h, q_idx, kv_idx):
        return kv_idx <= q_idx + 2

    inputs, block_mask = qkv(), create_block_mask(mask_mod, None, None, QUERIES, KEYS, "cpu", BLOCK_SIZE=2)
    expected = exact(*inputs, mask_mod=mask_mod)
    with torch.no_grad():
        for attend in attention, compiled(attention)[0]:
            assert_close(attend(*inputs, block_mask=block_mask), expected)
        with pytest.raises(ArgumentError, match="make a block mask for these lengths"):
            attention(inputs[0][:, 1:], *inputs[1:], block_mask=block_mask)
        with pytest.raises(ArgumentError, match="is a slice"):
            attention(*inputs, block_mask=block_mask[:, :, :1])


def dropped(q, k, v):
    return attention(q, k, v, dropout=0.5) * attention(q, k, v, dropout=0.5)


def seeded(function, inputs, seed=1):
    torch.manual_seed(seed)
    return results(function, inputs)


def test_dropout_follows_the_generator_and_survives_checkpointing():
    inputs = qkv()
    expected = seeded(dropped, inputs)
    assert not torch.equal(seeded(dropped, inputs, 2)[0], expected[0])
    assert not torch.equal(attention(*inputs, dropout=0.5), attention(*inputs, dropout=0.5))
    assert_equal(seeded(lambda *given: checkpoint(dropped, *given, use_reentrant=False), inputs), expected)
    torch.manual_seed(1)
    out = checkpoint(dropped, *inputs, use_reentrant=True)
    out.backward(torch.linspace(-1, 1, out.numel()).view(out.shape))
    assert_equal([out, *(tensor.grad for tensor in inputs)], expected)

    state = torch.get_rng_state()
    call = flashgen.prepare(attention, *inputs, dropout=0.5)
    attention(*inputs, dropout=0.0)
    assert torch.equal(torch.get_rng_state(), state)
    assert_equal(seeded(lambda *given: call(*given) * call(*given), inputs), expected)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_compiled_dropout_keeps_the_same_scores_in_both_passes(backend):
    def block(q, k, v):
        return checkpoint(lambda: attention(q, k, v, dropout=0.5), use_reentrant=False)

    (attend, graphs), inputs, outs = compiled(block, backend), qkv(), []
    for seed in 1, 1, 2:
        torch.manual_seed(seed)
        outs.append(attend(*inputs))
        (dv,) = torch.autograd.grad(outs[-1].sum(), inputs[2])
        assert_close((dv * inputs[2]).sum(), outs[-1].sum())  # the output is linear in V, for one kept set
    assert torch.equal(*outs[:2]) and not torch.equal(*outs[1:]) and graphs() == 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_functions_compile_into_one_graph(backend):
    def block(*given, reach):
        return gated(attention, *given, reach=reach)

    attend, _ = compiled(block, backend)
    for length, reach, stance in (16, 4, "default"), (12, 3, "fail_on_recompile"):
        inputs = gated_inputs(length)
        with torch.compiler.set_stance(stance):
            assert_close(results(attend, inputs, reach=reach), results(block, inputs, reach=reach), 1e-6)


@pytest.mark.slow
def test_a_compiled_function_is_never_stale():
    def score_mod(score, b, h, q_idx, kv_idx):
        return score + factor * table[kv_idx]

    inputs = [tensor.detach() for tensor in qkv()]
    attend = torch.compile(lambda: attention(*inputs, score_mod=score_mod), backend="aot_eager")
    for factor, table in (0.5, torch.randn(KEYS)), (2.0, torch.randn(KEYS)), (2.0, np.float32(range(KEYS))):
        assert_close(attend(), exact(*inputs, mask=factor * torch.as_tensor(table)))


@pytest.mark.slow
def test_a_function_that_cannot_be_recorded_breaks_the_graph_and_is_still_right():
    def block(attend, q, k, v, table):
        def score_mod(score, b, h, q_idx, kv_idx):
            return score + abs(abs(table[kv_idx])) * torch.ones((), device=h.device)

        return 2 * attend(q, k, v, score_mod=score_mod)

    inputs, attend = [*qkv(), learned(KEYS)], torch.compile(functools.partial(block, attention), backend="aot_eager")
    assert_close(results(attend, inputs), results(functools.partial(block, exact), inputs))
    for wrong in lambda b, h, q_idx, kv_idx: q_idx > 0 and kv_idx > 0, lambda b, h, q_idx, kv_idx: math.tanh(h) > 0:
        with pytest.raises(ArgumentError, match=r"test_torch_programmable\.py.*(branches on|a Python number)"):
            torch.compile(attention, backend="eager")(*inputs[:3], mask_mod=wrong)


EVERY_FUNCTION = {"score_mod": user_functions.score_mods(torch), "mask_mod": user_functions.masks(torch)}
TABLE = torch.arange(1, 65)


def mixed_operands(score, b, h, q_idx, kv_idx):
    """A tensor is on each side of each operator, and methods are called on both kinds of value."""
    one, total = TABLE[2:3], score.to(score.dtype).where(q_idx.to(TABLE.device) > 0, TABLE[1:][h])
    for name in "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift lt le gt ge eq ne".split():  # noqa: SIM905
        total = total + getattr(operator, name)(one, kv_idx) - getattr(operator, name)(q_idx, one)
        total = total + getattr(operator, name)(3, kv_idx) - getattr(operator, name)(q_idx, TABLE.shape[0] // 16)
    total += abs(-h).float() * TABLE.to(h.device)[b]
    return one.where(b == 0, total).clamp(min=-1.5) + torch.ones_like(total, dtype=total.dtype)


EVERY_FUNCTION["score_mod"]["mixed_operands"] = mixed_operands
QUICK = "graph_spatial", "top_tiles"


@pytest.mark.parametrize(
    ("field", "name"),
    [
        pytest.param(field, name, marks=() if name in QUICK else pytest.mark.slow)
        for field, some in EVERY_FUNCTION.items()
        for name in some
    ],
)
def test_a_recording_gives_the_graph_of_the_function(field, name):
    given = {"q": torch.zeros(1), field: EVERY_FUNCTION[field][name]}
    recorded = torch.compile(record_functions, backend="eager", fullgraph=True, dynamic=True)(given)
    found, _ = functions.with_graphs(dict.fromkeys(EVERY_FUNCTION) | functions.with_lists(recorded))
    expected = expand(given)
    assert found.pop(field) == expected.pop(field)
    torch.testing.assert_close({key: found[key] for key in expected}, expected, rtol=0, atol=0)


def shifted(table):
    return {"score_mod": lambda score, b, h, q_idx, kv_idx: score + table[b, q_idx] * kv_idx}


@pytest.mark.slow
def test_packed_sequences_count_queries_from_their_last_key():
    def packed(q, k, v, table):
        offsets = [0, QUERIES, 2 * QUERIES], [0, KEYS, 2 * KEYS]
        rows = (tensor.flatten(0, 1) for tensor in (q, k, v))
        return flashgen.attention_varlen(*rows, *offsets, **shifted(table)).view(q.shape)

    inputs = [*qkv(), learned(BATCH, KEYS)]
    expected = results(lambda q, k, v, table: exact(q, k, v, **shifted(table[:, KEYS - QUERIES :])), inputs)
    for attend in packed, torch.compile(packed, backend="aot_eager", fullgraph=True):
        assert_close(results(attend, inputs), expected)


@pytest.mark.slow
def test_so_does_a_cache_that_a_compiled_step_appends_to():
    def step(k_cache, v_cache):
        new = {"k": k[:, -QUERIES:], "v": v[:, -QUERIES:], "cache_seqlens": KEYS - QUERIES}
        return flashgen.attention_with_kvcache(q, k_cache, v_cache, **new, **shifted(table))

    (q, k, v), table = (tensor.detach() for tensor in qkv()), torch.randn(BATCH, KEYS)
    for attend in step, torch.compile(step, backend="aot_eager", fullgraph=True):
        caches = [tensor.index_fill(1, torch.arange(KEYS - QUERIES, KEYS), 0) for tensor in (k, v)]
        assert_close(attend(*caches), exact(q, k, v, **shifted(table[:, KEYS - QUERIES :])))
        assert_equal(caches, (k, v))


@pytest.mark.slow
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_gradient_has_its_inputs_dtype(deterministic):
    inputs = [*(tensor.detach().half().requires_grad_() for tensor in qkv()), learned(KEYS, dtype=torch.half)]
    inputs.append(learned(HEADS, dtype=torch.half))
    found = results(biased(attention, deterministic=deterministic), inputs)
    assert_close(found, results(biased(exact), inputs), 1e-2)


@pytest.mark.slow
def test_an_exported_program_holds_the_functions(tmp_path):
    class Block(torch.nn.Module):
        def forward(self, *given):
            return gated(attention, *given)

    inputs, others = gated_inputs(), gated_inputs()
    torch.export.save(torch.export.export(Block(), tuple(inputs)), tmp_path / "block.pt2")
    assert_close(results(torch.export.load(tmp_path / "block.pt2").module(), others), results(Block(), others), 1e-6)


def test_other_tracers_see_the_functions_as_one_op():
    inputs = gated_inputs()

    def step(*given):
        return results(lambda *given: gated(attention, *given), given)

    graph, others = make_fx(step, tracing_mode="fake")(*inputs), gated_inputs()
    assert_close(graph(*others), step(*others), 1e-6)


@pytest.mark.slow
def test_a_compiled_backward_call_returns_the_gradient_of_a_bias():
    with torch.no_grad():
        inputs, options = qkv(), {"mask": torch.randn(QUERIES, KEYS), "alibi_slopes": torch.rand(HEADS)}
        out, lse = attention(*inputs, **options, return_lse=True)

        def gradients():
            found = flashgen.attention_backward(out, *inputs, out, lse, **options, bias_grad=True, alibi_grad=True)
            return found.dq, found.dbias, found.dalibi_slopes

        assert_close(compiled(gradients)[0](), gradients(), 1e-6)


@pytest.mark.slow
def test_opcheck():
    q, k, v, *captured = gated_inputs()
    given = gated(lambda *_, **options: expand({"q": q, "k": k, "v": v, **options}), q, k, v, *captured)
    arguments = functions.with_lists(functions.with_text(given))
    op, names = ops.PROGRAMMABLE_OPS["attention"]
    arguments["score_arrays"] = [one.detach().requires_grad_(one.requires_grad) for one in arguments["score_arrays"]]
    outcomes = torch.library.opcheck(op, (), {name: arguments[name] for name in names if name in arguments})
    assert set(outcomes.values()) == {"SUCCESS"}
