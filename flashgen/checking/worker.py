"""A replaceable process that runs untested kernels. A crash ruins a CUDA context, and a hang never returns."""

import contextlib
import os
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from typing import IO, Any, Self, TypeVar, TypeVarTuple

from flashgen.devices import Device, device_serial, gpu_count, open_device
from flashgen.errors import DeviceError, DeviceMemoryError, FlashgenError, KernelError, KernelRefusedError

Args = TypeVarTuple("Args")
T = TypeVar("T")

START_SECONDS = 120.0
EXIT_SECONDS = 10.0
_ENDED = object()


class WorkerDied(DeviceError):
    """The child was killed, or ended by itself. A kernel cannot do that to a process, so none is blamed."""


class Hang(KernelError):
    """A job passed its deadline."""

    WORDS = "it was taken to hang"  # a logged trial is recognised as a hang by these words


class Worker:
    """Runs `job(device, *arguments)` in a child, which starts on first use and is replaced after any failure.

    Jobs and results are pickled over the child's own pipes. The child is started with `subprocess`, because
    `multiprocessing` would run the user's script again, and refuses to work in a daemon process.
    """

    def __init__(self, device: str) -> None:
        self._device = device
        self.job_seconds = 0.0  # how long the last job took that gave a result, without the child's start
        self._process: subprocess.Popen[bytes] | None = None
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._stderr: IO[bytes] | None = None

    @property
    def running(self) -> bool:
        return self._process is not None

    def run(self, seconds: float, job: Callable[[Device, *Args], T], *arguments: *Args) -> T:
        """Returns the job's result. KernelError blames the kernel; DeviceError says that it could not be tried."""
        try:
            process = self._process or self._start()
            start = time.monotonic()
            result: T = self._exchange(process, (job, arguments), seconds)
            self.job_seconds = time.monotonic() - start
            return result
        except BaseException:
            self.close()
            raise

    def run_retrying(self, seconds: float, job: Callable[[Device, *Args], T], *arguments: *Args) -> T:
        """Runs the job, and once more if the child dies. The job must need nothing from an earlier one."""
        with contextlib.suppress(WorkerDied):
            return self.run(seconds, job, *arguments)
        return self.run(seconds, job, *arguments)

    def close(self) -> None:
        """Kills the child. Another thread may call this to end a job."""
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                process.wait(EXIT_SECONDS)
                assert process.stdin is not None
                process.stdin.close()
        stderr, self._stderr = self._stderr, None
        if stderr is not None:
            stderr.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self) -> "subprocess.Popen[bytes]":
        # The reference's matrices are small, and BLAS threads that spin on busy cores make it many times slower.
        environment = (
            {"OPENBLAS_NUM_THREADS": "1"}
            | os.environ
            | {"PYTHONPATH": os.pathsep.join(str(path) or os.curdir for path in sys.path)}
            | {"FLASHGEN_RECORD": ""}  # the log is for the user's own calls
        )
        self._replies = queue.SimpleQueue()
        try:
            with contextlib.suppress(OSError):  # with no writable folder, a crash just goes unexplained
                self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
            process = self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as worker; worker.serve()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr or subprocess.DEVNULL,
                env=environment,
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
            threading.Thread(target=_receive, args=(process.stdout, self._replies.put), daemon=True).start()
            self._exchange(process, (self._device, device_serial(open_device(self._device))), START_SECONDS)
        except WorkerDied:
            raise
        except (OSError, FlashgenError) as error:
            raise DeviceError(f"the process that checks kernels could not start on {self._device}: {error}") from None
        return process

    def _exchange(self, process: "subprocess.Popen[bytes]", message: object, seconds: float) -> Any:
        assert process.stdin is not None
        if process.poll() is None:
            with contextlib.suppress(BrokenPipeError):  # the reply says why
                _send(process.stdin, message)
        try:
            reply = self._replies.get(timeout=seconds)
        except queue.Empty:
            raise Hang(f"no result after {seconds:.0f} s, so {Hang.WORDS}") from None
        if reply is _ENDED:
            with contextlib.suppress(subprocess.TimeoutExpired):  # a child that garbled its pipe is still alive
                process.wait(EXIT_SECONDS)
            raise WorkerDied(
                f"the process that checks kernels died with status {process.returncode}{self._last_stderr_line()}: "
                "see whether the machine is short of memory, and try again"
            )
        if isinstance(reply, FlashgenError):
            raise reply
        return reply

    def _last_stderr_line(self) -> str:
        if (stderr := self._stderr) is None:
            return ""
        stderr.seek(0)
        lines = stderr.read().decode(errors="replace").strip().splitlines()
        return f" ({lines[-1]})" if lines else ""


def _send(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def _receive(pipe: IO[bytes], deliver: Callable[[Any], None]) -> None:
    try:
        with pipe, contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                deliver(pickle.load(pipe))
    finally:
        deliver(_ENDED)


def serve() -> None:
    """Runs jobs in the child. It exits as soon as the parent's pipe closes, even in the middle of a hang."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must stay out of the replies
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def deliver(request: Any) -> None:
        if request is _ENDED:
            os._exit(0)
        requests.put(request)

    threading.Thread(target=_receive, args=(os.fdopen(os.dup(0), "rb"), deliver), daemon=True).start()
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    try:
        device = _same_device(*requests.get())
        device.free(device.allocate(1))  # a full or exclusive GPU fails here, before any kernel can be blamed
        _send(replies, None)
        while True:
            job, arguments = requests.get()
            _send(replies, job(device, *arguments))
    except MemoryError:
        _send(replies, DeviceMemoryError("the host ran out of memory: use a smaller problem"))
    except KernelRefusedError as error:
        _send(replies, KernelError(f"the driver refused the kernel ({error})"))
    except FlashgenError as error:
        _send(replies, error)


def _exit_with_parent(parent: int) -> None:
    """Exits when the parent dies. A process that the parent forked would keep the pipe open after that."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(0)


def _same_device(name: str, serial: str) -> Device:
    """Opens the parent's GPU, which has another index if CUDA_VISIBLE_DEVICES changed after the parent started CUDA."""
    for candidate in [name, *(f"cuda:{index}" for index in range(gpu_count()))] if serial else ():
        with contextlib.suppress(DeviceError):
            if device_serial(device := open_device(candidate)) == serial:
                return device
    device = open_device(name)
    if serial:
        raise DeviceError("CUDA_VISIBLE_DEVICES changed after CUDA had started, and now hides this GPU: set it earlier")
    return device
