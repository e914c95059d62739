"""The CUDA device, through the real bindings and the stand-in driver."""

import dataclasses
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from flashgen.devices import cuda, device_serial, driver_version, gpu_count, open_device
from flashgen.devices.driver import api, call
from flashgen.devices.tensor_maps import encodings_of
from flashgen.errors import DeviceError, DeviceMemoryError, KernelError, KernelRefusedError
from flashgen.gpus import GPUS
from flashgen.launch import Launch, TensorMap
from tests.devices.contract import VALUES, bind_multiply, check_device, download, multiply_binary, upload
from tests.standin import environment, on_standin
from tests.standin.arrays import capturing, new_stream
from tests.standin.machine import GLOBAL, HANDLES, THREAD, Refusal, contexts, options

OPEN_A_GPU = """
from flashgen.devices import gpu_count, open_device
from flashgen.errors import FlashgenError
print(gpu_count())
try:
    print(open_device("cuda").gpu.name)
except FlashgenError as error:
    print(error)
"""


def run_python(program, **machine):
    child = subprocess.run([sys.executable, "-c", program], env=environment(**machine), capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return child.stdout


@on_standin()
def test_keeps_the_contract():
    check_device(open_device("cuda:1"))
    assert (THREAD.contexts, THREAD.mode) == ([], GLOBAL)
    assert contexts()[1].memory.used == 0


@on_standin(pools=False)
def test_keeps_the_contract_without_memory_pools():
    check_device(open_device("cuda:0"))
    assert contexts()[0].memory.used == 0


@on_standin(gpu="rtx4090", driver=(13, 2))
def test_describes_the_gpu():
    assert open_device(0).gpu == GPUS["rtx4090"]
    assert (gpu_count(), driver_version()) == (2, (13, 2))
    with pytest.raises(DeviceError, match=r"no cuda:2.*cuda:0, cuda:1"):
        open_device("cuda:2")


@on_standin()
def test_a_crash_is_a_kernel_error_from_then_on_and_spares_the_other_gpu():
    device = open_device("cuda:0")
    launcher, address = bind_multiply(device, blocks=3), upload(device)
    launcher(0, address)
    for attempt in (device.synchronize, lambda: launcher(0, address), lambda: device.allocate(1)):
        with pytest.raises(KernelError, match=r"ILLEGAL_ADDRESS.*restart the process"):
            attempt()
    assert not THREAD.contexts
    check_device(open_device("cuda:1"))


@on_standin()
def test_what_the_driver_refuses_is_reported():
    device, binary = open_device("cuda:0"), multiply_binary("sm_80")
    launch = Launch("multiply", 1, 32, 0, ("data",), ())
    refusals = {
        "NO_BINARY_FOR_GPU": lambda: device.bind(multiply_binary("sm_75"), launch),
        "INVALID_IMAGE": lambda: device.bind(dataclasses.replace(binary, cubin=b"damaged"), launch),
        "NOT_FOUND": lambda: device.bind(binary, dataclasses.replace(launch, entry="divide")),
        "cuFuncSetAttribute": lambda: bind_multiply(device, shared_bytes=2**20),
        "cuLaunchKernelEx": lambda: bind_multiply(device, blocks=0)(0, 0),
    }
    for message, attempt in refusals.items():
        with pytest.raises(DeviceError, match=message) as refusal:
            attempt()
        assert refusal.type is (DeviceError if message == "NO_BINARY_FOR_GPU" else KernelRefusedError)


@on_standin(driver=(12, 9))
def test_a_cubin_that_may_be_too_new_for_the_driver_is_not_blamed():
    cuda.require_driver = lambda major: None
    with pytest.raises(DeviceError, match=r"INVALID_IMAGE.*update the driver") as refusal:
        open_device(0).load(dataclasses.replace(multiply_binary("sm_80"), cubin=b"newer"))
    assert refusal.type is DeviceError


@on_standin()
def test_an_error_of_the_machine_blames_no_kernel():
    device = open_device("cuda:0")
    statuses = "ECC_UNCORRECTABLE", "CONTAINED", "MPS_CLIENT_TERMINATED", "DEVICE_UNAVAILABLE", "UNKNOWN"
    for function in ("cuModuleLoadData", "cuModuleGetFunction", "cuLaunchKernelEx", "cuStreamSynchronize"):
        for status in statuses:
            options()["fail"] = {function: status}
            with pytest.raises(DeviceError, match=f"{function} failed with CUDA_ERROR_{status}") as error:
                check_device(device)
            assert error.type is DeviceError


def test_a_wait_for_a_hanging_kernel_never_ends():
    program = """
import threading
from flashgen.devices import open_device
from tests.devices.contract import bind_multiply, upload
device = open_device(0)
bind_multiply(device)(0, upload(device))
waiter = threading.Thread(target=device.synchronize, daemon=True)
waiter.start()
waiter.join(1)
print(waiter.is_alive(), flush=True)
import os; os._exit(0)
"""
    assert run_python(program, hang=r"\.entry multiply") == "True\n"


@on_standin()
def test_another_threads_capture_is_left_intact():
    with capturing(new_stream()), ThreadPoolExecutor(1) as pool:
        pool.submit(check_device, open_device("cuda:0")).result()
    # The same load without the relaxed mode spoils the capture.
    THREAD.contexts.append(contexts()[0])
    with pytest.raises(Refusal, match="INVALIDATED"), capturing(new_stream()):
        api().cuModuleLoadData(multiply_binary("sm_80").cubin)


@on_standin()
def test_the_stopwatch_times_one_launch_and_cleans_up():
    for index, state in enumerate([(1410, False), (900, True)]):
        device = open_device(index)
        launcher, addresses = bind_multiply(device), [upload(device) for _ in range(3)]
        handles = set(HANDLES)
        one, two = device.stopwatch(launcher, [addresses[:1]]), device.stopwatch(launcher, [[a] for a in addresses[1:]])
        first = one()
        assert first.ms > 0
        assert [two().ms, one().ms] == pytest.approx([first.ms] * 2)
        assert (first.clock_mhz, first.throttled) == state
        np.testing.assert_array_equal(download(device, addresses[2]), 3 * VALUES)
        del one, two
        assert set(HANDLES) == handles


@on_standin()
def test_a_forked_child_is_told_what_to_do():
    device = open_device("cuda:0")
    launcher, address = bind_multiply(device), upload(device)
    if not (child := os.fork()):
        try:
            for attempt in (lambda: launcher(0, address), device.synchronize, lambda: open_device("cuda:1")):
                with pytest.raises(DeviceError, match=r"forked.*spawn"):
                    attempt()
            os._exit(gpu_count())
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert call("cuDeviceGetCount") == 2


def test_importing_starts_nothing_and_loads_no_framework():
    program = "import sys, flashgen.api; print(*sys.modules); print(open('/proc/self/maps').read())"
    loaded = run_python(program)
    assert "libcuda" not in loaded
    assert not {"cuda.bindings", "torch", "jax", "cupy", "optuna", "flashgen.emulator"} & set(loaded.split())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["2\nNVIDIA A100"]),
        ({"driver": None}, ["0\nno NVIDIA driver", 'device="emu:a100"']),
        ({"driver": (11, 8)}, ["too old", "580"]),
        ({"gpus": 0}, ["0\n", "CUDA_VISIBLE_DEVICES", 'device="emu:a100"']),
    ],
)
def test_a_new_process_finds_the_driver_or_says_why_not(options, expected):
    output = run_python(OPEN_A_GPU, **options)
    assert all(text in output for text in expected), output


