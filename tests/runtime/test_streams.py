"""Stream order, lifetimes and graph capture on the stand-in driver, and proof that it catches their faults."""

import os
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings.driver import CUstream

from flashgen import attention
from flashgen.devices import open_device
from flashgen.errors import ArgumentError, DeviceError, FlashgenWarning, KernelError
from flashgen.runtime import dispatch, execution, selection
from flashgen.runtime.arrays.libraries import CuPy, PyTorch
from flashgen.runtime.options import stream_handle
from tests.runtime.cases import SHAPE, assert_same, emulated, inputs
from tests.standin import on_standin
from tests.standin.arrays import Producer, capturing, install_doubles, new_stream, read, upload, using
from tests.standin.machine import Refusal, contexts


def misaligned(kind, arrays):
    """Views that the call must stage through scratch."""
    return [kind.allocate((array.size + 1,), array.dtype).view(array.shape, None, 1).assign(array) for array in arrays]


def call_on_the_current_stream(library):
    with using(new_stream()):
        out = attention(*misaligned(install_doubles()[library], inputs()))
        assert out.block.stream.pending  # the call waited for nothing
        assert_same(out.read(), emulated(*inputs()))


def call_on_another_stream(library):
    """The inputs are still being filled when the call is made, and are dropped as soon as it returns."""
    side = new_stream()
    with using(new_stream()):
        out = attention(*misaligned(install_doubles()[library], inputs()), stream=side.handle)
        assert bool(side.pending) == (library != "jax")
        assert_same(out.read(side) if library in ("torch", "cupy") else read(out), emulated(*inputs()))


def replay_on_new_inputs(library):
    """The first call of the process is the captured one, so it loads its kernels during the capture."""
    kind, stream = install_doubles()[library], new_stream()
    with using(stream):
        arrays = misaligned(kind, inputs())
        options = {"out": kind.allocate(SHAPE, np.float16), "stream": stream.handle} if kind is Producer else {}
        with capturing(stream) as replay:
            out = attention(*arrays, **options)
        for seed in (1, 2):
            for array, values in zip(arrays, inputs(seed=seed), strict=True):
                array.assign(values)
            contexts()[0].finish()
            replay()
            assert_same(out.read(stream), emulated(*inputs(seed=seed)))


@pytest.mark.parametrize("library", ["torch", "cupy"])
@on_standin()
def test_the_librarys_current_stream_is_used(library):
    call_on_the_current_stream(library)


@pytest.mark.parametrize("library", ["torch", "cupy", "jax", "dlpack"])
@on_standin()
def test_a_given_stream_waits_for_the_inputs_and_keeps_them_alive(library):
    call_on_another_stream(library)


@pytest.mark.parametrize("library", ["torch", "cupy", "dlpack"])
@on_standin()
def test_a_graph_replays_on_new_inputs(library):
    replay_on_new_inputs(library)


@on_standin()
def test_a_stream_that_is_not_current_can_be_captured():
    tensor, side = install_doubles()["torch"], new_stream()
    arrays = misaligned(tensor, inputs())
    with capturing(side) as replay:
        out = attention(*arrays, stream=side.handle)
    contexts()[0].finish()
    replay()
    assert_same(out.read(side), emulated(*inputs()))


@on_standin()
def test_arrays_are_let_go_once_their_stream_is_done():
    tensor, side = install_doubles()["torch"], new_stream()
    q, k, v = upload(tensor, inputs())
    attention(q, k, v, stream=side.handle)
    held = weakref.ref(q)
    del q
    attention(k, k, v)
    assert held()
    side.synchronize()
    attention(k, k, v)
    assert not held()


@on_standin(verify=True)
def test_the_first_check_gives_way_to_a_capture(tmp_path):
    os.environ["FLASHGEN_CACHE"] = str(tmp_path)
    with using(new_stream()) as stream:
        arrays = upload(install_doubles()["torch"], inputs())
        with pytest.warns(FlashgenWarning, match="being captured"), capturing(stream):
            attention(*arrays)
    assert contexts()[0].launched == ["attention_forward"]


@on_standin()
def test_the_call_after_a_capture_chooses_its_kernel_again():
    choose, asked = selection.choose, []

    def spy(*arguments, capturing):
        asked.append(capturing)
        return choose(*arguments, capturing=capturing)

    selection.choose = spy
    with using(new_stream()) as stream:
        arrays = upload(install_doubles()["torch"], inputs())
        with capturing(stream):
            attention(*arrays)
        attention(*arrays)
        attention(*arrays)
    assert asked == [True, False]


@on_standin(pools=False)
def test_what_cannot_be_captured_is_refused_and_the_capture_survives():
    kinds, stream = install_doubles(), new_stream()
    with using(stream):
        calls = {
            "host arrays cannot be used": inputs(),
            "JAX arrays cannot be used": upload(kinds["jax"], inputs()),
            "pass out=": upload(Producer, inputs()),
            "pass workspace=": misaligned(kinds["cupy"], inputs()),
        }
        with capturing(stream):
            for message, arrays in calls.items():
                with pytest.raises((ArgumentError, DeviceError), match=message):
                    attention(*arrays, stream=stream.handle)


@on_standin()
def test_a_stream_of_another_gpu_is_refused():
    with pytest.raises(DeviceError, match="stream of the GPU that holds the arrays"):
        attention(*upload(install_doubles()["torch"], inputs()), stream=new_stream(gpu=1).handle)


@pytest.mark.parametrize(
    "stream",
    [
        2**40,
        np.int64(2**40),
        CUstream(2**40),
        SimpleNamespace(cuda_stream=2**40),
        SimpleNamespace(ptr=2**40),
        SimpleNamespace(native_handle=2**40),
        SimpleNamespace(__cuda_stream__=(0, 2**40)),
        SimpleNamespace(__cuda_stream__=lambda: (0, 2**40)),
    ],
)
def test_each_kind_of_stream_gives_its_handle(stream):
    assert stream_handle(stream) == 2**40


@pytest.mark.parametrize("scenario", [call_on_the_current_stream, replay_on_new_inputs])
@on_standin()
def test_a_planted_launch_on_the_default_stream_fails(scenario):
    PyTorch.current_stream = lambda library, gpu: 0
    with pytest.raises((AssertionError, Refusal), match=r"not equal|ILLEGAL_ADDRESS"):
        scenario("torch")


@on_standin()
def test_a_planted_missing_wait_fails():
    type(open_device("cuda:0").record(0)).precede = lambda event, stream: None
    with pytest.raises(AssertionError, match="not equal"):
        call_on_another_stream("torch")


@on_standin()
def test_a_planted_launch_on_the_wrong_gpu_fails():
    dispatch.open_gpu = lambda gpu: open_device("cuda:0")
    attention(*upload(install_doubles()["torch"], inputs(), gpu=1))
    with pytest.raises(KernelError, match="ILLEGAL_ADDRESS"):
        open_device("cuda:0").synchronize()


@pytest.mark.parametrize("library", ["torch", "dlpack"])
@on_standin()
def test_a_planted_early_free_fails(library):
    execution._hold = lambda device, stream, arrays: None
    with pytest.raises(Refusal, match="ILLEGAL_ADDRESS"):
        call_on_another_stream(library)


@on_standin()
def test_planted_scratch_that_a_graph_does_not_own_fails():
    CuPy.pools_for_graphs = True
    with pytest.raises(Refusal, match="ILLEGAL_ADDRESS"):
        replay_on_new_inputs("cupy")
