"""The parts of .ci/gpu: its limits, its problems, the probe, and the way that it runs tests."""

import contextlib
import json
import os
import sys
import time
from types import SimpleNamespace

import pytest

from flashgen import bench
from flashgen.bench.suites import ODD_HEAD_DIMS, standard_problem
from flashgen.compiler import Binary, compile_source
from flashgen.devices import open_device
from flashgen.errors import KernelError
from flashgen.gpus import GPUS
from flashgen.hardware_run import checks, probe, speeds, table
from flashgen.hardware_run.command import LIMITS
from flashgen.hardware_run.layout import REPORTS
from flashgen.hardware_run.limits import Outcome, run_limited
from flashgen.hardware_run.problems import TINY, TINY_BACKWARD, Problems
from flashgen.hardware_run.run import StageContext
from flashgen.kernels import default_variant, families, variants
from flashgen.kernels.hopper import HopperVariant
from flashgen.runtime.selection import Choice
from tests.standin import on_standin

# As the manual divides them, for a machine that allows 10 minutes for each command.
COMMANDS = (
    "smoke headline tune bench backward",
    "tests integrations sanitizer",
    "flex decode serving models video table",
)


def test_the_limits_of_the_stages():
    assert list(LIMITS)[:3] == ["probe", "smoke", "headline"] and LIMITS["headline"] <= 180
    assert sum(LIMITS.values()) <= 24.5 * 60
    assert sorted(["probe", *" ".join(COMMANDS).split()]) == sorted(LIMITS)
    assert all(sum(LIMITS[stage] for stage in ["probe", *command.split()]) <= 550 for command in COMMANDS)
    assert {"probe", "table", *checks.STAGES, *speeds.STAGES} == {"small_cases", *LIMITS} > set(REPORTS)


@pytest.mark.parametrize("gpu", ["t4", "h100"])
def test_the_headline_has_a_shape_for_each_goal_and_a_budget_that_fits(gpu):
    problems = Problems(GPUS[gpu], tiny=False)
    shapes = list(problems.headline().problems)
    assert len(shapes) == 6 and set(shapes[:5]) < problems.suite("standard").problems.keys() and shapes[5].backward
    assert {(128, True), (128, False), (64, False)} < {(shape.head_dim, shape.causal) for shape in shapes}
    assert any(shape.causal and shape.seqlen_q <= 1024 for shape in shapes)
    assert any(shape.head_dim in ODD_HEAD_DIMS for shape in shapes)
    assert min(speeds.HEADLINE_PLAN.trials, speeds.TUNE_PLAN.trials) >= 20
    assert len(shapes) * (speeds.HEADLINE_PLAN.seconds + speeds.OVERHEAD_SECONDS) <= LIMITS["headline"] - 12
    for name in "standard", "backward", "flex", "decode", "models", "video":
        assert problems.suite(name).problems.keys() <= set(problems.to_tune())
    serving = problems.suite("serving")
    assert serving.problems.keys() - set(problems.to_tune()) == serving.problems.keys() & serving.mixes.keys() != set()
    assert all((checks.TESTS / name).exists() for name in (*checks.FIRST_TESTS, *checks.INTEGRATION_TESTS))


@pytest.mark.slow
def test_the_smoke_stage_reaches_each_path_of_an_h100():
    gpu, unbuilt = GPUS["h100"], Binary("", "", "", b"", "")
    chosen = [default_variant(problem, gpu, lambda _: unbuilt)[0] for problem in Problems(gpu, tiny=False).featured()]
    hopper = [variant for variant in chosen if isinstance(variant, HopperVariant)]
    paths = {
        "pages by TMA": any(variant.paged_tma for variant in hopper),
        "pages by cp.async": any(variant.gathers_kv for variant in hopper),
        "packed heads": any(variant.gathers_q for variant in hopper),
        "balancing": any(variant.balances for variant in hopper),
        "latent": any(variant.spec.shared_kv for variant in hopper),
        "FP8 at head dim 256": any(variant.transposes_v and variant.width == 256 for variant in hopper),
        "an FP8 cache": any(variant.kv_itemsize < variant.itemsize for variant in chosen),
        "warps that share keys": any(getattr(variant, "kv_warps", 1) > 1 for variant in chosen),
        "a dense call in splits": any(variant.splits_kv and not variant.spec.ragged for variant in chosen),
        "a cache in splits": any(variant.splits > 1 and variant.spec.kvcache for variant in chosen),
    }
    assert [path for path, reached in paths.items() if not reached] == []


