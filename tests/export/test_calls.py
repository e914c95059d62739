"""What the C functions refuse, and the calls that the example does not make."""

import ctypes
import json
import math
import threading
from pathlib import Path

import numpy as np
import pytest

import flashgen
from flashgen import checking, cli
from tests.export.exported import Library, made_up, python_call, run, stride_field
from tests.export.recorder import Recorder, launcher, with_addresses
from tests.standin import on_standin

BAD_ARGUMENTS = [
    ("batch", -1, "ARGUMENT", "batch is -1: it must be from 0 to 1073741824"),
    ("seqlen_k", 2**62, "ARGUMENT", "seqlen_k is 4611686018427387904"),
    ("kv_heads", 0, "ARGUMENT", "kv_heads is 0"),
    ("heads", 6, "ARGUMENT", "heads is 6 and kv_heads is 2: this kernel takes 2"),
    ("scale", math.nan, "ARGUMENT", "scale is nan"),
    ("scale", -math.inf, "ARGUMENT", "scale is -inf"),
    ("softcap", 0, "ARGUMENT", "softcap is 0"),
    ("window_left", -2, "ARGUMENT", "window_left is -2"),
    ("sm_margin", 131, "ARGUMENT", "the GPU has 132 SMs: pass 0 to 130"),
    ("batch", 2**30, "TOO_LARGE", "no GPU can hold"),
    ("v", None, "NULL_POINTER", "v is NULL"),
    ("mask", None, "NULL_POINTER", "mask is NULL"),
    ("q", 2**40 + 8, "LAYOUT", "q must be aligned to 16 bytes"),
    ("lse", 2**40 + 2, "LAYOUT", "lse must be aligned to 4 bytes"),
    ("mask", 2**40 + 2, "LAYOUT", "mask must be aligned to 4 bytes"),
    ("k_stride.row", 132, "LAYOUT", "k has a stride of 132 elements: it must be a multiple of 8"),
    ("k_stride.row", -128, "LAYOUT", "k's strides to be positive"),
    ("q_stride.head", -(2**63), "LAYOUT", "which no memory holds"),
    ("o_stride.head", 32, "LAYOUT", "its rows overlap"),
    ("workspace", None, "WORKSPACE", "needs a workspace of 256 bytes, and has 0"),
    ("workspace_bytes", 255, "WORKSPACE", "and has 255"),
    ("o", 2**40, "LAYOUT", "o overlaps q in memory"),
    ("workspace", 2**40, "LAYOUT", "overlaps"),
]


@on_standin(gpu="h100")
def test_a_bad_argument_is_named_and_queues_nothing(tmp_path):
    from tests.standin.machine import THREAD

    recorder = Recorder()
    *_, library = launcher(tmp_path, "h100", causal=True, window=(9, 0), softcap=5, mask="bias")
    assert library.load() == "OK"

    def good():
        return with_addresses(library, library.args(sm_margin=130))

    for field, value, status, words in BAD_ARGUMENTS:
        args, (*outer, name) = good(), field.split(".")
        setattr(getattr(args, *outer) if outer else args, name, value)
        assert (library.run(args), words in library.error) == (status, True), (field, library.error)
        assert recorder.take() == THREAD.contexts == []

    for grown in {"seqlen_q": 9}, {"heads": 8, "kv_heads": 4}:  # after the strides were set
        args = with_addresses(library, library.args(batch=2, seqlen_q=8))
        for name, value in grown.items():
            setattr(args, name, value)
        assert library.run(args) == "LAYOUT" and "o is written, and its rows overlap" in library.error

    args = good()
    args.workspace, args.workspace_bytes = args.workspace + 200, 256 + 55
    assert library.run(args) == "WORKSPACE" and "aligned to 256 bytes, or have 56 more" in library.error
    args.workspace_bytes += 1
    assert library.run(args) == "OK" and recorder.take()[0] == (args.workspace + 56, bytes(4))

    args = good()
    args.lse, args.q_stride.batch = None, 3  # there is only one batch
    assert library.run(args) == "OK" and len(recorder.take()) == 2
    assert library.run(args, stream=0xBAD) == "DRIVER" and "CUDA_ERROR_INVALID_HANDLE" in library.error
    other = threading.Thread(target=library.call, args=("run", None, None, None))
    other.start()
    other.join()
    assert "INVALID_HANDLE" in library.error and THREAD.contexts == []
    assert library.call("run", library.kernel, None, None) == library.call("set_contiguous", None) == "NULL_POINTER"
    assert library.call("workspace_bytes", library.kernel, ctypes.byref(args), None) == "NULL_POINTER"


