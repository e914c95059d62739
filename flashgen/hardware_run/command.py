"""Spend at most 25 minutes on this machine's first GPU, and leave FOLDER/flashgen-gpu.tar.gz.

It uses no network, and runs this checkout's flashgen with the packages of the Python that runs it. A stage that fails
does not stop the next. Run it again with the same FOLDER, and the stages that measure go on where they stopped.
To leave a family of kernels out, set FLASHGEN_SKIP_FAMILIES=wgmma.
"""

# Only the standard library is imported here, so that a missing package costs a stage and not the archive.
import argparse
import json
import os
import signal
import sys
import tarfile
import time
from pathlib import Path
from typing import Any

from flashgen.hardware_run.layout import FOLDER, REPORTS, ROOT, SUMMARY
from flashgen.hardware_run.limits import Outcome, run_limited, worst

PROBE = "probe"  # every command starts with this stage
LIMITS = {  # in seconds
    PROBE: 60,
    "smoke": 60,
    "headline": 180,
    "tests": 200,
    "integrations": 180,
    "sanitizer": 100,
    "tune": 70,
    "bench": 100,
    "backward": 80,
    "flex": 120,
    "decode": 80,
    "serving": 80,
    "models": 70,
    "video": 50,
    "table": 40,
}
GRACE_SECONDS = 5  # the last part of a stage's limit, between SIGINT and SIGKILL
SHOWN_LINES = 6  # how much of a failed stage's log is printed
REBUILDABLE = ".cubin", ".ptx", ".cu"
KEPT_SETTINGS = "FLASHGEN_SKIP_FAMILIES", "FLASHGEN_NVRTC"  # they say what works on this machine


def run_stage(stage: str, work: Path, seconds: int, tiny: bool) -> Outcome:
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith("FLASHGEN_") or name in KEPT_SETTINGS
    }
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables.update(FLASHGEN_DEVICE="cuda:0", PYTHONUNBUFFERED="1")
    command = [sys.executable, "-m", __package__, stage, str(work), str(seconds), "tiny" if tiny else "full"]
    grace = min(GRACE_SECONDS, seconds / 4)
    with (work / f"{stage}.log").open("ab") as log:
        status = run_limited(command, seconds - grace, grace, cwd=ROOT, env=variables, stdout=log, stderr=log)
    if status is None:
        return Outcome.TIMED_OUT
    return Outcome(status) if status in list(Outcome) else Outcome.FAILED


def show(stage: str, work: Path, outcome: Outcome) -> None:
    """Prints the first speeds and any errors, because the terminal may be all that is kept from a rented machine."""
    if outcome > Outcome.UNFINISHED:
        for line in (work / f"{stage}.log").read_text(errors="replace").splitlines()[-SHOWN_LINES:]:
            print(f"    {line[:300]}")
    if stage == "headline" and (table := work / "headline.txt").exists():
        print(table.read_text())


def targets(stage: str, work: Path) -> list[dict[str, Any]]:
    """Returns the figures that a stage has measured beside their targets for an H100."""
    report = work / f"{stage}.json"
    return list(json.loads(report.read_bytes())["targets"]) if stage in REPORTS and report.exists() else []


def show_targets(work: Path) -> None:
    rows = [(stage, target) for stage in REPORTS for target in targets(stage, work)]
    if rows:
        print(
            f"{'stage':14}{'figure, beside its target for an H100':45}{'target':>8}{'mean':>8}{'lowest':>8}  reach it"
        )
    for stage, target in rows:
        figures = "".join(f"{target[name]:8.3g}" for name in ("at_least", "geometric_mean", "lowest"))
        print(f"{stage:14}{target['figure']:45}{figures}  {target['met']} of {target['problems']}")


def archive(work: Path) -> Path:
    """Writes the archive by an atomic rename, so that a machine which is shut down still leaves a whole one."""
    partial = work.with_suffix(".partial")
    with tarfile.open(partial, "w:gz") as tar:
        tar.add(work, FOLDER, filter=lambda member: None if member.name.endswith(REBUILDABLE) else member)
    return partial.replace(work.with_suffix(".tar.gz"))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("stages", metavar="STAGE", nargs="*", help=f"of {', '.join(LIMITS)}; by default all")
    parser.add_argument("--seconds", type=int, help="the limit of each stage, in place of its own")
    parser.add_argument("--tiny", action="store_true", help="rehearse with tiny problems, whose times mean nothing")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.stages) - set(LIMITS):
        parser.error(f"there is no stage {min(unknown)}: use {', '.join(LIMITS)}")
    if arguments.seconds is not None and not 1 <= arguments.seconds <= 10**6:
        parser.error("--seconds must be from 1 to 1000000")
    try:
        (arguments.folder / FOLDER).mkdir(parents=True, exist_ok=True)
        with (arguments.folder / FOLDER / SUMMARY).open("a+b") as summary:
            summary.seek(0)
            earlier = summary.read()
    except OSError as error:
        parser.error(f"cannot write to {arguments.folder}: {error.strerror}")
    if f'"tiny": {json.dumps(not arguments.tiny)}'.encode() in earlier:
        parser.error(f"{arguments.folder} holds a run {'without' if arguments.tiny else 'with'} --tiny: name another")
    return arguments


def interrupt_once(number: int, frame: object) -> None:
    """Interrupts only once, because `timeout` sends its signal twice and the second must not stop the archiving."""
    for each in signal.SIGINT, signal.SIGTERM:
        signal.signal(each, signal.SIG_IGN)
    raise KeyboardInterrupt


def main() -> int:
    arguments = parse_arguments()
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, interrupt_once)
    work, outcomes = arguments.folder.resolve() / FOLDER, []
    try:
        for stage in dict.fromkeys([PROBE, *(arguments.stages or LIMITS)]):
            start, seconds = time.monotonic(), arguments.seconds or LIMITS[stage]
            if stage == PROBE:  # the other stages rely on it
                seconds = max(seconds, LIMITS[PROBE])
            print(f"{stage:14}", end="", flush=True)
            outcomes.append(outcome := run_stage(stage, work, seconds, arguments.tiny))
            spent = round(time.monotonic() - start)
            line = {"stage": stage, "outcome": outcome.words, "seconds": spent, "tiny": arguments.tiny}
            with (work / SUMMARY).open("a") as file:
                print(json.dumps(line | {"targets": targets(stage, work)}), file=file)
            archive(work)
            print(f"{outcome.words:14}{spent} of {seconds} s")
            show(stage, work, outcome)
    except KeyboardInterrupt:
        print("interrupted")
        outcomes.append(Outcome.FAILED)
    show_targets(work)
    print(f"Logs, winners and tables: {archive(work)}")
    return int(worst(outcomes) >= Outcome.TIMED_OUT)
