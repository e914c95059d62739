"""The stages of .ci/gpu, which runs each as `gpu_stages.py STAGE FOLDER SECONDS full|tiny` and enforces the limit."""

import importlib.util
import itertools
import os
import shutil
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpu_bench import run_suite
from gpu_limits import FAILED, PASSED, TOOL_MISSING, UNFINISHED, until, worst
from gpu_problems import Problems
from gpu_table import write_table

from flashgen import tuning
from flashgen.cache import Cache
from flashgen.checking import Worker, deadline, run_gate, verdicts
from flashgen.devices import open_device
from flashgen.errors import FlashgenError
from flashgen.kernels import default_variant, families
from flashgen.tuning.compiling import compile_threads

WIND_DOWN_SECONDS = 15  # before the limit: for the start-up that came before the clock, and for writing results
TABLE_CONFIGS = 150  # for each of two shapes
INTEGRATION_TESTS = {"test_training.py": "torch", "test_integrations.py": "transformers"}  # with what each imports


def run(*command):
    print("$", *command)
    return FAILED if subprocess.run(command).returncode else PASSED


def gpu_tests(integrations):
    """Files with no such test are left alone, because they import tools that a GPU machine need not have."""
    every = sorted(Path("tests").rglob("test_*.py"))
    files = (path for path in every if path.parent.name == "gpu" or "mark.gpu" in path.read_text())
    chosen = [path for path in files if (path.name in INTEGRATION_TESTS) == integrations]
    needs = {path: {"pytest", INTEGRATION_TESTS.get(path.name, "pytest")} for path in chosen}
    missing = {tool for tools in needs.values() for tool in tools if not importlib.util.find_spec(tool)}
    for tool in missing:
        print(f"{tool} is not installed, so the gpu tests that need it did not run.")
    statuses = [TOOL_MISSING] if missing else []
    if ready := [path for path in chosen if not needs[path] & missing]:
        statuses.append(run(sys.executable, "-m", "pytest", "-v", "-ra", "-m", "gpu", "-p", "no:cacheprovider", *ready))
    return worst(statuses)


