"""Arrays on the host, copied to the emulator and back."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

from flashgen import attention
from flashgen.devices import open_device
from flashgen.errors import ArgumentError, DeviceMemoryError
from flashgen.runtime import DLPackArray, selection
from flashgen.runtime.arrays import library_of
from tests.runtime.cases import EMULATED, SHAPE, assert_same, emulated, inputs

pytestmark = pytest.mark.usefixtures("unverified")


class Foreign:
    """An array that only speaks DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def as_tensor(array):
    return torch.from_numpy(array.astype(np.float32)).to(getattr(torch, array.dtype.name))


@pytest.mark.parametrize(
    ("dtype", "head_dim", "tolerance"),
    [(np.float16, 16, 2e-3), (np.float16, 11, 2e-3), (ml_dtypes.bfloat16, 16, 2e-2), (np.float32, 16, 1e-5)],
)
def test_matches_pytorch(dtype, head_dim, tolerance):
    arrays = inputs((*SHAPE[:3], head_dim), dtype)
    out, lse = emulated(*arrays, return_lse=True)

    q, k, v = (as_tensor(array).double().transpose(1, 2) for array in arrays)
    scores = q @ k.mT / head_dim**0.5
    assert (out.dtype, lse.dtype) == (dtype, np.float32)
    np.testing.assert_allclose(out.astype(np.float64), (scores.softmax(-1) @ v).transpose(1, 2), atol=tolerance)
    np.testing.assert_allclose(lse, scores.logsumexp(-1), atol=tolerance)


def test_the_other_layout_gives_the_same_values():
    q, k, v = inputs()
    out, lse = emulated(*(array.swapaxes(1, 2) for array in (q, k, v)), layout="bhsd", return_lse=True)
    expected, expected_lse = emulated(q, k, v, return_lse=True)
    assert_same(out.swapaxes(1, 2), expected)
    assert_same(lse, expected_lse)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scale", [2, np.float16(2), np.uint8(2)])
def test_a_scale_may_be_any_real_number(scale):
    q, k, v = inputs()
    assert_same(emulated(q, k, v, scale=scale), emulated(8 * q, k, v))


def in_a_record(array):
    records = np.zeros(array.shape, [("flag", np.uint8), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


VIEWS = {
    "reversed": lambda array: array[::-1, ::-1, :, ::-1].copy()[::-1, ::-1, :, ::-1],
    "fortran": np.asfortranarray,
    "every other": lambda array: array.repeat(2, -1)[..., ::2],
    "big-endian": lambda array: array.astype(">f2"),
    "unaligned": in_a_record,
}


@pytest.mark.parametrize("view", VIEWS)
def test_any_numpy_view_is_read_and_written(view):
    arrays = inputs()
    views = [VIEWS[view](array) for array in arrays]
    for array in views:
        array.flags.writeable = False
    out = VIEWS[view](np.zeros(SHAPE, np.float16))
    assert emulated(*views, out=out) is out
    assert_same(out.astype(np.float16), emulated(*arrays))


def test_out_may_be_a_slice_of_the_buffer_that_holds_the_inputs():
    packed = np.stack([*inputs(), np.zeros(SHAPE, np.float16)], axis=2)
    q, k, v, out = np.moveaxis(packed, 2, 0)
    emulated(q, k, v, out=out)
    assert_same(out, emulated(*inputs()))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_cpu_tensors_come_back_as_tensors(dtype):
    arrays = inputs(dtype=dtype)
    tensors = [as_tensor(array).mT.contiguous().mT for array in arrays]
    for actual, expected in zip(emulated(*tensors, return_lse=True), emulated(*arrays, return_lse=True), strict=True):
        torch.testing.assert_close(actual, as_tensor(expected), rtol=0, atol=0)


def test_parameters_are_served_while_gradients_are_off():
    arrays = inputs()
    parameters = [torch.nn.Parameter(as_tensor(array)) for array in arrays]
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_same(emulated(*parameters, out=torch.empty(SHAPE, dtype=torch.half)).numpy(), emulated(*arrays))


def test_autograd_notices_that_out_was_overwritten():
    out = torch.ones(SHAPE, dtype=torch.half)
    loss = (torch.ones(SHAPE, dtype=torch.half, requires_grad=True) * out).sum()
    emulated(*map(as_tensor, inputs()), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
def test_fake_cuda_tensors_are_placed_and_then_refused():
    with FakeTensorMode():
        q = torch.empty(SHAPE, dtype=torch.bfloat16, device="cuda:1")
        library = library_of("q", q)
        lse, _ = library.empty(q, (2, 2, 5), "float32", open_device(EMULATED), 0)
        assert library.gpu("q", q) == 1
        assert (lse.shape, lse.dtype, lse.device) == ((2, 2, 5), torch.float32, q.device)
        with pytest.raises(ArgumentError, match="fake"):
            library.describe_tensor("q", q, 1, 0)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_other_producers_get_a_dlpack_array(dtype):
    arrays = inputs(dtype=dtype)
    out, lse = emulated(*(Foreign(as_tensor(array)) for array in arrays), return_lse=True)
    expected, expected_lse = emulated(*arrays, return_lse=True)
    assert isinstance(out, DLPackArray)
    assert (out.shape, out.dtype) == (SHAPE, np.dtype(dtype).name)
    assert torch.equal(torch.from_dlpack(out), as_tensor(expected))
    assert_same(np.from_dlpack(lse), expected_lse)


def test_a_dlpack_result_lives_as_long_as_its_consumer():
    result = emulated(*map(Foreign, inputs()))
    alive, tensor = weakref.ref(result), torch.from_dlpack(result)
    del result
    gc.collect()
    assert_same(tensor.numpy(), emulated(*inputs()))
    assert alive()
    del tensor
    assert not alive()


@pytest.mark.parametrize("convert", [np.asarray, as_tensor])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("batch", "seqlen_q", "seqlen_k"), [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_calls_need_no_kernel(monkeypatch, convert, causal, batch, seqlen_q, seqlen_k):
    monkeypatch.delattr(selection, "choose")
    q, k = (convert(np.ones((batch, length, 2, 7), np.float16)) for length in (seqlen_q, seqlen_k))
    out, lse = emulated(q, k, k, causal=causal, return_lse=True)
    assert_same(np.asarray(out), np.zeros(q.shape, np.float16))
    assert_same(np.asarray(lse), np.full((batch, 2, seqlen_q), -np.inf, np.float32))


def test_a_problem_too_large_for_the_device_leaves_nothing_allocated():
    memory = open_device(EMULATED).memory
    before = memory.used
    huge = np.broadcast_to(np.float16(0), (2**13, 2**10, 2**7, 16))
    with pytest.raises(DeviceMemoryError, match="smaller"):
        emulated(huge, huge, huge)
    emulated(*inputs())
    assert memory.used == before


def test_the_environment_names_the_device(monkeypatch):
    monkeypatch.setenv("FLASHGEN_DEVICE", EMULATED)
    assert_same(attention(*inputs()), emulated(*inputs()))


def test_threads_get_their_own_results():
    cases = [inputs(seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda arrays: emulated(*arrays), cases))
    for arrays, result in zip(cases, results, strict=True):
        assert_same(result, emulated(*arrays))
