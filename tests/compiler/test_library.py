"""Which NVRTC is used. Other versions are small libraries that only state their version, so nothing is downloaded."""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from flashgen.compiler import compile_source, library, nvrtc, nvrtc_version, require_driver
from flashgen.errors import CompileError
from flashgen.kernels.copy import copy_source

SOURCE = 'extern "C" __global__ void grow(float* x) { x[threadIdx.x] = expf(x[0]); }'

# PyTorch loads its NVRTC by path, or as a dependency of a library whose symbols are global.
BESIDE_ANOTHER = f"""
import ctypes, json, sys
from flashgen.compiler import compile_source, nvrtc_version, require_driver
if sys.argv[1] == "after":
    require_driver(13)
ctypes.CDLL(sys.argv[2], ctypes.RTLD_GLOBAL)
require_driver(13)
binary = compile_source({SOURCE!r}, "sm_90a")
print(json.dumps([nvrtc_version(), binary.key, binary.checksum]))
"""


def pretend(folder, major, minor):
    """An NVRTC as `pip install --target` lays it out."""
    path = Path(folder, "nvidia", "cu13" if major == 13 else "cuda_nvrtc", "lib", f"libnvrtc.so.{major}")
    path.parent.mkdir(parents=True)
    source = f"int nvrtcVersion(int* major, int* minor) {{ *major = {major}; *minor = {minor}; return 0; }}"
    command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    return path


def run(program, *arguments, **variables):
    command = [sys.executable, "-c", program, *arguments]
    child = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    return (child.stdout or child.stderr).splitlines()[-1]


def choice(driver_major, first="pass", **variables):
    imports = "import ctypes, sys; from flashgen.compiler import library, nvrtc_version, require_driver"
    return run(f"{imports}; {first}; require_driver({driver_major}); print(nvrtc_version())", **variables)


@pytest.mark.parametrize(("when", "version"), [("before", (12, 6)), ("before", (13, 9)), ("after", (12, 8))])
def test_another_librarys_nvrtc_changes_nothing(tmp_path, when, version):
    binary = compile_source(SOURCE, "sm_90a")
    found = json.loads(run(BESIDE_ANOTHER, when, pretend(tmp_path, *version)))
    assert found == [list(nvrtc_version()), binary.key, binary.checksum]


def test_the_cubin_is_the_one_that_the_bindings_give():
    from cuda.bindings import nvrtc as bindings

    binary = compile_source(SOURCE, "sm_80")
    options = [option.encode() for option in (*nvrtc._OPTIONS, "--gpu-architecture=sm_80", "--no-cache")]
    _, program = bindings.nvrtcCreateProgram(SOURCE.encode(), b"/kernel.cu", 0, [], [])
    assert not bindings.nvrtcCompileProgram(program, len(options), options)[0]
    cubin = bytes(bindings.nvrtcGetCUBINSize(program)[1])
    bindings.nvrtcGetCUBIN(program, cubin)
    assert binary.cubin == cubin


def test_a_refusal_quotes_the_error_and_not_a_warning_before_it():
    source = "__device__ void f() { float error = 0; }  // error: unused\n__global__ void kernel() { missing(); }"
    with pytest.raises(CompileError, match=r'kernel.cu\(2\): error: identifier "missing"'):
        compile_source(source, "sm_80")


def test_a_refusal_after_the_report_of_ptxas_is_plain_text():
    source = "__global__ void kernel(float* x) { __shared__ float a[99999]; a[threadIdx.x] = 1; x[0] = a[5]; }"
    with pytest.raises(CompileError, match=r"sm_80: ptxas error .* too much shared data"):
        compile_source(source, "sm_80")


def test_other_threads_run_during_a_compile():
    source, stamps = f"{copy_source()}\n// not compiled before\n", [time.monotonic()]
    thread = threading.Thread(target=compile_source, args=(source, "sm_80"))
    thread.start()
    while thread.is_alive():
        time.sleep(0.001)
        stamps.append(time.monotonic())
    assert len(stamps) > 10


def test_a_cuda_12_driver_gets_pips_nvrtc_12_even_after_a_compile(tmp_path):
    pretend(tmp_path, 12, 9)
    assert choice(12, "assert nvrtc_version()[0] == 13", PYTHONPATH=str(tmp_path)) == "(12, 9)"
    assert choice(13, PYTHONPATH=str(tmp_path)) == str(nvrtc_version())


def test_a_toolkits_nvrtc_serves_where_pips_does_not(tmp_path):
    assert choice(12, LD_LIBRARY_PATH=str(pretend(tmp_path, 12, 8).parent)) == "(12, 8)"
    no_packages = "library._PACKAGE_FOLDERS.clear(); ctypes.CDLL('libnvrtc.so.13')"
    assert choice(13, no_packages, LD_LIBRARY_PATH=str(pretend(tmp_path, 13, 9).parent)) == "(13, 9)"


def test_the_remedy_works_where_pytorch_pins_an_old_nvrtc(tmp_path):
    import_torch, pinned = f"ctypes.CDLL('{pretend(tmp_path / 'site', 12, 6)}')", {"PYTHONPATH": str(tmp_path / "site")}
    refusal = choice(12, import_torch, **pinned)
    assert all(text in refusal for text in ("NVRTC 12.6 is too old", "PyTorch", "--target DIR", "FLASHGEN_NVRTC=DIR"))
    pretend(tmp_path / "own", 12, 8)
    assert choice(12, import_torch, **pinned, FLASHGEN_NVRTC=str(tmp_path / "own")) == "(12, 8)"


def test_a_missing_nvrtc_is_reported(monkeypatch, tmp_path):
    monkeypatch.setattr(library, "_in_use", None)
    monkeypatch.setenv("FLASHGEN_NVRTC", str(tmp_path))
    with pytest.raises(CompileError, match=r"FLASHGEN_NVRTC is .* no NVRTC"):
        require_driver(13)
    monkeypatch.setattr(library, "_paths", lambda driver_major: [str(tmp_path / "libnvrtc.so.13")])
    with pytest.raises(CompileError, match=r"could not be loaded: pip install .nvidia-cuda-nvrtc>="):
        require_driver(13)
