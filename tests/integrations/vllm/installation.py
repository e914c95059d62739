"""Installs vLLM's CUDA wheel beside the CPU's PyTorch, with only the packages that an offline engine imports."""

import fcntl
import os
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[3]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# All are pinned because what they need in turn is not installed. The `test` extra has the rest.
VLLM = "vllm==0.36.0"
PACKAGES = """
    aiohappyeyeballs==2.7.1 aiohttp==3.14.5 aiosignal==1.4.0 apache-tvm-ffi==0.1.11 attrs==26.1.0 cachetools==8.0.5
    cbor2==6.3.0 compressed-tensors==0.20.1 distro==1.9.0 einops==0.8.2 fastapi==0.136.3 frozenlist==1.8.0 httpx==0.29.0
    llguidance==1.7.6 loguru==0.8.0 mistral-common==1.13.1 msgspec==0.23.0 multidict==7.3.0
    openai==3.76.1 oss-harmony==0.0.12 partial-json-parser==0.2.1.1.post7 prometheus-client==0.27.0 propcache==0.5.4
    py-cpuinfo==9.0.0 pybase64==1.6.0 pydantic-extra-types==2.11.1 pyzmq==27.3.0 sentencepiece==0.2.3
    setproctitle==1.3.8 sniffio==1.3.1 starlette==1.11.2 tiktoken==0.14.0 uvloop==0.24.0 xgrammar==0.2.9 yarl==1.25.1
"""


def install(folder):
    """Fills the folder, unless another process has."""
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "installed").exists():
            _pip("install", "--no-compile", "--upgrade", "--target", folder, *PACKAGES.split())
            _unpack_vllm(folder)
            # flashgen runs from the checkout, so its entry points are copied from the project file.
            _declare(folder, "flashgen", PROJECT["entry-points"])
            _declare(folder, "emulator", {"vllm.platform_plugins": {"emulator": f"{__package__}.cpu_platform:plugin"}})
            (folder / "installed").touch()


def _pip(*words):
    subprocess.run([sys.executable, "-m", "pip", *words, "--quiet", "--no-deps"], check=True)


def _unpack_vllm(folder):
    """Leaves out the CUDA binaries and headers, which are most of the wheel."""
    with tempfile.TemporaryDirectory() as wheels:
        _pip("download", "--only-binary", "vllm", "--dest", wheels, VLLM, *PROJECT["optional-dependencies"]["vllm"])
        with zipfile.ZipFile(next(Path(wheels).iterdir())) as wheel:
            unused = ".so", ".h", ".hpp", ".cuh", "/vllm-rs"
            wheel.extractall(folder, [name for name in wheel.namelist() if not name.endswith(unused)])


def _declare(folder, name, groups):
    metadata = folder / f"{name}-0.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 0\n")
    lines = [line for group, points in groups.items() for line in (f"[{group}]", *map(" = ".join, points.items()))]
    (metadata / "entry_points.txt").write_text("\n".join(lines))


def variables(folder, base=os.environ):
    """The environment of a process that runs that vLLM."""
    own = {
        "PYTHONPATH": os.pathsep.join([str(folder), str(ROOT)]),
        "CUDA_VISIBLE_DEVICES": "",  # with no GPU, vLLM keeps Triton only if the GPUs are hidden
        "OMP_NUM_THREADS": "1",
        "TRITON_INTERPRET": "1",
        "VLLM_CACHE_ROOT": str(folder / "cache"),
        "VLLM_CONFIG_ROOT": str(folder / "config"),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
    }
    # Without its bytecode, each process would compile two thousand modules.
    return {name: value for name, value in base.items() if name != "PYTHONDONTWRITEBYTECODE"} | own