def use_every_function():
    cuda.require_driver = lambda major: None  # the stand-in reads PTX, so it takes any NVRTC's cubins
    device = open_device("cuda:1")
    check_device(device)
    assert device.stopwatch(bind_multiply(device), [[upload(device)]])().ms > 0
    assert device_serial(device) == f"f1{1:030x}"
    tensor_map = TensorMap(2, (64, 8), (128,), (64, 8), 128)
    with device._context.entered():
        assert len(encodings_of(device._context, tensor_map)[upload(device)]) == 128
    with pytest.raises(DeviceMemoryError, match="are free"):
        device.allocate(2**50)
    with pytest.raises(DeviceError, match="driver lacks cuProfilerStop"):
        call("cuProfilerStop")


@on_standin(driver=(12, 0), gpu="h100")
def test_a_cuda_12_0_driver_has_every_function_that_is_used():
    use_every_function()


@on_standin(driver=(12, 4), gpu="h100", pools=False)
def test_so_has_a_cuda_12_4_driver_without_memory_pools():
    use_every_function()


@on_standin(driver=(12, 4))
def test_the_stand_in_serves_a_function_only_between_its_version_and_the_drivers():
    (early, missing, outcome), (_, found, _), (late, _, _) = (
        api().cuGetProcAddress(b"cuMemAllocAsync", version, 0) for version in (11010, 12040, 12050)
    )
    assert found and not early and not missing and outcome.name.endswith("VERSION_NOT_SUFFICIENT")
    assert late.name == "CUDA_ERROR_INVALID_VALUE"


@on_standin()
def test_the_context_is_retained_once_and_on_first_use():
    device = open_device("cuda:0")
    assert device.gpu.sms and device_serial(device) and not device.is_capturing(0)
    assert not contexts()[0].retained
    check_device(device)
    assert [context.retained for context in contexts()] == [1, 0]


def test_a_cuda_12_driver_is_told_which_nvrtc_it_needs():
    settle_on_nvrtc_13 = "from flashgen.compiler import nvrtc_version; nvrtc_version()"
    assert "nvidia-cuda-nvrtc-cu12" in run_python(settle_on_nvrtc_13 + OPEN_A_GPU, driver=(12, 4))
