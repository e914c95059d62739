"""Gradients on real hardware: beside PyTorch's own attention, on side streams, compiled, and in CUDA graphs."""

import pytest

import flashgen
from tests.gpu.test_pytorch import BUSY_CYCLES, SHAPE, misaligned, pytestmark, randn, torch  # noqa: F401


def leaves(*arguments, **options):
    return [tensor.requires_grad_() for tensor in randn(*arguments, **options)]


def gradients(attend, tensors, dout, **options):
    return torch.autograd.grad(attend(*tensors, **options), tensors, dout)


def repeatable(q, k, v):
    return flashgen.attention(q, k, v, causal=True, deterministic=True)


def sdpa(q, k, v, causal):
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True).transpose(1, 2)


# test_integrations.py has the gradients of head dims 128 and 256, with and without a causal mask.
CLASSES = (torch.half, 64), (torch.bfloat16, 72), (torch.float32, 64)


@pytest.mark.parametrize(
    ("dtype", "head_dim", "causal"),
    [(torch.bfloat16, 128, True), *((*pair, causal) for pair in CLASSES for causal in (False, True))],
)
def test_gradients_are_as_near_float64_as_pytorchs_own(dtype, head_dim, causal, unchecked):
    """Both round the weights and the results. PyTorch may fall back on fp32 arithmetic, which rounds only the results,
    so one more unit of the largest value is allowed."""
    q, dout, _ = leaves((2, 1000, 8, head_dim), dtype)
    tensors = [q, *leaves((2, 1000, 2, head_dim), dtype, seed=1)[:2]]
    exact = gradients(sdpa, [tensor.double() for tensor in tensors], dout.double(), causal=causal)
    ours, theirs = (gradients(attend, tensors, dout, causal=causal) for attend in (flashgen.attention, sdpa))
    unit = max(torch.finfo(dtype).eps, 1e-5)  # in fp32, the rounding of the scores counts for more
    for actual, peer, wanted in zip(ours, theirs, exact, strict=True):
        assert (actual - wanted).abs().max() <= 2 * (peer - wanted).abs().max() + unit * wanted.abs().max()


def test_deterministic_gradients_repeat_on_a_grid_larger_than_the_gpu():
    tensors, dout = leaves((16, 2051, 4, 64)), randn((16, 2051, 4, 64), seed=1)[0]
    first = gradients(repeatable, tensors, dout)
    torch.use_deterministic_algorithms(True)
    try:
        for _ in range(50):
            assert all(map(torch.equal, gradients(flashgen.attention, tensors, dout, causal=True), first))
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_sums_gradient_and_a_misaligned_one_give_the_same_bits():
    tensors = leaves()
    ones = torch.ones_like(tensors[0])
    expected = gradients(repeatable, tensors, ones)
    assert all(map(torch.equal, torch.autograd.grad(repeatable(*tensors).sum(), tensors), expected))
    assert all(map(torch.equal, gradients(repeatable, tensors, misaligned(ones)), expected))


def test_the_backward_pass_waits_for_a_late_gradient_on_a_side_stream():
    dout = randn(seed=1)[0]
    expected = gradients(repeatable, leaves(), dout)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        tensors = leaves()
        out = repeatable(*tensors)
        torch.cuda._sleep(BUSY_CYCLES)
        actual = torch.autograd.grad(out, tensors, dout.clone())
    torch.cuda.synchronize()
    assert all(map(torch.equal, actual, expected))


def assert_follows_new_inputs(step):
    for seed in (1, 2, 3):
        tensors, dout = leaves(seed=seed), randn(seed=10 + seed)[0]
        assert all(map(torch.equal, step(tensors, dout), gradients(repeatable, tensors, dout)))


def test_a_captured_step_replays_on_overwritten_inputs():
    gradients(repeatable, leaves(), randn()[0])
    static, dout, graph = leaves(), randn()[0], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = gradients(repeatable, static, dout)

    def replay(tensors, new_dout):
        for tensor, values in zip([*static, dout], [*tensors, new_dout], strict=True):
            tensor.detach().copy_(values.detach())
        graph.replay()
        return results

    assert_follows_new_inputs(replay)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_step_gives_the_same_bits(mode):
    torch.compiler.reset()
    attend = torch.compile(repeatable, fullgraph=True, mode=mode)
    assert_follows_new_inputs(lambda tensors, dout: gradients(attend, tensors, dout))


def test_autocast_takes_float32_parameters_and_sinks_on_the_host():
    tensors, sinks = leaves(dtype=torch.float32), torch.zeros(SHAPE[2], requires_grad=True)
    with torch.autocast("cuda", torch.half):
        out = flashgen.attention(*tensors, sinks=sinks)
    out.sum().backward()
    assert torch.equal(out, flashgen.attention(*(tensor.half() for tensor in tensors), sinks=sinks))
    assert (tensors[0].grad.dtype, sinks.grad.device.type) == (torch.float32, "cpu")
    assert sinks.grad.isfinite().all() and sinks.grad.any()
