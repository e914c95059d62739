"""FLASHGEN_RECORD: what a process logs, and how the file is shared."""

import json
import multiprocessing
import os
import resource
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import flashgen
from flashgen.cache.problem_files import ListedProblem, helpers_entry, read_problems
from flashgen.checking import Worker
from flashgen.devices.cuda import CudaDevice
from flashgen.errors import ArgumentError, FlashgenWarning
from flashgen.problem import Problem
from flashgen.runtime import dispatch, problem_log
from flashgen.runtime.problem_log import record
from tests.runtime.cases import EMULATED, PROBLEM, assert_same, emulated, inputs
from tests.runtime.recorded import Addresses, record_launches
from tests.standin import on_standin
from tests.standin.arrays import capturing, install_doubles, new_stream, using

ENTRIES = [ListedProblem(Problem(heads=1, seqlen_q=1, head_dim=dim)) for dim in range(1, 61)]


def logged(path):
    return [Problem(**json.loads(line)) for line in Path(path).read_text().splitlines()]


def on_a_gpu_that_runs_nothing(tmp_path):
    os.environ["FLASHGEN_RECORD"] = str(tmp_path / "calls")
    install_doubles()
    record_launches()
    CudaDevice.upload = lambda *given: None
    return Addresses(), tmp_path / "calls"


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.setenv("FLASHGEN_RECORD", str(tmp_path / "calls"))
    monkeypatch.setattr(problem_log, "_logs", {})
    return tmp_path / "calls"


@on_standin()
def test_a_decode_loop_logs_each_bucket_once_and_a_warm_call_never_reaches_the_log(tmp_path):
    new, log = on_a_gpu_that_runs_nothing(tmp_path)
    q, dispatcher = new(1, 1, 8, 64), dispatch.DISPATCHERS["attention"]
    for keys in range(100, 2100):
        flashgen.attention(q, new(1, keys, 2, 64), new(1, keys, 2, 64))
    assert [problem.seqlen_k for problem in logged(log)] == [100, 129, 257, 513, 1025, 2049]
    assert dispatcher.plans_made < 50  # fast paths took the other steps

    arrays = q, new(1, 7, 2, 64), new(1, 7, 2, 64)
    prepared = flashgen.prepare(flashgen.attention, *arrays)
    assert logged(log)[-1].seqlen_k == 7
    dispatch.record = None
    for _ in range(3):
        prepared(*arrays)
        flashgen.attention(*arrays)
        flashgen.attention(q, new(1, 2090, 2, 64), new(1, 2090, 2, 64))


@on_standin()
def test_every_route_is_logged_as_the_problem_that_chooses_its_kernel(tmp_path):
    new, log = on_a_gpu_that_runs_nothing(tmp_path)
    q, offsets, shape = new(2, 5, 2, 16), new(3, dtype=np.int32), {"batch": 2, "heads": 2, "head_dim": 16}
    expected = []

    def then(**fields):
        expected.append(Problem(**shape | fields))
        assert logged(log) == expected

    flashgen.attention(q, q, q, causal="top_left", window=(3, 0), softcap=9.0)
    then(seqlen_q=5, causal="top_left", window=(3, 0), softcap=9.0)
    flashgen.attention_backward(q, q, q, q, q, new(2, 2, 5, dtype=np.float32))
    then(seqlen_q=5, backward=True)
    with using(stream := new_stream()), capturing(stream), warnings.catch_warnings(action="ignore"):
        flashgen.attention_with_kvcache(q, *(new(2, 900, 2, 16) for _ in "kv"), out=new(2, 5, 2, 16))
    then(seqlen_q=5, seqlen_k=900, kvcache=True)
    flashgen.attention_with_kvcache(q, *(new(2, 900, 2, 16) for _ in "kv"), cache_seqlens=[3, 60])
    then(seqlen_q=5, seqlen_k=64, kvcache=True)
    maxima, keys = {"max_seqlen_q": 2000, "max_seqlen_k": 2000}, new(3000, 2, 16)
    flashgen.attention_varlen(new(2001, 2, 16), keys, keys, offsets, offsets, causal=True, **maxima)
    then(seqlen_q=1024, seqlen_k=2000, causal=True, varlen=True)  # a prefill beside a decode
    kernel = flashgen.load(Problem(**shape, seqlen_q=900, dtype="tf32"))
    then(seqlen_q=900, dtype="tf32")
    kernel(*(new(2, 5, 2, 16, dtype=np.float32) for _ in "qkv"))
    then(seqlen_q=5, dtype="tf32")

    with pytest.raises(ArgumentError):
        flashgen.attention(q, q, q, causal=True, sm_margin=9999)
    flashgen.attention(new(0, 5, 2, 16), new(0, 5, 2, 16), new(0, 5, 2, 16))
    assert logged(log) == expected


@on_standin()
def test_a_function_is_logged_with_the_shapes_and_numbers_of_its_call(tmp_path):
    new, log = on_a_gpu_that_runs_nothing(tmp_path)
    calls = (10, 3, 0.5), (500, 77, 0.25), (2000, 9, 4.0)
    for length, reach, gain in calls:
        q, documents = new(1, length, 2, 16), np.arange(length)
        functions = {
            "mask_mod": lambda b, h, i, j: (documents[i] == documents[j]) | (i - j < reach),  # noqa: B023
            "score_mod": lambda score, b, h, i, j: np.minimum(score, gain),  # noqa: B023
        }
        flashgen.attention(q, q, q, **functions)
    found = [entry.problem for entry in read_problems(str(log)).entries if not entry.problem.empty]
    assert [problem.mask_mod.examples for problem in found] == [
        {"mask_array0": (length,), "mask_scalar0": reach} for length, reach, _ in calls
    ]
    assert [problem.examples["score_scalar0"] for problem in found] == [0.5, 0.25, 4.0]


