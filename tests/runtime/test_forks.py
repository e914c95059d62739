"""A child that is forked during another thread's call gets a result or the stated error, and never hangs."""

import os
import subprocess
import sys

import pytest

from tests.standin import environment

# A thread makes the process's first call. Each time that it first reaches a module, or with "function" a function, it
# waits there while the main thread forks a child that makes the same call.
FORK_EVERYWHERE = """
import os, queue, signal, sys, threading
import numpy as np
import flashgen
from flashgen import attention, load, warmup

ones = np.ones((1, 2, 1, 16), np.float32)
problem = flashgen.Problem(heads=1, seqlen_q=2, head_dim=16, dtype="fp32")
places, resume, seen = queue.SimpleQueue(), threading.Semaphore(0), set()

def call():
    assert np.allclose(eval(sys.argv[1])(ones, ones, ones), 1)

def pause(frame, event, argument):
    place = frame.f_globals.get("__name__", "")
    place += "." + frame.f_code.co_name if sys.argv[2] == "function" else ""
    if event == "call" and place.startswith("flashgen.") and place not in seen:
        seen.add(place)
        places.put(place)
        resume.acquire()

def first_call():
    try:
        sys.setprofile(pause)
        call()
        print("parent result", flush=True)
    finally:
        places.put(None)

def outcome_in_a_child():
    if not (child := os.fork()):
        signal.alarm(60)
        os.environ["FLASHGEN_CACHE"] += "/children"  # or the parent would find its work done
        try:
            call()
            os._exit(0)
        except flashgen.FlashgenError as error:
            os._exit(1 if "forked" in str(error) and '"spawn"' in str(error) else 2)
        finally:
            os._exit(3)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 1), status
    return "refused" if status else "result"

threading.Thread(target=first_call, daemon=True).start()
for place in iter(places.get, None):
    print(place, end=" ", flush=True)
    print(outcome_in_a_child(), flush=True)
    resume.release()
print("afterwards", outcome_in_a_child())
"""


FORK_DURING_IMPORT = """
import os, signal, sys, threading
import flashgen

importing = threading.Event()

def pause(frame, event, argument):
    if frame.f_globals.get("__name__") == "flashgen.runtime":
        importing.set()
        threading.Event().wait()

threading.Thread(target=lambda: (sys.setprofile(pause), flashgen.attention), daemon=True).start()
importing.wait()
if not os.fork():
    signal.alarm(30)
    try:
        flashgen.attention
    except flashgen.FlashgenError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
os._exit(0)
"""


def test_during_the_import_that_a_first_call_makes():
    assert (
        "was forked"
        in subprocess.run([sys.executable, "-c", FORK_DURING_IMPORT], capture_output=True, text=True).stdout
    )


def outcomes(call, step, variables):
    command = [sys.executable, "-c", FORK_EVERYWHERE, call, step]
    child = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert child.returncode == 0, child.stdout[-200:] + child.stderr
    return dict(line.split() for line in child.stdout.splitlines())


def test_on_the_emulator(tmp_path):
    variables = {**os.environ, "FLASHGEN_DEVICE": "emu:a100", "FLASHGEN_CACHE": str(tmp_path), "FLASHGEN_VERIFY": "0"}
    found = outcomes("attention", "module", variables)
    assert found["parent"] == found["afterwards"] == found["flashgen.runtime.request"] == "result"
    for module in ("cache.store", "compiler.nvrtc", "devices.emulated", "emulator.scheduler"):
        assert found[f"flashgen.{module}"] == "refused"


@pytest.mark.slow
@pytest.mark.parametrize("device", ["emu:a100", "cuda:0"])
@pytest.mark.parametrize("call", ["attention", "load(problem)", "warmup(problem) or attention"])
def test_at_every_function_with_the_check_running(tmp_path, call, device):
    found = outcomes(call, "function", {**environment(), "FLASHGEN_DEVICE": device, "FLASHGEN_CACHE": str(tmp_path)})
    assert found["flashgen.checking.worker._exchange"] == "refused"
    assert (found["parent"], found["afterwards"]) == ("result", "refused" if device == "cuda:0" else "result")
