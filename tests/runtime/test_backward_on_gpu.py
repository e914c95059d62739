"""`attention_backward` on the stand-in driver: each library's arrays, views, streams, graphs and warm-up."""

import dataclasses

import numpy as np
import pytest

import flashgen
from flashgen import attention_backward
from flashgen.errors import ArgumentError
from flashgen.runtime import DLPackArray
from tests.runtime import exact
from tests.runtime.cases import BACKWARD, EMULATED, SHAPE, assert_same, everything, exact_dense, saved
from tests.runtime.test_streams import misaligned
from tests.runtime.test_warmup import nothing_slow
from tests.standin import on_standin
from tests.standin.arrays import capturing, install_doubles, new_stream, read, upload, using
from tests.standin.machine import contexts


def assert_as_emulated(gradients, arrays, reader=read, **options):
    """These few keys are one block's, so the order of dQ's sums cannot differ."""
    expected = attention_backward(*arrays, device=EMULATED, **options)
    assert gradients.dsinks is None
    for actual, wanted in zip(gradients[:3], expected, strict=False):
        assert_same(reader(actual), wanted)


@pytest.mark.parametrize("library", ["torch", "cupy", "jax", "dlpack"])
@on_standin()
def test_each_librarys_arrays_are_used_in_place_and_on_a_given_stream(library):
    kind, arrays, side = install_doubles()[library], saved(), new_stream(gpu=1)
    gradients = flashgen.attention_backward(*upload(kind, arrays, gpu=1), stream=side.handle)
    assert {type(gradient) for gradient in gradients[:3]} == {DLPackArray if library == "dlpack" else kind}
    assert_as_emulated(gradients, arrays, (lambda array: array.read(side)) if library in ("torch", "cupy") else read)
    assert not contexts()[0].launched
    assert not [entry for entry in contexts()[1].launched if entry.startswith("copy")]


def stage_views():
    tensor, (_, q, k, v, out, lse) = install_doubles()["torch"], saved()
    ones = tensor.of(np.ones(1, np.float16)).view(SHAPE, (0, 0, 0, 0))  # as `.sum().backward()` gives
    transposed = tensor.of(np.ascontiguousarray(lse.T)).view(lse.shape, (1, 2, 4))
    dlse = tensor.of(np.float32([0.5, -2])).view(lse.shape, (0, 1, 0))
    gradients = attention_backward(ones, *misaligned(tensor, [q, k, v, out]), transposed, dlse=dlse)
    assert_as_emulated(gradients, [ones.read(), q, k, v, out, lse], dlse=dlse.read())


@on_standin()
def test_views_that_a_kernel_cannot_address_are_staged():
    stage_views()


@pytest.mark.slow
@on_standin(gpu="h100")
def test_hopper_stages_a_gradient_whose_rows_repeat():
    tensor, (dout, *arrays) = install_doubles()["torch"], saved()
    repeated = tensor.of(dout).view(SHAPE, (0, 0, 16, 1))
    gradients = attention_backward(repeated, *upload(tensor, arrays))
    exact.assert_close([*map(read, gradients[:3]), None], exact_dense(repeated.read(), None, *arrays[:3]))


@on_standin()
def test_sinks_of_another_type_and_odd_head_dims_on_the_gpu():
    tensor, (arrays, options) = install_doubles()["torch"], everything()
    on_gpu = {name: tensor.of(array) for name, array in arrays.items()}
    out, lse = flashgen.attention(**on_gpu, **options, return_lse=True)
    dout = exact.normal(*out.shape)
    gradients = attention_backward(tensor.of(dout), out=out, lse=lse, **on_gpu, **options)
    exact.assert_close(map(read, gradients), exact_dense(dout, None, **arrays, **options))


@on_standin()
def test_an_empty_call_sums_a_broadcast_gradient_for_the_sinks():
    tensor = install_doubles()["torch"]
    q, k, lse, sinks = upload(
        tensor, [*(np.ones(s, "f2") for s in (SHAPE, (2, 0, 2, 16))), np.ones((2, 2, 5), "f4"), np.ones(2, "f2")]
    )
    dlse = tensor.of(np.float32([0.5, -2])).view((2, 2, 5), (0, 1, 0))
    gradients = attention_backward(q, q, k, k, q, lse, sinks=sinks, dlse=dlse)
    assert gradients.dsinks.read().tolist() == [5, -20]
    assert not gradients.dq.read().any()


@pytest.mark.parametrize(("library", "deterministic"), [("torch", True), ("cupy", False)])
@on_standin()
def test_a_graph_replays_on_new_inputs(library, deterministic):
    """A replay finds the scratch as the last one left it, or poisoned."""
    with using(new_stream()) as stream:
        arrays = misaligned(install_doubles()[library], saved())
        with capturing(stream) as replay:
            gradients = attention_backward(*arrays, deterministic=deterministic)
        for seed in (1, 2):
            for array, values in zip(arrays, saved(seed), strict=True):
                array.assign(values)
            replay()
            assert_as_emulated(gradients, saved(seed))


@on_standin()
def test_a_workspace_is_all_the_scratch_that_a_call_needs():
    tensor, kernel = install_doubles()["torch"], flashgen.load(BACKWARD)
    arrays = upload(tensor, saved())
    size = kernel.workspace_bytes(*arrays)
    with pytest.raises(ArgumentError, match=f"the call needs {size}"):
        kernel(*arrays, workspace=tensor.allocate((size - 1,), np.uint8))
    workspace, before = tensor.allocate((size,), np.uint8), len(contexts()[0].allocations)
    allocate, made = tensor.new_empty, []
    tensor.new_empty = lambda like, size, dtype: made.append(size) or allocate(like, size, dtype=dtype)
    gradients = kernel(*arrays, workspace=workspace)
    assert (made, len(contexts()[0].allocations) - before) == ([SHAPE] * 3, 3)
    assert_as_emulated(gradients, saved())


@on_standin(idle=True)
def test_after_a_warm_up_no_call_does_anything_slow():
    tensor = install_doubles()["torch"]
    flashgen.warmup(dataclasses.replace(BACKWARD, seqlen_q=16, seqlen_k=16))
    with nothing_slow():
        for batch, rows, deterministic in ((2, 16, False), (1, 1, True), (2, 7, True)):
            q = tensor.allocate((batch, rows, 2, 17), np.float16).view((batch, rows, 2, 16), None, 1)
            lse = tensor.allocate((batch, 2, rows), np.float32)
            assert flashgen.attention_backward(q, q, q, q, q, lse, deterministic=deterministic).dq.shape == q.shape
