"""The stages that check correctness: the doctor, each feature's kernel, the `gpu` tests, and compute-sanitizer."""

import importlib.util
import itertools
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from xml.etree import ElementTree

from flashgen import cli
from flashgen.cache import Cache
from flashgen.checking import run_check
from flashgen.errors import FlashgenError, KernelError, KernelRefusedError
from flashgen.hardware_run.layout import ROOT
from flashgen.hardware_run.limits import Outcome, run_limited, until, worst
from flashgen.hardware_run.probe import short_check
from flashgen.hardware_run.run import StageContext
from flashgen.kernels import default_variant, families
from flashgen.problem import Problem
from flashgen.tuning.compiling import compile_threads

TESTS = ROOT / "tests" / "gpu"
INTEGRATION_TESTS = (
    "test_training.py",
    "test_integrations.py",
    "test_transformers.py",
    "test_programmable.py",
    "test_flash_attn_programs.py",
    "test_vllm.py",
)
FIRST_TESTS = "test_device.py", "test_pytorch.py", "test_serving.py"  # every other file of the folder follows these
TEST_PROCESSES = 4
FILE_SECONDS = 15  # the least time that is reserved for each remaining file
GRACE_SECONDS = 4


def smoke(run: StageContext) -> Outcome:
    """Runs the doctor, and then the short check on each feature's default kernel."""
    run.prepare_checks()
    for command in ["git", "describe", "--always", "--dirty"], ["nvidia-smi"]:
        if shutil.which(command[0]):
            subprocess.run(command)
    problems, outcomes = run.problems.featured(), []
    with ThreadPoolExecutor(compile_threads()) as pool:
        builds = [pool.submit(default_variant, problem, run.device.gpu, Cache().build_kernel) for problem in problems]
        with until(run.seconds_left):
            outcomes.append(_doctor())
            for problem, build in zip(problems, builds, strict=True):
                try:
                    outcomes.append(Outcome.FAILED if short_check(run, *build.result()) else Outcome.PASSED)
                except FlashgenError as error:
                    print(f"{problem.spec}: FAILED: {error}")
                    outcomes.append(Outcome.FAILED)
        pool.shutdown(cancel_futures=True)
    return worst([*outcomes, Outcome.PASSED if len(outcomes) > len(problems) else Outcome.UNFINISHED])


def tests(run: StageContext) -> Outcome:
    run.prepare_checks()
    probed = Outcome.TIMED_OUT
    with until(run.seconds_left / 2):
        probed = _doctor("--report", str(run.folder / "doctor.json"))
    others = sorted({path.name for path in TESTS.glob("test_*.py")} - {*FIRST_TESTS, *INTEGRATION_TESTS})
    return worst([probed, run_tests(run, [TESTS / name for name in (*FIRST_TESTS, *others)])])


def integrations(run: StageContext) -> Outcome:
    run.prepare_checks()
    return run_tests(run, [TESTS / name for name in INTEGRATION_TESTS])


def _doctor(*options: str) -> Outcome:
    """Runs `flashgen doctor` in this process, so that it uses this run's short timeout."""
    print("$ flashgen doctor", *options)
    return Outcome.FAILED if cli.run(["doctor", *options]) else Outcome.PASSED


def run_tests(run: StageContext, paths: list[Path]) -> Outcome:
    """Runs one pytest for each file, so that an import error or a sticky CUDA error affects no other file."""
    if not importlib.util.find_spec("pytest"):
        print("pytest is not installed, so no test ran.")
        return Outcome.TOOL_MISSING
    test_seconds = max(round(run.seconds_left / 2), 2)
    options = ["-v", "-ra", "-m", "gpu", "-p", "no:cacheprovider", "-p", f"{__package__}.pytest_plugin"]
    options += ["-o", f"faulthandler_timeout={test_seconds - 1}"]
    if importlib.util.find_spec("pytest_timeout"):  # a signal would wait for the driver's call to return
        options += ["--timeout", str(test_seconds), "--timeout-method", "thread"]
    if importlib.util.find_spec("xdist"):
        options += ["-n", str(min(TEST_PROCESSES, compile_threads()))]
    outcomes = []
    for number, path in enumerate(paths, 1):
        later = len(paths) - number
        seconds = max(run.seconds_left - later * FILE_SECONDS, run.seconds_left / (later + 1))
        outcomes.append(_pytest(path, options, run.folder / f"{path.stem}.xml", seconds))
    for path, outcome in zip(paths, outcomes, strict=True):
        print(f"{path.name}: {outcome.words}")
    return worst(outcomes)


