"""The call path of kernels that use tensor maps and a tile counter."""

import numpy as np
import pytest

from flashgen import attention, load
from flashgen.errors import ArgumentError
from flashgen.problem import Problem
from tests.bench.exact import exact_attention
from tests.runtime.cases import assert_same, inputs
from tests.runtime.test_streams import misaligned
from tests.standin import on_standin
from tests.standin.arrays import capturing, install_doubles, new_stream, upload, using
from tests.standin.machine import contexts

SHAPE = (1, 5, 3, 16)  # three tiles
MARGIN = 130  # two of an H100's SMs are left, so a counter deals the tiles out
pytestmark = pytest.mark.usefixtures("unverified")


def hopper(device):
    problem = Problem(heads=3, seqlen_q=5, head_dim=16, causal=True)
    return load(problem, device=device, config={"family": "wgmma", "block_m": 64, "block_n": 32})


def assert_right(out, arrays):
    np.testing.assert_allclose(out, exact_attention(*arrays, 0), atol=4e-3)


def test_a_margin_changes_the_grid_and_not_the_result():
    kernel, arrays = hopper("emu:h100"), inputs(SHAPE)
    out = kernel(*arrays)
    assert_right(out, arrays)
    assert_same(kernel(*arrays, sm_margin=np.int64(MARGIN)), out)
    assert kernel.workspace_bytes(*arrays, sm_margin=MARGIN) == 0  # the device holds the counter


def test_other_families_ignore_a_margin():
    arrays = inputs()
    assert_same(attention(*arrays, device="emu:a100", sm_margin=106), attention(*arrays, device="emu:a100"))


@pytest.mark.parametrize("margin", [-1, 107, True, 1.0, "1", [1]])
def test_a_bad_margin_is_refused_even_after_a_good_one(margin):
    arrays = inputs()
    attention(*arrays, device="emu:a100", sm_margin=1)
    with pytest.raises(ArgumentError, match=r"sm_margin is .*(0 to 106|whole number)"):
        attention(*arrays, device="emu:a100", sm_margin=margin)


def test_host_views_of_any_stride_serve():
    q, k, v = inputs(SHAPE)
    views = q[:, ::-1], np.broadcast_to(k[:, :, :1], SHAPE), v[..., ::-1]
    assert_right(hopper("emu:h100")(*views, sm_margin=MARGIN), views)


@on_standin(gpu="h100")
def test_views_that_tma_cannot_address_are_staged():
    kernel, tensor, (q, k, v) = hopper("cuda:0"), install_doubles()["torch"], inputs(SHAPE)
    on_gpu = upload(tensor, (q, k, v, q))
    reversed_rows, one_head = (SHAPE, (0, -48, 16, 1), 4 * 48), (SHAPE, (0, 48, 0, 1))
    views, out = [on_gpu[0].view(*reversed_rows), on_gpu[1].view(*one_head), on_gpu[2]], on_gpu[3].view(*reversed_rows)
    kernel(*views, out=out, sm_margin=MARGIN)
    assert_right(out.read(), (q[:, ::-1], np.broadcast_to(k[:, :, :1], SHAPE), v))
    assert len(contexts()[0].launched) == 4

    # Any stride will do on an axis of one element, and a huge one on a longer axis is copied.
    assert kernel.workspace_bytes(on_gpu[0].view(SHAPE, (-(2**50), 48, 16, 1)), *on_gpu[1:3]) == 0
    assert kernel.workspace_bytes(on_gpu[0].view(SHAPE, (0, 2**39, 16, 1)), *on_gpu[1:3]) > 0


@pytest.mark.parametrize("library", ["torch", "cupy"])
@on_standin(gpu="h100")
def test_a_graph_finds_its_counter_zero_on_each_replay(library):
    kernel, kind = hopper("cuda:0"), install_doubles()[library]
    with using(new_stream()) as stream:
        arrays = upload(kind, inputs(SHAPE))
        with capturing(stream) as replay:
            out = kernel(*arrays, sm_margin=MARGIN)
        assert contexts()[0].last_grid == (2, 1, 1)
        for seed in (1, 2):
            for array, values in zip(arrays, inputs(SHAPE, seed=seed), strict=True):
                array.assign(values)
            replay()
            assert_right(out.read(), inputs(SHAPE, seed=seed))


@on_standin(gpu="h100")
def test_calls_on_two_streams_each_have_their_own_counter():
    kernel, tensor, streams = hopper("cuda:0"), install_doubles()["torch"], [new_stream(), new_stream()]
    outs = []
    for seed, stream in enumerate(streams):
        with using(stream):
            outs.append(kernel(*upload(tensor, inputs(SHAPE, seed=seed)), sm_margin=MARGIN))
    # Each stream runs up to its kernel before either kernel runs.
    for stream in streams:
        kernel_at = next(i for i, work in enumerate(stream.pending) if hasattr(work.action, "take_time"))
        stream.run_until(stream.done + kernel_at)
    for seed, stream in enumerate(streams):
        assert_right(outs[seed].read(stream), inputs(SHAPE, seed=seed))


@on_standin(gpu="h100")
def test_a_workspace_at_any_address_holds_the_copies():
    kernel, tensor = hopper("cuda:0"), install_doubles()["torch"]
    arrays = misaligned(tensor, inputs(SHAPE))
    size, out = kernel.workspace_bytes(*arrays, sm_margin=MARGIN), tensor.allocate(SHAPE, np.float16)
    workspace = tensor.allocate((size + 1,), np.uint8).view((size,), None, 1)
    with pytest.raises(ArgumentError, match=f"needs {size}"):
        kernel(*arrays, sm_margin=MARGIN, workspace=workspace.view((size - 1,), None))
    before = set(contexts()[0].allocations)
    tensor.new_empty, new_empty = None, tensor.new_empty
    kernel(*arrays, sm_margin=MARGIN, workspace=workspace, out=out)
    tensor.new_empty = new_empty
    assert contexts()[0].allocations <= before
    assert_right(out.read(), inputs(SHAPE))
