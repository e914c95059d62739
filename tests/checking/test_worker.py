"""The process that runs untested kernels. The jobs are functions of this module, which the child imports."""

import os
import signal
import subprocess
import sys
import time

import pytest

from flashgen.checking import Hang, Worker, WorkerDied
from flashgen.checking import worker as worker_module
from flashgen.devices import device_serial, open_device
from flashgen.errors import DeviceError, DeviceMemoryError, KernelError, KernelRefusedError
from tests.standin import on_standin
from tests.tuning.faults import live_processes, wait_for

UNGUARDED_SCRIPT = """
import os, sys
from flashgen.checking import Worker
from tests.checking.test_worker import identify, sleep
worker = Worker("emu:t4")
pid = worker.run(60, identify)[0]
if not os.fork():  # a data loader, say, which holds the worker's pipe until its own input ends
    os._exit(len(sys.stdin.read()))
print(pid, flush=True)
worker.run(600, sleep)
"""


def identify(device):
    print("noise")
    os.write(1, b"more noise")
    return os.getpid(), device.name


def sleep(device):
    time.sleep(600)


def fail(device, error):
    raise error


def die(device):
    os.kill(os.getpid(), signal.SIGKILL)


def test_one_child_serves_every_job_until_it_is_closed():
    with Worker("emu:t4") as worker:
        pid, name = worker.run(60, identify)
        assert worker.run(60, identify) == (pid, name)
        assert (live_processes()[pid], name) == (os.getpid(), "emu:t4")
    assert pid not in live_processes()


def test_each_failure_is_named_and_the_child_replaced():
    failures = [
        (0.2, [sleep], Hang, "taken to hang"),
        (60, [die], WorkerDied, "status -9"),
        (60, [fail, ZeroDivisionError("a bug")], WorkerDied, "ZeroDivisionError: a bug"),
        (60, [fail, KernelRefusedError("too many threads")], KernelError, "refused the kernel.*too many threads"),
        (60, [fail, DeviceError("an ECC error")], DeviceError, "ECC"),
        (60, [fail, MemoryError()], DeviceMemoryError, "smaller problem"),
    ]
    with Worker("emu:t4") as worker:
        for seconds, job, error, words in failures:
            pid, _ = worker.run(60, identify)
            with pytest.raises(error, match=words):
                worker.run(seconds, *job)
            assert pid not in live_processes()


def test_a_child_that_cannot_start_blames_no_kernel(monkeypatch, tmp_path):
    with pytest.raises(DeviceError, match=r"could not start.*'emu:none' is not known"):
        Worker("emu:none").run(60, identify)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    with pytest.raises(DeviceError, match="could not start"):
        Worker("emu:t4").run(60, identify)


@on_standin()
def test_the_child_finds_the_parents_gpu_by_its_uuid():
    worker_module.device_serial = lambda device: device_serial(
        open_device("cuda:1")
    )  # as if CUDA_VISIBLE_DEVICES had been reordered since
    with Worker("cuda:0") as worker:
        assert worker.run(60, identify)[1] == "cuda:1"
    worker_module.device_serial = lambda device: "one that is now hidden"
    with pytest.raises(DeviceError, match="CUDA_VISIBLE_DEVICES changed"):
        Worker("cuda:0").run(60, identify)


def test_a_hanging_child_ends_when_its_parent_is_killed(tmp_path, pytestconfig):
    script = tmp_path / "script.py"  # with no __main__ guard, which multiprocessing would need
    script.write_text(UNGUARDED_SCRIPT)
    variables = {**os.environ, "PYTHONPATH": str(pytestconfig.rootpath)}
    with subprocess.Popen(
        [sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables
    ) as parent:
        pid = int(parent.stdout.readline())
        assert live_processes()[pid] == parent.pid
        parent.kill()
        assert wait_for(lambda: pid not in live_processes(), 20)