def _pytest(path: Path, options: list[str], results: Path, seconds: float) -> Outcome:
    print("$ pytest", *options, path)
    command = [sys.executable, "-m", "pytest", *options, f"--junitxml={results}", str(path)]
    variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | os.environ  # or each JAX process takes 75% of the memory
    status = run_limited(command, seconds - GRACE_SECONDS, GRACE_SECONDS, env=variables)
    if status is None:
        return Outcome.TIMED_OUT
    if status not in (0, 5):  # pytest gives 5 when a whole file skips
        return Outcome.FAILED
    ran = any(case.find("skipped") is None for case in ElementTree.parse(results).iter("testcase"))
    return Outcome.PASSED if ran else Outcome.TOOL_MISSING


def sanitizer(run: StageContext) -> Outcome:
    folders = os.environ.get("PATH", ""), str(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin"))
    program = shutil.which("compute-sanitizer", path=os.pathsep.join(folders))
    if not program:
        print("compute-sanitizer is in neither PATH nor CUDA_HOME/bin, so nothing was checked.")
        return Outcome.TOOL_MISSING
    # Some driver calls fail by design, as when the bindings look up a newer function. flashgen checks its own.
    tools = ["memcheck", "--report-api-errors", "no"], ["synccheck"], ["racecheck"]
    run.prepare_checks()
    with ThreadPoolExecutor(compile_threads()) as pool:  # or each tool would spend its share on compiling, one by one
        builds = [
            pool.submit(default_variant, problem, run.device.gpu, Cache().build_kernel, {"family": family})
            for problem, family in _small_problems(run)
        ]
        wait(builds, run.seconds_left / 3)
        pool.shutdown(cancel_futures=True)
    finished, outcomes = run.folder / "small_cases.finished", []
    for number, tool in enumerate(tools):
        share, size = run.seconds_left / (len(tools) - number), "tiny" if run.tiny else "full"
        cases = [sys.executable, "-m", __package__, "small_cases", str(run.folder), str(int(share)), size]
        command = [program, "--error-exitcode", "1", "--tool", *tool, *cases]
        print("$", *command)
        finished.unlink(missing_ok=True)
        if (status := run_limited(command, share, GRACE_SECONDS / len(tools))) == 0:
            outcomes.append(Outcome.PASSED if finished.exists() else Outcome.UNFINISHED)
        else:
            outcomes.append(Outcome.TIMED_OUT if status is None else Outcome.FAILED)
    return worst(outcomes)


def _small_problems(run: StageContext) -> list[tuple[Problem, str | None]]:
    """Returns the problems of each family, and then of each feature with no family pinned."""
    featured = [(problem, None) for problem in run.problems.featured()]
    plain = [[(problem, name) for name in families(problem.spec, run.device.gpu)] for problem in run.problems.plain()]
    return list(itertools.chain(*plain[:2], featured, *plain[2:]))


def small_cases(run: StageContext) -> Outcome:
    """Runs the short checks in this process, for the sanitizer to watch.

    It exits with 0 even when cut short, because only then does the sanitizer's own verdict become the exit status.
    """
    run.prepare_checks()
    outcome = Outcome.PASSED
    with until(run.seconds_left):
        for problem, family in _small_problems(run):
            variant, binary = default_variant(problem, run.device.gpu, Cache().build_kernel, {"family": family})
            print(f"{problem.spec}, {variant}")
            try:
                run_check(run.device, variant, binary, "short", None)
            except (KernelError, KernelRefusedError) as error:
                print(f"FAILED: {error}")
                outcome = Outcome.FAILED
                run.device.synchronize()  # after a crash this raises, because no other kernel can run
        (run.folder / "small_cases.finished").touch()
    return outcome


STAGES: dict[str, Callable[[StageContext], Outcome]] = {
    stage.__name__: stage for stage in (smoke, tests, integrations, sanitizer, small_cases)
}
