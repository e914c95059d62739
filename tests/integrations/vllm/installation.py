"""Installs vLLM's CUDA wheel beside the CPU's PyTorch, with only the packages that an offline engine imports."""

import fcntl
import os
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[3]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PACKAGES = """
    aiohappyeyeballs aiohttp aiosignal apache-tvm-ffi==0.1.11 attrs blake3 cachetools cbor2 compressed-tensors==0.20.1
    distro einops fastapi<0.137 frozenlist httpcore httpx ijson jiter jsonschema jsonschema-specifications
    llguidance<1.8 loguru meteorjson mistral_common msgspec multidict openai oss-harmony partial-json-parser
    prometheus_client propcache protobuf py-cpuinfo pybase64 pycountry pydantic-extra-types python-json-logger pyzmq
    referencing rpds-py sentencepiece setproctitle sniffio starlette tiktoken uvloop xgrammar==0.2.9 yarl
"""


def install(folder):
    """Fills the folder, unless another process has."""
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "installed").exists():
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--upgrade"]
            wanted = [*PROJECT["optional-dependencies"]["vllm"], *PACKAGES.split()]
            subprocess.run([*pip, "--target", folder, *wanted], check=True)
            # flashgen runs from the checkout, so its entry points are copied from the project file.
            _declare(folder, "flashgen", PROJECT["entry-points"])
            _declare(folder, "emulator", {"vllm.platform_plugins": {"emulator": f"{__package__}.cpu_platform:plugin"}})
            (folder / "installed").touch()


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
