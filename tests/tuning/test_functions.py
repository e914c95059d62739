"""A search times a function with the values that it captured."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import flashgen as package
from flashgen.cache import Cache
from flashgen.checking.compact import BenchmarkInputs
from flashgen.devices import open_device
from flashgen.problem import Problem
from flashgen.tuning import timer
from flashgen.tuning.evaluators import TimingEvaluator
from tests.cli.conftest import caches, flashgen  # noqa: F401
from tests.standin import on_standin
from tests.tuning.clusters import DaskCluster


def documents(size, length=64):
    ids = np.arange(length) // size
    return Problem(heads=1, seqlen_q=length, head_dim=16, mask_mod=lambda b, h, q, k: ids[q] == ids[k])


def test_other_values_get_their_own_buffers_and_their_own_trials():
    device, stamps = open_device("emu:a100"), set()
    try:
        for size in 4, 32:
            problem = pickle.loads(pickle.dumps(documents(size)))  # as the worker gets it
            held = timer._workload(device, problem, (16, 16)).compact.small["mask_array0"]
            np.testing.assert_array_equal(held, np.arange(64) // size)
            stamps.add(TimingEvaluator(problem, device, None).stamp(None))
    finally:
        timer._free_workloads()
    assert len(stamps) == 2


def test_a_sparse_kernel_may_beat_the_peak_of_a_dense_one_but_not_its_own():
    device, problem = open_device("emu:a100"), documents(64, 4096)
    gpu, inputs = device.gpu, BenchmarkInputs(problem)
    dense_ms = problem.flops / (gpu.peak_flops("fp16") * gpu.sms * gpu.clock_ghz * 1e6)
    assert timer._require_possible(dense_ms / 64, device, inputs) == dense_ms / 64
    with pytest.raises(timer.ImpossibleTime):
        timer._require_possible(dense_ms / 640, device, inputs)


@pytest.mark.slow
@on_standin(gpu="t4")
def test_a_function_is_timed_on_a_gpu_and_its_record_needs_no_user_code(tmp_path):
    winner = package.tune(documents(16), trials=1, cache=tmp_path)
    (stored,) = Cache(tmp_path).winners_for(documents(8), winner.gpu)
    assert stored == winner and stored.origin == "measured" and not stored.problem.capture


@pytest.mark.slow
def test_a_dask_worker_tunes_a_function_without_the_users_file(flashgen, tmp_path):  # noqa: F811
    Path("mine.py").write_text("import numpy as np\nids = np.arange(64) // 9\nf = lambda b, h, q, k: ids[q] == ids[k]")
    with DaskCluster(tmp_path / "cluster") as dask:
        dask.add_workers({"FLASHGEN_DEVICE": "emu:t4"})
        options = "--heads 1 --head-dim 16 --seqlen 64 --trials 1 --mask-mod mine.py:f"
        (record,) = flashgen(f"tune {options} --scheduler {dask.address} --json").json
    assert Problem(**record["problem"]) == documents(9)
