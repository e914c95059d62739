"""Headless Chromium, driven through its DevTools protocol on a pair of pipes."""

import contextlib
import itertools
import json
import os
import select
import shutil
import subprocess

FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update", "--remote-debugging-pipe"),
)
SECONDS = 120


class Tab:
    def __init__(self, process):
        self._process, self._unread, self._ids, self._session = process, b"", itertools.count(1), {}
        self.events = []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Network", "Log"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        message = {"id": next(self._ids), "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        return self._until(lambda answer: answer.get("id") == message["id"])["result"]

    def open(self, path, width, scheme):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=900, deviceScaleFactor=1, mobile=False)
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        if not self.heard("Page.loadEventFired"):
            self._until(lambda event: event.get("method") == "Page.loadEventFired")

    def heard(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def evaluate(self, expression):
        return self.call("Runtime.evaluate", expression=expression, returnByValue=True)["result"]["value"]

    def _until(self, wanted):
        while True:
            while b"\0" not in self._unread:
                assert select.select([self._process.stdout], [], [], SECONDS)[0], "Chromium does not answer"
                chunk = self._process.stdout.read(2**16)
                assert chunk, "Chromium has ended"
                self._unread += chunk
            message, _, self._unread = self._unread.partition(b"\0")
            self.events.append(json.loads(message))
            if wanted(self.events[-1]):
                return self.events[-1]


@contextlib.contextmanager
def chromium(profile):
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert program, "this test needs Chromium on PATH: apt-get install chromium"
    sandbox = ["--no-sandbox"] if os.geteuid() == 0 else []  # it refuses to start as root otherwise
    # It reads descriptor 3 and writes 4.
    command = "sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null', "sh", program, *FLAGS, *sandbox
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([*command, f"--user-data-dir={profile}"], **pipes) as process:
        try:
            yield Tab(process)
        finally:
            process.terminate()
