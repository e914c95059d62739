"""A real Dask scheduler and its workers, on loopback only. The workers load this module, which scripts their check."""

import contextlib
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

from tests.tuning.faults import wait_for

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class DaskCluster(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        folder.mkdir()
        self.workers = {}

    def __enter__(self):
        super().__enter__()
        contact = self.folder / "scheduler.json"
        with contextlib.ExitStack() as on_failure:
            on_failure.push(self.__exit__)
            self.scheduler = self._start("scheduler", ["--port", "0", "--scheduler-file", contact], os.environ)
            wait_for(lambda: contact.exists() and contact.read_text().endswith("}"))
            on_failure.pop_all()
        self.address = json.loads(contact.read_text())["address"]
        return self

    def add_workers(self, *settings, environment=os.environ):
        """One worker for each dict of variables. Returns once the scheduler has them all."""
        log = self.folder / "scheduler.log"
        expected = log.read_text().count("Register worker") + len(settings)
        root = str(Path(__file__).parents[2])
        for variables in settings:
            usual = {"FLASHGEN_CACHE": str(self.folder / "cache"), "PYTHONPATH": root, "CLUSTER": str(self.folder)}
            options = ["--no-nanny", "--nthreads", "1", "--local-directory", self.folder, "--preload", __name__]
            worker = self._start("worker", [self.address, *options], {**environment, **usual, **variables})
            self.workers[worker.pid] = worker
        wait_for(lambda: log.read_text().count("Register worker") >= expected)

    def next_held(self):
        """The next worker to reach the full check of the problem that it was told to hold at."""
        (mark, *_) = wait_for(lambda: list(self.folder.glob("*.held")))
        mark.unlink()
        return self.workers[int(mark.stem)]

    def _start(self, role, arguments, variables):
        with (self.folder / f"{role}.log").open("ab") as log:
            command = [sys.executable, "-m", "dask", role, *LOOPBACK, *arguments]
            process = subprocess.Popen(command, stdout=log, stderr=log, env=variables, cwd=self.folder)
        self.callback(process.wait)
        self.callback(process.kill)
        return process


def dask_setup(worker):
    """HOLD is a length at whose full check the worker waits for ever. BREAK is one whose search raises. PRETEND changes
    what the worker says of its installation. LEASE is in seconds."""
    from flashgen.tuning import relay, search
    from tests.tuning import jobs

    real_verify, installed = search.verify, relay.installation

    def verify(*given):
        length = str(given[-1].seqlen_q)
        if length == os.environ.get("BREAK"):
            raise ZeroDivisionError("scripted")
        if length == os.environ.get("HOLD"):
            Path(os.environ["CLUSTER"], f"{os.getpid()}.held").touch()
            os.environ["HOLD"] = ""
            given[0].run(600, hang)
        return real_verify(*given)

    search.verify = verify
    jobs.install()
    relay.installation = lambda: installed() | json.loads(os.environ.get("PRETEND", "{}"))
    relay.LEASE_SECONDS = float(os.environ.get("LEASE", relay.LEASE_SECONDS))


def hang(device):
    threading.Event().wait()