def test_the_smoke_stage_has_the_widest_tiles_and_no_check_that_is_slow_on_the_host():
    featured = Problems(GPUS["h100"], tiny=False).featured()
    widest = {(problem.dtype, problem.backward) for problem in featured if problem.head_dim == problem.value_dim == 256}
    assert widest == {("fp8", False), ("bf16", True)}
    assert max(problem.spec.group for problem in featured) <= 16


def test_a_saved_time_lapses_when_its_kernel_is_edited(tmp_path, monkeypatch):
    device, timed = open_device("emu:h100"), []
    run = SimpleNamespace(folder=tmp_path, device=device, worker=None, prepare_timing=lambda backward: None)
    variant = variants(TINY, device.gpu, {"family": "simt"})[0]

    def measure(session, problem, model, mix):
        timed.append(cubin)
        return bench.Cell(problem, "default", variant.config, {bench.FLASHGEN: bench.Entry("ok", time_ms=1.0)})

    monkeypatch.setattr(bench.Session, "measure", measure)
    monkeypatch.setattr(speeds, "look_up", lambda *_: Choice(variant, SimpleNamespace(checksum=cubin), "default"))
    for cubin in "first", "first", "edited", "edited":
        assert speeds.Results(run, "bench", bench.Suite({TINY: ""}, {}), []).measure(TINY) == Outcome.PASSED, cubin
    assert timed == ["first", "edited"]


def test_the_sanitizer_finds_its_kernels_built_and_a_wrong_one_hides_no_other(tmp_path, monkeypatch):
    device, built, checked = open_device("emu:h100"), [], []
    run = SimpleNamespace(folder=tmp_path, device=device, tiny=True, seconds_left=600, prepare_checks=lambda: None)
    run.problems = Problems(device.gpu, tiny=True)

    def run_check(device, variant, *arguments):
        checked.append(variant)
        raise KernelError("wrong result")

    def build(problem, gpu, build_kernel, pins):
        built.append((problem, pins["family"]))
        return (problem, pins["family"]), None

    monkeypatch.setattr(checks, "default_variant", build)
    monkeypatch.setattr(checks, "run_check", run_check)
    monkeypatch.setattr(checks, "until", contextlib.nullcontext)  # pytest's own timeout may use the alarm
    monkeypatch.setattr(checks.shutil, "which", lambda *_, **__: "compute-sanitizer")
    monkeypatch.setattr(checks, "run_limited", lambda *_: 0)
    checks.sanitizer(run)
    ahead = set(built)
    assert checks.small_cases(run) == Outcome.FAILED
    assert set(checked) == ahead and len(checked) == 8


def test_the_tables_vary_the_knobs_that_have_no_published_gain():
    gpu = GPUS["h100"]
    _, chosen = table.subspace(variants(standard_problem(gpu, 64, False, 1024), gpu), table.CONFIGS)
    assert len(chosen) <= table.CONFIGS
    for knob in ("late_wait", "lazy_rescale", "persistent", "cluster", "polynomial_eighths"):
        assert {variant.config[knob] for variant in chosen[:10]} == set(chosen[0].space[knob])


@on_standin(idle=True)
def test_a_driver_that_skips_the_work_earns_no_rate():
    device = open_device("cuda:0")
    assert probe.multiply_adds_per_second(device, compile_source(probe._SOURCE, device.gpu.target)) == 0


def test_a_device_that_is_fast_and_right_counts_as_a_gpu():
    """Its launches take no time, and it gets its results by squaring the step, which the probe does not."""
    launches = []

    def download(at, out):
        factor, steps = (scalar.value for scalar in launches[-1].scalars)
        term = 1
        for _ in range(steps.bit_length() - 1):
            factor, term = factor * factor % 2**32, (factor * term + term) % 2**32
        out[:] = [(x * factor + term) % 2**32 for x in range(out.shape[1])]

    def nothing(*arguments):
        return None

    device = SimpleNamespace(
        **dict.fromkeys(("allocate", "upload", "synchronize", "free"), nothing),
        bind=lambda binary, launch: launches.append(launch) or nothing,
        download=download,
    )
    assert probe.multiply_adds_per_second(device, None) > probe.LEAST_MULTIPLY_ADDS_PER_SECOND
    work = launches[-1].blocks * launches[-1].threads * launches[-1].scalars[1].value
    assert work / probe.LEAST_MULTIPLY_ADDS_PER_SECOND > 0.15  # seconds that a real GPU may take, and still count


