"""GPU arrays of each library, used in place on the stand-in driver."""

import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from flashgen import attention, load
from flashgen.cache import Cache
from flashgen.checking import stored_verdict
from flashgen.devices import open_device
from flashgen.errors import ArgumentError, DeviceMemoryError, FlashgenWarning
from flashgen.runtime import DLPackArray, selection
from tests.runtime.cases import EMULATED, PROBLEM, SHAPE, assert_same, emulated, inputs
from tests.standin import on_standin
from tests.standin.arrays import Producer, install_doubles, read, upload
from tests.standin.machine import THREAD, contexts

LIBRARIES = ["torch", "cupy", "jax", "dlpack"]


@pytest.mark.parametrize("library", LIBRARIES)
@on_standin()
def test_results_are_of_the_callers_type(library):
    kind = install_doubles()[library]
    for dtype in (np.float16, ml_dtypes.bfloat16):
        arrays = inputs(dtype=dtype)
        results = attention(*upload(kind, arrays), return_lse=True)
        for result, expected in zip(results, emulated(*arrays, return_lse=True), strict=True):
            assert type(result) is (DLPackArray if library == "dlpack" else kind)
            assert_same(read(result), expected)
    assert contexts()[0].launched == ["attention_forward"] * 2


@pytest.mark.parametrize("library", LIBRARIES)
@on_standin()
def test_the_arrays_gpu_is_used_and_the_current_one_is_kept(library):
    THREAD.contexts.append(contexts()[0])
    out = attention(*upload(install_doubles()[library], inputs(), gpu=1), device="cuda")
    assert_same(read(out), emulated(*inputs()))
    assert [contexts()[0]] == THREAD.contexts
    assert not contexts()[0].launched


@on_standin()
def test_threads_with_no_context_can_make_warm_calls():
    tensor = install_doubles()["torch"]
    attention(*upload(tensor, inputs()))

    def work(seed):
        out = attention(*upload(tensor, inputs(seed=seed), gpu=seed % 2))
        assert not THREAD.contexts
        return out.read()

    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, range(6)))
    for seed, result in enumerate(results):
        assert_same(result, emulated(*inputs(seed=seed)))


@on_standin()
def test_host_arrays_visit_the_gpu():
    arrays = inputs((*SHAPE[:3], 11))
    assert_same(attention(*arrays), emulated(*arrays))
    contexts()[0].finish()
    assert contexts()[0].memory.peak > contexts()[0].memory.used == 0


@on_standin(verify=True)
def test_the_first_check_runs_in_a_process_of_its_own(tmp_path):
    os.environ["FLASHGEN_CACHE"] = str(tmp_path)
    warnings.simplefilter("error", FlashgenWarning)  # which is what a check that could not start gives
    arrays = upload(install_doubles()["torch"], inputs(), gpu=1)
    out = attention(*arrays)
    assert contexts()[1].launched == ["attention_forward"]
    device, cache = open_device("cuda:1"), Cache()
    assert stored_verdict(cache, device, selection.choose(PROBLEM, device, cache).binary).passed
    assert np.isfinite(out.read()).all()


# For each view of SHAPE: its strides, its offset, and whether the kernel needs a copy of it.
VIEWS = {
    "one element into its buffer": ((160, 32, 16, 1), 1, True),
    "cut from a wider head": ((170, 34, 17, 1), 0, True),
    "columns apart": ((320, 64, 32, 2), 0, True),
    "columns reversed": ((160, 32, 16, -1), 15, True),
    "heads outermost": ((80, 16, 160, 1), 8, False),
    "rows reversed": ((160, -32, 16, 1), 128, False),
}


@pytest.mark.parametrize("library", ["torch", "cupy", "dlpack"])
@on_standin()
def test_views_are_copied_only_where_needed_and_never_misread(library):
    kind, arrays, launched = install_doubles()[library], inputs(), contexts()[0].launched
    expected = emulated(*arrays)
    for steps, offset, staged in VIEWS.values():
        buffers = upload(kind, np.full((4, 700), np.nan, np.float16))
        *views, out = (buffer.view(SHAPE, steps, offset) for buffer in buffers)
        launched.clear()
        assert attention(*map(kind.assign, views, arrays), out=out) is out
        assert_same(out.read(), expected)
        assert np.count_nonzero(~np.isnan(buffers[-1].read())) == expected.size
        assert launched.count("copy_16") == 4 * staged


@on_standin()
def test_padded_heads_and_fp32_views_are_staged():
    tensor = install_doubles()["torch"]
    odd = inputs((*SHAPE[:3], 11))
    # The strides are aligned, but what follows each row is not zero and is not the output's.
    wide = upload(tensor, np.full((4, *SHAPE), np.nan, np.float16))
    *views, out = (array.view(odd[0].shape, array.steps) for array in wide)
    attention(*map(tensor.assign, views, odd), out=out)
    assert_same(out.read(), emulated(*odd))
    assert np.isnan(wide[-1].read()[..., 11:]).all()

    arrays = inputs(dtype=np.float32)
    views = [tensor.allocate((640,), np.float32).view(SHAPE, (320, 64, 32, 2)).assign(array) for array in arrays]
    assert_same(attention(*views).read(), emulated(*arrays))
    assert "copy_32" in contexts()[0].launched


@on_standin()
def test_strides_that_are_never_stepped_or_are_zero_need_no_copy():
    tensor, (q, k, v) = install_doubles()["torch"], inputs((1, 5, 4, 16))
    shared = [tensor.of(array[:, :, :1]).view(q.shape, (3, 16, 0, 1)) for array in (k, v)]
    out = attention(tensor.of(q).view(q.shape, (7, 64, 16, 1)), *shared)
    assert_same(out.read(), emulated(q, *(array[:, :, :1].repeat(4, 2) for array in (k, v))))
    assert contexts()[0].launched == ["attention_forward"]


