"""Fast paths, prepared calls and self-resetting counters on real hardware."""

import pytest

from flashgen import attention, prepare
from tests.gpu.test_pytorch import assert_right, pytestmark, randn, torch  # noqa: F401


def test_a_growing_cache_stays_right_once_it_has_a_fast_path():
    q, k, v = randn((2, 1024, 4, 64))
    for length in range(600, 640):
        arrays = q[:, length : length + 1], k[:, :length], v[:, :length]
        assert_right(attention(*arrays), *arrays)


def test_training_gives_the_same_bits_once_it_has_fast_paths():
    leaves = [tensor.requires_grad_() for tensor in randn()]
    steps = [torch.autograd.grad(attention(*leaves, deterministic=True), leaves, leaves[0]) for _ in range(80)]
    assert all(map(torch.equal, steps[0], steps[-1]))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_prepared_call_allocates_on_its_own_gpu_whichever_is_current():
    arrays = randn()
    call = prepare(attention, *arrays)
    with torch.cuda.device(1):
        out = call(*arrays)
    assert out.device == arrays[0].device
    assert_right(out, *arrays)


def test_graphs_replay_beside_each_other_and_beside_eager_calls():
    arrays = randn((4, 2048, 32, 64))  # more causal tiles than SMs, so on Hopper a counter hands them out
    half = torch.cuda.get_device_properties(0).multi_processor_count // 2  # so that two calls do run at once
    call = prepare(attention, *arrays, causal=True, sm_margin=half)
    expected, graphs, outs = call(*arrays), [torch.cuda.CUDAGraph() for _ in range(2)], []
    for graph in graphs:
        with torch.cuda.graph(graph):
            outs.append(call(*arrays))
    streams = [torch.cuda.Stream() for _ in graphs]
    for _ in range(20):
        for out in outs:
            out.zero_()
        torch.cuda.synchronize()
        for stream, graph in zip(streams, graphs, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        eager = call(*arrays)
        torch.cuda.synchronize()
        assert all(torch.equal(out, expected) for out in (*outs, eager))