@pytest.mark.slow
@on_standin(gpus=1, hang=r"(?s)\A(?=.*\.entry attention_backward)(?=.*mma\.sync)")
def test_a_hang_in_one_pass_leaves_the_family_out_until_its_kernel_changes(tmp_path):
    def new_command():
        os.environ.pop("FLASHGEN_SKIP_FAMILIES", None)
        return StageContext(tmp_path, time.monotonic() + 600, tiny=True)

    def served(run, problem):
        return run.prepare_timing(problem.backward).path.name, families(problem.spec, run.device.gpu)

    probe.SHORT_CHECK_SECONDS = 5
    with new_command() as run:
        assert probe.probe(run) == Outcome.FAILED
    machine = json.loads((tmp_path / "machines.jsonl").read_text())
    assert 0 < machine["multiply_adds_per_second"] < probe.LEAST_MULTIPLY_ADDS_PER_SECOND / 10

    run = new_command()
    assert [failure[:3] for failure in run.failures] == [("mma", True, True)]
    assert served(run, TINY) == ("cache", ["mma", "simt"])
    assert served(run, TINY_BACKWARD) == ("cache-without-mma", ["simt"])
    run.prepare_checks()
    assert os.environ["FLASHGEN_SKIP_FAMILIES"] == "mma"

    gated = []
    probe.short_check, probe._record_machine = (lambda run, variant, binary: gated.append(variant)), (lambda run: None)
    assert probe.probe(new_command()) == Outcome.FAILED and len(gated) == 3
    run = new_command()
    run.failures = [run.failures[0]._replace(cubin_sha256="of the kernel before a fix")]
    assert probe.probe(run) == Outcome.PASSED and not new_command().failures


@on_standin(gpu="h100", gpus=1)
def test_a_family_that_is_left_out_by_hand_takes_no_other_with_it(tmp_path):
    os.environ["FLASHGEN_SKIP_FAMILIES"] = " WGMMA,"
    run = StageContext(tmp_path, 0, tiny=True)
    assert run.prepare_timing(backward=False).path.name == "cache-without-wgmma"
    assert families(TINY.spec, run.device.gpu) == ["mma", "simt"]


@pytest.mark.parametrize("handler", ["default_int_handler", "SIG_IGN"])
def test_a_command_that_is_cut_short_gets_sigint_and_then_sigkill(handler, tmp_path):
    code = (
        f"import os, signal, time; signal.signal(signal.SIGINT, signal.{handler}); print(os.getpid()); time.sleep(99)"
    )
    with (tmp_path / "log").open("w") as log:
        assert run_limited([sys.executable, "-uS", "-c", code], 1.5, 1, stdout=log, stderr=log) is None
    pid, _, traceback = (tmp_path / "log").read_text().partition("\n")
    assert ("KeyboardInterrupt" in traceback) == (handler != "SIG_IGN")
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)


def run_test_files(folder, seconds, **files):
    for name, text in files.items():
        (folder / f"test_{name}.py").write_text(f"import pytest, signal, time\npytestmark = pytest.mark.gpu\n{text}\n")
    run = SimpleNamespace(folder=folder, seconds_left=seconds)
    return checks.run_tests(run, [folder / f"test_{name}.py" for name in files])


@pytest.mark.slow
def test_each_file_has_an_outcome_of_its_own(tmp_path, capfd):
    files = {
        "broken": "import no_such_module",
        "old": "pytest.importorskip('pytest', minversion='999')\ndef test(): pass",
        "skipping": "def test(): pytest.skip('no GPU')",
        "fine": "def test(): pass\ndef test_other(): pytest.skip('one GPU')",
    }
    assert run_test_files(tmp_path, 300, **files) == Outcome.FAILED
    assert capfd.readouterr().out.splitlines()[-4:] == [
        "test_broken.py: failed",
        "test_old.py: tool missing",
        "test_skipping.py: tool missing",
        "test_fine.py: passed",
    ]


@pytest.mark.slow
def test_tests_that_are_cut_short_keep_their_tracebacks(tmp_path, capfd):
    text = """
def test_wrong(): assert 6 * 7 == 41
@pytest.mark.parametrize("n", range(20))
def test_stuck(n): signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(600)  # as in a call to the driver"""
    assert run_test_files(tmp_path, 40, slow=text) == Outcome.TIMED_OUT
    log = "".join(capfd.readouterr())
    assert "E   assert (6 * 7) == 41" in log and "in test_stuck" in log
