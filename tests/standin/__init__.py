"""A stand-in NVIDIA driver: the real `cuda.bindings` load it as libcuda.so.1, and it runs kernels on the emulator.

A process keeps the first driver that it loads, so the stand-in is only ever used in a child process. Either start one
with `subprocess.run(..., env=environment())`, or decorate a test with `@on_standin()`.
"""

import atexit
import ctypes
import functools
import importlib
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import traceback
from pathlib import Path

OPTIONS_VARIABLE = "STANDIN_DRIVER"
_HERE = Path(__file__).parent
_TIME_LIMIT = 300


@functools.cache
def _build(driver_major):
    folder = _new_folder()
    for name in ("libcuda", "libnvidia-ml"):
        library = folder / f"{name}.so.1"
        if driver_major is None:
            library.touch()  # the loader stops at a broken file, so this hides a real driver too
        else:
            flags = ["-shared", "-fPIC", f"-DDRIVER_MAJOR={driver_major}", f"-Wl,-soname,{library.name}"]
            subprocess.run(["gcc", *flags, "-o", library, _HERE / f"{name}.c"], check=True)
    return folder


def _new_folder():
    folder = Path(tempfile.mkdtemp(prefix="standin-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def environment(
    *,
    driver=(13, 0),
    gpu="a100",
    gpus=2,
    memory_bytes=None,
    l2_bytes=None,
    sms=None,
    pools=True,
    idle=False,
    hang=None,
    exclusive=False,
    fail=None,
):
    """This process's environment, changed so that children and their children find the stand-in.

    driver: the CUDA version that it reports, or None for a machine with no driver.
    gpu, gpus: a key of `flashgen.gpus.GPUS`, and how many of them there are.
    memory_bytes, l2_bytes, sms: in place of that model's. A small L2 keeps a timer's rotating buffers few, and few SMs
        keep the check's oversubscribed grid small.
    pools: whether it has the stream-ordered allocator.
    idle: launches do nothing and cost nothing, for measuring the caller.
    hang: a regular expression. A kernel whose module's PTX matches it never ends, and nor does a wait for it.
    exclusive: exclusive-process mode. Of the processes that share the result, one at a time has a context on a GPU.
    fail: the status that a function always returns, as in {"cuStreamSynchronize": "ECC_UNCORRECTABLE"}. A test on the
        stand-in may also change `tests.standin.machine.options()["fail"]` as it goes.
    """
    options = {
        "driver": driver,
        "gpu": gpu,
        "gpus": gpus,
        "memory_bytes": memory_bytes,
        "l2_bytes": l2_bytes,
        "sms": sms,
        "pools": pools,
        "idle": idle,
        "hang": hang,
        "locks": str(_new_folder()) if exclusive else None,
        "fail": fail or {},
    }
    variables = {**os.environ, OPTIONS_VARIABLE: json.dumps(options)}
    for name, folder in (("LD_LIBRARY_PATH", _build(driver and driver[0])), ("PYTHONPATH", _HERE.parents[1])):
        variables[name] = os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))
    return variables


def environment_for_c(**options):
    """The same for a program that is not Python. The stand-in then starts this Python's shared library."""
    library = Path(*map(sysconfig.get_config_var, ("LIBDIR", "INSTSONAME")))
    variables = environment(**options)
    path = os.pathsep.join([variables["PYTHONPATH"], *filter(None, sys.path)])
    return {**variables, "LD_PRELOAD": str(library), "PYTHONHOME": sys.base_prefix, "PYTHONPATH": path}


def on_standin(*, verify=False, **options):
    """Run the test in a fresh process that has the stand-in, with `environment`'s options.

    Its arguments are pickled, so it can take parameters and `tmp_path` but no `monkeypatch`: it needs none, as nothing
    that it changes outlives it. `verify` turns on the check before a kernel's first use.
    """

    def decorate(test):
        @functools.wraps(test)
        def in_child(**arguments):
            variables = {**environment(**options), "FLASHGEN_VERIFY": str(int(verify))}
            variables.pop("FLASHGEN_DEVICE", None)
            _run_in_child(variables, test.__module__, test.__name__, arguments)

        return in_child

    return decorate


def _run_in_child(*arguments):
    # Children are forked from a server that has paid for the imports and has never touched a driver.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "ml_dtypes", "cuda.bindings.driver", "flashgen.api", "jinja2"])
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(sender, *arguments))
    child.start()
    sender.close()
    try:
        failure = receiver.recv() if receiver.poll(_TIME_LIMIT) else "the test hung"
    except EOFError:
        failure = "the test's process died"
    finally:
        child.kill()
        child.join()
    if failure:
        raise AssertionError(failure)


def _child(sender, variables, module, name, arguments):
    os.environ.clear()
    os.environ.update(variables)
    # The loader read its search path when the server started, but it prefers a library that is already loaded.
    for library in Path(variables["LD_LIBRARY_PATH"].split(os.pathsep)[0]).iterdir():
        ctypes.CDLL(str(library))
    try:
        getattr(importlib.import_module(module), name).__wrapped__(**arguments)
    except BaseException:
        faults = sys.modules["tests.standin.machine"].FAULTS if "tests.standin.machine" in sys.modules else []
        sender.send("\n".join([traceback.format_exc(), *faults]))
    else:
        sender.send(None)