@on_standin(gpu="rtx4090")
def test_loading_names_what_does_not_fit_and_leaks_nothing(tmp_path):
    from tests.standin.machine import contexts, options

    *_, other_gpu = launcher(tmp_path / "a100")
    assert other_gpu.load() == "WRONG_GPU" and "is sm_89, and this kernel is for sm_80" in other_gpu.error
    *_, library = launcher(tmp_path / "l40s", "l40s", kvcache=True)
    assert library.load(2) == "DRIVER" and "INVALID_DEVICE" in library.error
    assert library.load(1) == "DRIVER" and "cuModuleLoadData" in library.error  # it holds no cubin
    assert library.kernel.value is None and contexts()[1].retained == 0
    options()["driver"] = 12, 8
    assert library.load() == "NO_DRIVER" and "serves CUDA 12" in library.error
    options()["driver"] = 13, 0

    Recorder()
    assert library.load() == "OK"
    assert library.workspace_bytes(library.args(appended=65)) == "ARGUMENT" and "holds only 64" in library.error
    args = with_addresses(library, library.args(appended=1))
    args.lengths = None
    assert library.run(args) == "NULL_POINTER"
    library.unload()
    assert contexts()[0].retained == 0


def exported(folder, options):
    """On the stand-in's first GPU: the library, and the same kernel in Python."""
    checking.verify = lambda *given: checking.Verdict(True, "full", "hardware")
    line = f"export --name attn -o {folder} --heads 2 --kv-heads 1 --head-dim 16 {options}"
    assert cli.run(line.split()) == 0
    library = Library(folder, "attn")
    assert library.load() == "OK", library.error
    about = json.loads((folder / "attn.flashgen.json").read_text())
    return library, flashgen.load(flashgen.Problem(**about["problem"]), config=about["config"])


def assert_same_as_python(library, kernel, **sizes):
    """With gaps between the rows and the heads first, on a stream of its own, through a captured graph."""
    from tests.standin.arrays import Array, capturing, new_stream

    args, arrays = library.args(**sizes), {}
    values = made_up(library, args)
    for name, value in values.items():
        arrays[name] = Array.of(value)
        if library.arrays[name].strided and value.ndim == 4 and name != "mask":
            batch, rows, heads, width = value.shape
            room = Array.allocate((batch, heads, rows, width + 8), value.dtype)
            steps = room.steps[0], room.steps[2], room.steps[1]
            arrays[name] = room.view(value.shape, (*steps, 1)).assign(value)
            setattr(args, stride_field(name), type(args.q_stride)(*steps))
        setattr(args, name, arrays[name].address)
    args.workspace_bytes = library.workspace_bytes(args)
    workspace = Array.allocate((args.workspace_bytes,), np.uint8)
    args.workspace = workspace.address
    workspace.context.finish()
    with capturing(stream := new_stream()) as replay:
        assert library.run(args, stream.handle) == "OK", library.error
    replay()
    for name, expected in python_call(kernel, args, values).items():
        assert arrays[name].read(stream).tobytes() == expected.tobytes(), (name, sizes)


SMALL = "--set family=mma,block_m=32,block_n=32"


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        (
            f"--seqlen 40 --seqlen-k 50 --causal {SMALL}",
            [{"batch": 2, "seqlen_q": 9, "seqlen_k": 33}, {"seqlen_k": 0}, {"seqlen_q": 0}, {"batch": 0}],
        ),
        (
            f"--backward --seqlen 40 --causal --sinks {SMALL},splits=2",
            [{"seqlen_q": 5, "seqlen_k": 7, "deterministic": True}, {"batch": 2, "seqlen_k": 0}, {"seqlen_q": 0}],
        ),
        pytest.param(
            f"--kvcache --page-size 4 --seqlen-k 8 --sinks {SMALL}",
            [{"appended": 2}, {"appended": 1, "seqlen_q": 0}, {"batch": 2, "pages": 0, "table_width": 0}],
            marks=pytest.mark.slow,
        ),
        pytest.param(
            f"--varlen --seqlen 9 --sinks {SMALL}",
            [{"batch": 3}, {"total_k": 0}, {"total_q": 0}],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["forward", "backward", "decoding", "varlen"],
)
@on_standin(gpu="a100")
def test_other_sizes_and_strides_and_empty_problems_give_pythons_bits(options, calls, tmp_path):
    library, kernel = exported(tmp_path, options)
    for sizes in calls:
        assert_same_as_python(library, kernel, **sizes)


@pytest.mark.slow
@on_standin(gpu="h100")
def test_a_cubin_from_nvcc_runs_in_the_launcher_with_more_tiles_than_blocks(tmp_path):
    library, kernel = exported(tmp_path, "--seqlen 130 --causal --set family=wgmma,block_m=64,block_n=64")
    run("nvcc", "-std=c++17", "-cubin", "-arch=sm_90a", "-lineinfo", "-o", "built.cubin", "attn.cu", cwd=tmp_path)
    library.unload()
    assert library.load(cubin=Path(tmp_path, "built.cubin").read_bytes()) == "OK"
    assert library.workspace_bytes(library.args(sm_margin=130)) > 0
    assert_same_as_python(library, kernel, sm_margin=130)
