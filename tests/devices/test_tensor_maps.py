"""Tensor maps, cleared scratch and clusters, on both devices."""

import contextlib
import struct

import numpy as np
import pytest

from flashgen.cache import Cache
from flashgen.devices import open_device, tensor_maps
from flashgen.emulator import encode_tensor_map
from flashgen.errors import DeviceError, KernelError
from flashgen.launch import Launch, Scalar, TensorMap
from tests.devices.contract import download, upload
from tests.standin import on_standin
from tests.standin.arrays import capturing, new_stream
from tests.standin.machine import THREAD, contexts

# Writes out the first words of each map as it received them, and what the counter held.
_SOURCE = """
struct alignas(64) Map { unsigned words[32]; };
struct Params { unsigned* out; unsigned* counter; int step; };
extern "C" __global__ void CLUSTER echo(const Map a, const Map b, const Params p) {
    #pragma unroll
    for (int i = 0; i < 31; ++i) {
        p.out[i] = a.words[i];
        p.out[31 + i] = b.words[i];
    }
    p.out[62] = p.counter[1];
    p.counter[1] += p.step;
}
"""
MAPS = TensorMap(2, (64, 5, 3, 2), (384, 128, 1920), (64, 8, 1, 1), 128), TensorMap(4, (8, 2**32), (32,), (8, 4), 32)


def bind_echo(device, maps=MAPS, cluster=""):
    launch = Launch("echo", 1, 1, 0, ("a", "b", "out", "counter"), (Scalar("step", "i", 7),), maps, zeroed_bytes=8)
    return device.bind(Cache().build(_SOURCE.replace("CLUSTER", cluster), device.gpu.target, "echo"), launch)


def assert_echoed(device, out, addresses):
    maps = [encode_tensor_map(address=at, **fields._asdict()) for at, fields in zip(addresses, MAPS, strict=True)]
    assert download(device, out).tobytes()[:252] == maps[0][:124] + maps[1][:124] + struct.pack("I", 0)


def check_arguments(device):
    launcher, out, counter = bind_echo(device), upload(device), upload(device)
    for addresses in [(2**40, 2**40), (2**40 + 16, 2**41), (2**40, 2**40)]:
        launcher(0, *addresses, out, counter)
        assert_echoed(device, out, addresses)
    assert download(device, counter).view(np.uint32)[:3].tolist() == [0, 7, np.float32(2).view(np.uint32)]


def test_the_emulated_device_passes_maps_and_clears_the_scratch():
    check_arguments(open_device("emu:h100"))


@on_standin(gpu="h100")
def test_the_cuda_device_does_too_and_remembers_a_bounded_number_of_maps():
    check_arguments(open_device("cuda:1"))
    assert contexts()[1].encoded == 4
    tensor_maps.CACHED_MAPS = 4
    context = open_device("cuda:1")._context
    encodings = tensor_maps.encodings_of(context, MAPS[0])
    with context.entered():
        assert [len(encodings[2**42 + 16 * step]) for step in range(6)] == [128] * 6
    assert [*encodings] == [2**42 + 16 * step for step in range(2, 6)]


@on_standin(gpu="h100")
def test_a_graph_keeps_its_maps_and_clears_the_scratch_on_each_replay():
    device, stream = open_device("cuda:0"), new_stream()
    launcher, out, counter = bind_echo(device), upload(device), upload(device)
    with capturing(stream) as replay:
        launcher(stream.handle, 2**40, 2**41, out, counter)
    launcher(0, 2**42, 2**43, out, counter)
    device.synchronize()
    for _ in range(2):
        replay()
        stream.synchronize()
        assert_echoed(device, out, (2**40, 2**41))


@on_standin(gpu="h100")
def test_what_the_driver_refuses_is_reported():
    device = open_device("cuda:0")
    out, counter = upload(device), upload(device)
    for change in ({"strides": (384, -128, 1920)}, {"strides": (392, 128, 1920)}, {"swizzle": 64}):
        with pytest.raises(DeviceError, match=r"cuTensorMapEncodeTiled of TensorMap.*INVALID_VALUE"):
            bind_echo(device, (MAPS[0]._replace(**change), MAPS[1]))(0, 2**40, 2**40, out, counter)
    with pytest.raises(DeviceError, match=r"at 0x108.*INVALID_VALUE"):
        bind_echo(device)(0, 0x108, 2**40, out, counter)
    with pytest.raises(DeviceError, match="cuMemsetD32Async"):
        bind_echo(device)(0, 2**40, 2**40, out, counter + 2)
    with pytest.raises(DeviceError, match="INVALID_CLUSTER_SIZE"):
        bind_echo(device, cluster="__cluster_dims__(2, 1, 1)")(0, 2**40, 2**40, out, counter)
    assert not THREAD.contexts


def has_bit_85(device, tensor_map):
    with device._context.entered():
        return bool(int.from_bytes(tensor_maps.encodings_of(device._context, tensor_map)[2**40], "little") >> 85 & 1)


@on_standin(gpu="b200")
def test_on_blackwell_a_map_loses_bit_85_only_if_its_tensor_spans_under_128_kib():
    device = open_device("cuda:0")
    for last_row, kept in (128 * 1024 - 144, False), (128 * 1024 - 128, True):
        assert has_bit_85(device, TensorMap(2, (64, 2, 1, 1), (last_row, 2**30, 16), (64, 8, 1, 1), 128)) == kept


@pytest.mark.parametrize("mended", [True, False])
@on_standin(gpu="b300")
def test_a_small_tensor_with_gaps_faults_unless_its_map_is_mended(mended):
    if not mended:
        tensor_maps.SMALL_TENSOR_BYTES = 0
    device = open_device("cuda:0")
    small, out, counter = device.allocate(4096), upload(device), upload(device)
    bind_echo(device, (MAPS[0], MAPS[0]))(0, small, small, out, counter)
    with contextlib.nullcontext() if mended else pytest.raises(KernelError, match="ILLEGAL_ADDRESS"):
        device.synchronize()