@pytest.mark.parametrize("offset", [0, 1])
@on_standin()
def test_offsets_pass_32_bits(offset):
    tensor, shape = install_doubles()["torch"], (5, 1, 1, 16)
    arrays = inputs(shape)
    buffers = [tensor.allocate((2**32 + 32,), np.float16) for _ in range(4)]
    *views, out = (buffer.view(shape, (2**30, 16, 16, 1), offset) for buffer in buffers)
    attention(*map(tensor.assign, views, arrays), out=out)
    assert_same(out.read(), emulated(*arrays))


@on_standin()
def test_a_workspace_replaces_the_calls_own_scratch():
    tensor, arrays = install_doubles()["torch"], inputs()
    kernel, memory = load(PROBLEM), contexts()[0].memory
    q, k, v, out = upload(tensor, [*arrays, arrays[0]])
    assert kernel.workspace_bytes(q, k, v) == 0
    k = tensor.allocate((321,), np.float16).view(SHAPE, None, 1).assign(arrays[1])
    needed = kernel.workspace_bytes(q, k, v, out=out)
    buffer = tensor.allocate((needed + 1,), np.uint8)

    peak = memory.peak
    kernel(q, k, v, out=out, workspace=buffer.view((needed,), None, 1))
    assert_same(out.read(), emulated(*arrays))
    assert memory.peak == peak
    assert out.version == 1

    over_q = tensor(q.block, (needed,), np.uint8)
    refusals = {f"needs {needed}": buffer.view((needed - 1,), None), "uint8": v, "workspace overlaps q": over_q}
    for message, workspace in refusals.items():
        with pytest.raises(ArgumentError, match=message):
            kernel(q, k, v, workspace=workspace)


@pytest.mark.parametrize("library", LIBRARIES)
@on_standin()
def test_empty_calls_launch_nothing(library):
    del selection.choose
    kind = install_doubles()[library]
    for batch, seqlen_q, seqlen_k in [(0, 3, 3), (1, 0, 3), (1, 3, 0)]:
        q, k = upload(kind, [np.ones((batch, length, 1, 7), np.float16) for length in (seqlen_q, seqlen_k)])
        out, lse = attention(q, k, k, causal=True, return_lse=True)
        assert_same(read(out), np.zeros(q.shape, np.float16))
        assert_same(read(lse), np.full((batch, 1, seqlen_q), -np.inf, np.float32))
    assert not contexts()[0].launched


@on_standin()
def test_no_keys_clear_a_strided_out_and_nothing_around_it():
    tensor = install_doubles()["torch"]
    q, k, buffer = upload(tensor, [np.ones(shape, np.float16) for shape in [(1, 2, 1, 2), (1, 0, 1, 2), (6,)]])
    attention(q, k, k, out=buffer.view(q.shape, (6, 3, 3, 1)))
    assert buffer.read().tolist() == [0, 0, 1, 0, 0, 1]


@on_standin()
def test_bad_gpu_arrays_are_refused_before_any_launch():
    kinds = install_doubles()
    q, k, v = upload(kinds["torch"], inputs())
    elsewhere = kinds["torch"].of(inputs()[0], gpu=1)
    jax_arrays, foreign = upload(kinds["jax"], [*inputs(), inputs()[0]]), upload(Producer, [*inputs(), inputs()[0]])
    foreign[3].read_only = True
    uneven = kinds["cupy"].of(inputs()[0])
    uneven.strides = (321, 64, 32, 2)
    calls = {
        "q is on cuda:0 and k is on cuda:1": lambda: attention(q, elsewhere, v),
        "q is on cuda:0 and out is on cuda:1": lambda: attention(q, k, v, out=elsewhere),
        "q is a PyTorch array and v is a JAX array": lambda: attention(q, k, jax_arrays[2]),
        "device is cuda:1 and the arrays are on cuda:0": lambda: attention(q, k, v, device=1),
        "device is emu:a100 and the arrays are on cuda:0": lambda: attention(q, k, v, device=EMULATED),
        "kernel is on cuda:1 and the arrays are on cuda:0": lambda: load(PROBLEM, device="cuda:1")(q, k, v),
        "kernel is on emu:a100": lambda: load(PROBLEM, device=EMULATED)(q, k, v),
        "as JAX arrays always are": lambda: attention(*jax_arrays[:3], out=jax_arrays[3]),
        "immutable": lambda: attention(*jax_arrays[:3], workspace=jax_arrays[3]),
        "out is read-only": lambda: attention(*foreign[:3], out=foreign[3]),
        "out overlaps v": lambda: attention(q, k, v, out=v),
        "dtype int32": lambda: attention(*upload(Producer, inputs(dtype=np.int32))),
        "not aligned to their size": lambda: attention(uneven, uneven, uneven),
    }
    for message, call in calls.items():
        with pytest.raises(ArgumentError, match=message):
            call()
    assert not any(context.launched for context in contexts())


@on_standin(memory_bytes=2**20)
def test_running_out_of_memory_is_explained_and_survived():
    large = np.zeros((2, 5000, 2, 16), np.float16)
    with pytest.raises(DeviceMemoryError, match=r"cuda:0 is out of memory: 0\.6 MiB more .* 0\.4 MiB are free"):
        attention(large, large, large)
    assert_same(attention(*inputs()), emulated(*inputs()))


@on_standin()
def test_a_dlpack_result_frees_its_memory_after_its_last_consumer():
    context, arrays = contexts()[0], upload(Producer, inputs())
    before = context.memory.used
    imported = Producer.from_dlpack(attention(*arrays))
    context.finish()
    assert_same(imported.read(), emulated(*inputs()))
    del imported
    context.finish()
    assert context.memory.used == before
