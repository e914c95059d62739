import os
import re
from pathlib import Path

import pytest

from flashgen.devices import gpu_count

GPU_TESTS = Path(__file__).parent / "gpu"


@pytest.fixture(scope="session", autouse=True)
def _own_environment(tmp_path_factory):
    """One cache for the whole run, so that a kernel is compiled once, and none of the user's settings."""
    root = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("FLASHGEN_")]:
            patch.delenv(name)
        patch.setenv("FLASHGEN_CACHE", str((root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "cache"))
        yield


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` reads only tests/gpu. The other tests import tools that a machine with a GPU need not have."""
    only_gpu = re.fullmatch(r"gpu( and (not )?\w+)*", config.option.markexpr.strip())
    elsewhere = collection_path.parent == GPU_TESTS.parent and collection_path != GPU_TESTS
    return True if only_gpu and elsewhere else None


def pytest_itemcollected(item):
    if bool(item.get_closest_marker("gpu")) != item.path.is_relative_to(GPU_TESTS):
        raise pytest.UsageError(f"{item.nodeid}: the tests in tests/gpu, and only those, must be marked gpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_count():
        pytest.skip("needs an NVIDIA GPU")