class Stages:
    """Each stage gives its exit status."""

    def __init__(self, folder, seconds, size):
        self.folder, self.size, self.tiny = Path(folder), size, size == "tiny"
        self.seconds = max(int(seconds) - WIND_DOWN_SECONDS, int(seconds) / 2)
        self.device, self.cache = open_device("cuda:0"), Cache()
        self.problems = Problems(self.device.gpu, self.tiny)
        if self.tiny:  # behind a rehearsal's driver there may be the emulator
            verdicts.GPU_SECONDS = verdicts.EMULATOR_SECONDS

    def _default(self, problem, family=None):
        return default_variant(problem, self.device.gpu, self.cache.build_kernel, family and {"family": family})

    def smoke(self):
        """Each family, and then each feature's default kernel through the short gate."""
        end = time.monotonic() + self.seconds
        for tool, *arguments in (["git", "describe", "--always", "--dirty"], ["nvidia-smi"]):
            if shutil.which(tool):
                run(tool, *arguments)
        problems = self.problems.featured()
        with ThreadPoolExecutor(compile_threads()) as pool, Worker(self.device.name) as worker:
            builds = [pool.submit(self._default, problem) for problem in problems]
            statuses = [run(sys.executable, "-m", "flashgen", "doctor")]
            with until(end - time.monotonic()):
                for problem, build in zip(problems, builds, strict=True):
                    statuses.append(self._gate(worker, problem, build))
            pool.shutdown(cancel_futures=True)
        return worst([*statuses, PASSED if len(statuses) > len(problems) else UNFINISHED])

    def _gate(self, worker, problem, build):
        print(f"{problem.kind}: ", end="")
        try:
            variant, binary = build.result()
            worker.run(deadline(self.device), run_gate, variant, binary, "short", None)
        except FlashgenError as error:
            print(f"FAILED: {error}")
            worker.close()
            return FAILED
        print(f"passed, {variant}")
        return PASSED

    def tests(self):
        probed = run(sys.executable, "-m", "flashgen", "doctor", "--report", self.folder / "doctor.json")
        return worst([probed, gpu_tests(integrations=False)])

    def integrations(self):
        return gpu_tests(integrations=True)

    def sanitizer(self):
        folders = os.environ.get("PATH", ""), str(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin"))
        program = shutil.which("compute-sanitizer", path=os.pathsep.join(folders))
        if not program:
            print("compute-sanitizer is in neither PATH nor CUDA_HOME/bin, so nothing was checked.")
            return TOOL_MISSING
        # Some driver calls fail by design, as when the bindings look up a newer function. flashgen checks its own.
        tools = ["memcheck", "--report-api-errors", "no"], ["synccheck"], ["racecheck"]
        end, finished, statuses = time.monotonic() + self.seconds, self.folder / "small_cases.finished", []
        for number, tool in enumerate(tools):
            share = int((end - time.monotonic()) / (len(tools) - number))
            cases = sys.executable, __file__, "small_cases", self.folder, str(share), self.size
            status = run(program, "--error-exitcode", "1", "--tool", *tool, *cases)
            statuses.append(status or (PASSED if finished.exists() else UNFINISHED))
            finished.unlink(missing_ok=True)
        return worst(statuses)

    def small_cases(self):
        """What the sanitizer watches, in this very process: the short gate of each family, and then of each feature.

        It exits with 0 even when cut short, because only then does the sanitizer's own verdict become the exit status.
        """
        gpu, featured = self.device.gpu, [(problem, None) for problem in self.problems.featured()]
        plain = [[(problem, family) for family in families(problem.kind, gpu)] for problem in self.problems.plain()]
        with until(self.seconds):
            for problem, family in itertools.chain(*plain[:2], featured, *plain[2:]):
                variant, binary = self._default(problem, family)
                print(f"{problem.kind}, {variant}")
                run_gate(self.device, variant, binary, "short", None)
            (self.folder / "small_cases.finished").touch()
        return PASSED

    def tune(self):
        """First whatever no measurement serves yet, and then each problem that has no winner of its own."""
        status = PASSED
        trials, seconds = (2, None) if self.tiny else (None, self.seconds / 60)
        problems = self.problems.to_tune()
        with until(self.seconds), warnings.catch_warnings(record=True) as heard:
            for own in (False, True):
                for problem in (problem for problem in problems if not self._is_tuned(problem, own)):
                    try:
                        winner = tuning.tune(problem, trials=trials, budget=seconds)
                        print(f"{problem}: {winner.time_ms} ms after {winner.trials} trials, {winner.config}")
                    except FlashgenError as error:
                        status = FAILED
                        print(f"{problem}: {error}")
        for warning in heard:
            print(warning.message)
        rejected = any("REJECTED" in str(warning.message) for warning in heard)
        done = all(self._is_tuned(problem, own=True) for problem in problems)
        return FAILED if rejected else status or (PASSED if done else UNFINISHED)

    def _is_tuned(self, problem, own):
        winners = (winner for winner in self.cache.winners_for(problem, self.device.gpu) if winner.origin == "measured")
        return any(winner.problem.bucket == problem.bucket or not own for winner in winners)

    def bench(self):
        return self._bench("standard", "bench.json", shuffled=True)

    def backward(self):
        return self._bench("backward", "backward.json", shuffled=True)

    def decode(self):
        return self._bench("decode", "decode.json")

    def models(self):
        return self._bench("models", "models.json")

    def video(self):
        return self._bench("video", "video.json")

    def _bench(self, name, file, shuffled=False):
        return run_suite(self.device, self.cache, self.problems.suite(name), self.folder / file, self.seconds, shuffled)

    def table(self):
        shapes = self.problems.to_tabulate()
        limits = self.seconds / len(shapes), 3 if self.tiny else TABLE_CONFIGS
        return worst(
            write_table(self.device, self.folder, f"table-{number}", problem, *limits)
            for number, problem in enumerate(shapes, 1)
        )


if __name__ == "__main__":
    stage, *arguments = sys.argv[1:]
    try:
        sys.exit(getattr(Stages(*arguments), stage)())
    except FlashgenError as error:
        sys.exit(f"error: {error}")