def test_a_warm_up_and_a_pinned_kernel_are_logged(log, unverified):
    flashgen.warmup(PROBLEM, device=EMULATED, cache=os.environ["FLASHGEN_CACHE"] + "-warmed")
    flashgen.load(PROBLEM, device=EMULATED, config={"block_n": np.int64(32)})
    assert read_problems(str(log)).entries == [ListedProblem(PROBLEM), ListedProblem(PROBLEM, {"block_n": 32})]


def load_in_the_worker(device):
    os.environ["FLASHGEN_VERIFY"] = "0"
    return flashgen.load(PROBLEM, device=device).origin


def test_the_process_that_checks_kernels_logs_nothing(log):
    with Worker(EMULATED) as worker:
        assert worker.run(300, load_in_the_worker) == "default"
    assert not log.exists()


def test_the_copy_kernels_get_a_line_only_in_an_empty_log(log):
    for entry in helpers_entry(), ENTRIES[0], helpers_entry():
        record(entry)
    assert logged(log) == [helpers_entry().problem, ENTRIES[0].problem]
    log.write_text(ENTRIES[0].to_line())
    problem_log._logs.clear()
    record(helpers_entry())
    assert logged(log) == [ENTRIES[0].problem]


def record_on_threads(variable, start, seed):
    os.environ["FLASHGEN_RECORD"] = variable
    order = np.random.default_rng(seed).permutation(3 * len(ENTRIES)) % len(ENTRIES)
    start.wait()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(record, [ENTRIES[index] for index in order]))


def test_processes_and_threads_write_each_line_once(log):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "ml_dtypes", "cuda.bindings.driver", "flashgen.api", "jinja2"])
    start = context.Barrier(4)
    children = [context.Process(target=record_on_threads, args=(str(log), start, seed)) for seed in range(4)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * 4
    assert sorted(problem.head_dim for problem in logged(log)) == list(range(1, 61))


def test_a_later_run_adds_only_what_is_new_even_after_a_kill(log):
    log.write_text(f"{ENTRIES[0].to_line()}\n{ENTRIES[1].to_line()[:30]}")
    for entry in ENTRIES[:3]:
        record(entry)
    found = read_problems(str(log))
    assert found.entries == ENTRIES[:3] and "line 2 was cut" in found.notes[0]
    assert log.read_text().count("\n") == 4


def test_a_relative_path_stays_where_it_was_when_the_folder_changes(log, monkeypatch):
    monkeypatch.setenv("FLASHGEN_RECORD", log.name)
    for folder, entry in zip((log.parent, "/"), ENTRIES, strict=False):
        monkeypatch.chdir(folder)
        record(entry)
    assert len(logged(log)) == 2


CAUSES = {
    "missing/calls": "No such file or directory",
    ".": "Is a directory",
    "/dev/full": "No space left",
    "1": "no switch",
    "train.py": "train.py, line 1: this is not JSON",
    "config.json": "no field 'vocab_size'",
    "saved.jsonl": "not in UTF-8",
}


@pytest.mark.parametrize("name", CAUSES)
def test_a_file_that_cannot_be_the_log_gets_one_warning_and_calls_work(name, log, monkeypatch, unverified):
    monkeypatch.chdir(log.parent)
    files = {"train.py": b"import os\n", "config.json": b'{"vocab_size": 9}'}
    files["saved.jsonl"] = ENTRIES[0].to_line().encode("utf-16")
    for file, data in files.items():
        Path(file).write_bytes(data)
    monkeypatch.setenv("FLASHGEN_RECORD", "0")
    expected = emulated(*inputs())
    monkeypatch.setenv("FLASHGEN_RECORD", name)
    monkeypatch.setitem(dispatch.DISPATCHERS, "attention", dispatch.BestKernel(dispatch.DENSE))
    with pytest.warns(FlashgenWarning, match=f"FLASHGEN_RECORD is {name}, .*{CAUSES[name]}") as caught:
        assert_same(emulated(*inputs()), expected)
        record(ENTRIES[1])
    assert len(caught) == 1
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == files


@pytest.mark.parametrize(("limit", "value"), [("MAX_ENTRIES", 3), ("MAX_TEXT_BYTES", 400)])
def test_the_log_stops_at_what_the_reader_takes(log, monkeypatch, limit, value):
    monkeypatch.setattr(problem_log, limit, value)
    with pytest.warns(FlashgenWarning, match="has reached the limit"):
        for entry in ENTRIES:
            record(entry)
    assert len(logged(log)) == 3


@on_standin()
def test_a_disk_that_fills_up_leaves_a_log_that_reads(tmp_path):
    os.environ["FLASHGEN_RECORD"] = str(tmp_path / "calls")
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, 300))
    with pytest.warns(FlashgenWarning, match="File too large"):
        for entry in ENTRIES:
            record(entry)
    assert read_problems(str(tmp_path / "calls")).entries == ENTRIES[:2]
