"""Score and mask functions, block masks, dropout and bias gradients on real hardware, and in CUDA graphs."""

import numpy as np
import pytest

import flashgen
from flashgen.spec.dropout import keep_mask, keep_scale
from tests.gpu.test_integrations import DEVICE, pytestmark, torch, waits_forbidden  # noqa: F401

pytest.importorskip("torch", minversion="2.9")

from torch.nn.attention import flex_attention as pytorch

from flashgen.integrations import flex
from flashgen.integrations.sdpa import scaled_dot_product_attention as sdpa
from tests.integrations.flex_reference import dense_attention

BATCH, HEADS, LENGTH, DIM = 2, 4, 1000, 128
P = 0.1


def tensors(seed=0, length=LENGTH):
    """Q, K, V and dO."""
    generator = torch.Generator(DEVICE).manual_seed(seed)
    return list(torch.randn(4, BATCH, HEADS, length, DIM, dtype=torch.half, device=DEVICE, generator=generator))


def with_gradients(attend, inputs, dout):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = attend(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, dout.to(out.dtype))]


def assert_as_near_float64_as_plain_pytorch(actual, plain, inputs, dout):
    """Plain PyTorch sums a table's gradient in fp32, so one more unit of the largest value is allowed."""
    exact = with_gradients(plain, [tensor.double() for tensor in inputs], dout)
    for ours, peer, wanted in zip(actual, with_gradients(plain, inputs, dout), exact, strict=True):
        assert (ours - wanted).abs().max() <= 2 * (peer - wanted).abs().max() + 2**-10 * wanted.abs().max()


def documents(length):
    return torch.arange(LENGTH, device=DEVICE) // length


def causal_within(ids):
    return lambda b, h, q_idx, kv_idx: (ids[q_idx] == ids[kv_idx]) & (q_idx >= kv_idx)


def relative(table):
    return lambda score, b, h, q_idx, kv_idx: score + table[h, (q_idx - kv_idx) // 16 % 32]


def captured(step):
    """Returns the graph of a step that has run once, and the step's results."""
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    return graph, results


@pytest.mark.parametrize("module", [flex, pytorch], ids=["our block mask", "pytorch's"])
def test_functions_and_a_block_mask_in_both_passes(module, unchecked):
    *inputs, dout = tensors()
    inputs.append(torch.linspace(-2, 2, HEADS * 32, device=DEVICE).view(HEADS, 32))
    mask_mod = causal_within(documents(300))
    mask = module.create_block_mask(mask_mod, None, None, LENGTH, LENGTH, DEVICE)
    actual = with_gradients(lambda q, k, v, table: flex.flex_attention(q, k, v, relative(table), mask), inputs, dout)
    assert_as_near_float64_as_plain_pytorch(
        actual, lambda q, k, v, table: dense_attention(q, k, v, relative(table), mask_mod)[0], inputs, dout
    )


def test_a_block_mask_is_built_and_used_without_waiting(unchecked):
    (q, k, v, _), first, second = tensors(), documents(300), documents(411)

    def step(ids):
        mask = flex.create_block_mask(causal_within(ids), None, None, LENGTH, LENGTH, DEVICE)
        return mask, flex.flex_attention(q, k, v, block_mask=mask)

    step(first)
    with waits_forbidden():
        mask, out = step(second)
    assert torch.equal(
        mask.to_dense(), pytorch.create_block_mask(mask.mask_mod, 1, 1, LENGTH, LENGTH, DEVICE).to_dense()
    )
    torch.testing.assert_close(out, dense_attention(q, k, v, None, mask.mask_mod)[0], rtol=0.01, atol=0.01)


@pytest.mark.parametrize("lists", [False, True], ids=["mask_mod", "block_mask"])
def test_a_replay_reads_the_captured_arrays_again(lists, unchecked):
    *inputs, dout = tensors()
    ids = documents(300)
    mask_mod = causal_within(ids)

    def attend(q, k, v):
        if lists:
            return flex.flex_attention(q, k, v, None, flex.create_block_mask(mask_mod, 1, 1, LENGTH, LENGTH, DEVICE))
        return flashgen.attention(q, k, v, layout="bhsd", mask_mod=mask_mod)

    graph, results = captured(lambda: with_gradients(attend, inputs, dout))
    for length in 77, LENGTH, 411:
        ids.copy_(documents(length))
        graph.replay()
        assert_as_near_float64_as_plain_pytorch(
            results, lambda *x: dense_attention(*x, None, mask_mod)[0], inputs, dout
        )


def dropping(keep):
    return lambda q, k, v: ((q @ k.mT / DIM**0.5).softmax(-1) * keep * keep_scale(P)) @ v


def test_a_replay_drops_what_the_seed_in_memory_picks(unchecked):
    *inputs, dout = tensors()
    seed = torch.zeros(1, dtype=torch.int64, device=DEVICE)

    def attend(q, k, v):
        return flashgen.attention(q, k, v, layout="bhsd", dropout=P, seed=seed)

    graph, results = captured(lambda: with_gradients(attend, inputs, dout))
    for value in 1, -(2**40):
        seed.fill_(value)
        graph.replay()
        keep = torch.from_numpy(keep_mask(value, P, *np.ogrid[:BATCH, :HEADS, :LENGTH, :LENGTH])).to(DEVICE)
        assert_as_near_float64_as_plain_pytorch(results, dropping(keep), inputs, dout)


@pytest.mark.parametrize("how", ["graph", "reduce-overhead"])
def test_each_replay_draws_a_new_seed_for_both_passes(how, unchecked):
    """With the identity as V, the output shows which weights were kept."""
    q, k, v, dout = tensors(length=DIM)
    inputs = q / 4, k, torch.eye(DIM).to(v).expand_as(v).contiguous()

    def attend(q, k, v):
        return sdpa(q, k, v, dropout_p=P)

    if how == "graph":
        graph, results = captured(lambda: with_gradients(attend, inputs, dout))
    else:
        torch.compiler.reset()
        compiled = torch.compile(attend, fullgraph=True, mode=how)
    kept = []
    for step in range(6):
        if step in (3, 5):
            torch.manual_seed(1)
        if how == "graph":
            graph.replay()
        else:
            results = with_gradients(compiled, inputs, dout)
        kept.append(results[0] != 0)
        assert_as_near_float64_as_plain_pytorch(results, dropping(kept[-1]), inputs, dout)
    assert torch.equal(kept[3], kept[5]) and not any(map(torch.equal, kept, kept[1:]))
    assert abs(kept[0].float().mean() - (1 - P)) < 0.005


@pytest.mark.parametrize("batch", [1, BATCH])
def test_a_dense_bias_gets_its_gradient(batch, unchecked):
    *inputs, dout = tensors()
    inputs.append(torch.randn(batch, HEADS, LENGTH, LENGTH, dtype=torch.half, device=DEVICE))

    def plain(q, k, v, bias):
        return dense_attention(q, k, v, lambda score, *indices: score + bias)[0]

    assert_as_near_float64_as_plain_pytorch(with_gradients(sdpa, inputs, dout), plain, inputs, dout)
