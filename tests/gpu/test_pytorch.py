"""PyTorch's CUDA tensors on real hardware: streams, graphs, threads, two GPUs, and sizes too large to emulate."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from flashgen import attention

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no GPU")]

SHAPE = (2, 300, 4, 64)
BUSY_CYCLES = 10**8  # long enough that a call on the wrong stream runs before its inputs exist


def randn(shape=SHAPE, dtype=torch.half, seed=0, device="cuda:0"):
    generator = torch.Generator(device).manual_seed(seed)
    return [torch.randn(shape, dtype=dtype, device=device, generator=generator) for _ in range(3)]


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def assert_right(out, q, k, v):
    """Against float64. The weights are rounded once, and so is the output, and each moves it by eps / 2 of p @ |v|."""
    weights = (torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double()) / q.shape[-1] ** 0.5).softmax(-1)
    exact, size = (torch.einsum("bhqk,bkhd->bqhd", weights, values.double()) for values in (v, v.abs()))
    unit = max(torch.finfo(q.dtype).eps, 1e-5)  # in fp32, the rounding of the scores counts for more
    assert ((out - exact).abs() <= 2 * unit * size).all()


def require_memory(gib):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info(0)[0] < gib * 2**30:
        pytest.skip(f"needs {gib} GiB of free GPU memory")


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float32])
def test_matches_float64(dtype):
    q, k, v = randn(dtype=dtype)
    assert_right(attention(q, k, v), q, k, v)


def test_a_misaligned_view_gives_the_same_bits():
    tensors = randn()
    out = misaligned(torch.empty_like(tensors[0]))
    assert torch.equal(attention(*map(misaligned, tensors), out=out), attention(*tensors))


@pytest.mark.parametrize("named", [False, True])
def test_a_side_stream_waits_for_late_inputs(named):
    tensors, current, other = randn(), torch.cuda.Stream(), torch.cuda.Stream()
    expected = attention(*map(misaligned, tensors))
    torch.cuda.synchronize()
    with torch.cuda.stream(current):
        torch.cuda._sleep(BUSY_CYCLES)
        out = attention(*map(misaligned, tensors), stream=other if named else None)
        litter = [misaligned(tensor).fill_(torch.nan) for tensor in tensors * 2]  # takes whatever was freed
    torch.cuda.synchronize()
    del litter
    assert torch.equal(out, expected)


@pytest.mark.parametrize("view", [torch.clone, misaligned])
def test_a_graph_replays_on_overwritten_inputs(view):
    shape = (60, *SHAPE[1:])  # more tiles than SMs, so a persistent kernel counts them
    tensors, graph = [view(tensor) for tensor in randn(shape)], torch.cuda.CUDAGraph()
    attention(*tensors, causal=True)
    with torch.cuda.graph(graph):
        results = attention(*tensors, causal=True, return_lse=True)
    for seed in (1, 2):
        for tensor, values in zip(tensors, randn(shape, seed=seed), strict=True):
            tensor.copy_(values)
        graph.replay()
        assert all(map(torch.equal, results, attention(*tensors, causal=True, return_lse=True)))


@pytest.mark.filterwarnings("ignore::flashgen.errors.FlashgenWarning")
def test_a_kernel_can_be_loaded_during_capture():
    tensors, graph = randn((1, 70, 1, 24)), torch.cuda.CUDAGraph()  # a head dim that no other test here loads
    with torch.cuda.graph(graph):
        out = attention(*tensors)
    graph.replay()
    assert_right(out, *tensors)


def test_causal_calls_on_two_streams_at_once_keep_their_tiles_apart():
    cases, streams = [randn((60, 515, 4, 64), seed=seed) for seed in range(2)], [torch.cuda.Stream() for _ in range(2)]
    expected, outs = [attention(*tensors, causal=True) for tensors in cases], []
    torch.cuda.synchronize()
    margin = torch.cuda.get_device_properties(0).multi_processor_count // 2  # room for both kernels
    for tensors, stream in zip(cases * 10, streams * 10, strict=True):
        with torch.cuda.stream(stream):
            outs.append(attention(*tensors, causal=True, sm_margin=margin))
    torch.cuda.synchronize()
    assert all(map(torch.equal, outs, expected * 10))


def test_broadcast_keys_give_the_same_bits():
    q, k, v = randn()
    k, v = (tensor[:1].expand(SHAPE) for tensor in (k, v))
    assert torch.equal(attention(q, k, v), attention(q, k.contiguous(), v.contiguous()))


def test_new_threads_can_make_warm_calls():
    cases = [randn(seed=seed) for seed in range(8)]
    expected = [attention(*tensors) for tensors in cases]
    with ThreadPoolExecutor(8) as pool:
        assert all(map(torch.equal, pool.map(lambda tensors: attention(*tensors), cases), expected))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_tensors_gpu_is_used_and_the_current_one_is_kept():
    tensors = randn(device="cuda:1")
    with torch.cuda.device(0):
        out = attention(*tensors)
        assert torch.cuda.current_device() == 0
    assert_right(out, *tensors)


def test_other_producers_get_a_dlpack_array():
    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    tensors, side = randn(), torch.cuda.Stream()
    for stream in (None, side):
        assert torch.equal(torch.from_dlpack(attention(*map(Foreign, tensors), stream=stream)), attention(*tensors))


def test_four_million_keys():
    require_memory(8)
    q = randn((1, 2048, 1, 128), torch.bfloat16)[0] * 4  # peaked, so that a wrong key shows in the output
    _, k, v = randn((1, 2**22, 1, 128), torch.bfloat16, seed=1)
    out = attention(q, k, v, causal=True)
    for row in (0, 1000, 2047):
        visible = 2**22 - 2047 + row
        assert_right(out[:, [row]], q[:, [row]], k[:, :visible], v[:, :visible])


@pytest.mark.parametrize("length", [33728, 65537])
def test_lengths_past_16_bits(length):
    q, k, v = randn((1, length, 1, 64), torch.float32)
    out = attention(q, k, v, causal=True)
    for row in (0, 32767, 32768, length - 1):
        assert_right(out[:, [row]], q[:, [row]], k[:, : row + 1], v[:, : row + 1])
    assert not attention(q, k, torch.zeros_like(v), causal=True).any()


@pytest.mark.parametrize("shape", [(1, 10, 65536, 16), (65536, 10, 1, 16)])
@pytest.mark.parametrize("dtype", [torch.half, torch.float32])
def test_more_heads_than_a_grids_second_axis_holds(shape, dtype):
    tensors = randn(shape, dtype)
    assert_right(attention(*tensors), *tensors)


def test_offsets_pass_32_bits():
    require_memory(10)
    tensors, buffer = randn((5, 1, 1, 64)), torch.empty(2**32 + 256, dtype=torch.half, device="cuda:0")
    *views, out = (buffer.as_strided((5, 1, 1, 64), (2**30, 64, 64, 1), 64 * index) for index in range(4))
    assert torch.equal(attention(*map(torch.Tensor.copy_, views, tensors), out=out), attention(*tensors))


@pytest.mark.parametrize("causal", [False, True])
def test_repeats_bit_for_bit_on_a_grid_larger_than_the_gpu(causal):
    tensors = randn((60, 515, 4, 64))
    first = attention(*tensors, causal=causal, return_lse=True)
    for _ in range(250):
        assert all(map(torch.equal, attention(*tensors, causal=causal, return_lse=True), first))
