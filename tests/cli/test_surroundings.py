"""Commands under closed streams, full disks and signals."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from flashgen.cache import Cache, Trial
from tests.cache.records import GPU, PROBLEM, fill

FLASHGEN = f'"{sys.executable}" -m flashgen'

# It stops before each of the named calls, says so, and waits for a line.
PAUSING = """
import importlib, sys
from flashgen import cli

def pause_before(module, name):
    function = getattr(module, name)
    def paused(*given, **options):
        print(name, flush=True)
        sys.stdin.readline()
        return function(*given, **options)
    setattr(module, name, paused)

for call in sys.argv.pop(1).split():
    module, _, name = call.rpartition(".")
    pause_before(importlib.import_module(module), name)
cli.main()
"""
MERGE, REMOVE = "flashgen.cache.bundles.merge", "shutil.rmtree"


def shell(line):
    return subprocess.run(["bash", "-c", line], capture_output=True, text=True)


@pytest.fixture
def bundle(flashgen, caches):
    fill(caches[0])
    assert flashgen("cache export b.zip").status == 0


@pytest.fixture
def importing(bundle, tmp_path):
    (tmp_path / "tmp").mkdir()

    def start(pauses, *prefix):
        command = [*prefix, sys.executable, "-c", PAUSING, pauses, "cache", "import", "b.zip", "--cache", "new"]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        variables = {**os.environ, "TMPDIR": str(tmp_path / "tmp")}
        # Under nohup, the child would inherit a SIGHUP that is ignored.
        child = subprocess.Popen(
            command, text=True, env=variables, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL), **pipes
        )
        assert child.stdout.readline() and list(Path("tmp").iterdir())
        return child

    return start


@pytest.mark.parametrize("stderr", ["2>&-", "2>/dev/full"])
def test_notes_with_nowhere_to_go_stay_out_of_the_json(bundle, stderr):
    child = shell(f"{FLASHGEN} cache import b.zip --cache new --json {stderr}")
    assert child.returncode == 0 and json.loads(child.stdout)["winners"] == {"added": 1}


def test_no_file_takes_the_number_of_a_closed_stream(tmp_path):
    script = """if True:
        import os, sys
        from flashgen import checking, cli
        def run(arguments):
            with open(sys.argv[1], "w") as file, checking.Worker("emu:t4") as worker:
                print("a result"), os.write(1, b"from a library"), os.write(2, b"from a library")
                file.write(worker.run(60, getattr, "name"))
        cli.run = run
        cli.main()"""
    assert shell(f"\"{sys.executable}\" -c '{script}' {tmp_path}/file <&- >&- 2>&-").returncode == 0
    assert (tmp_path / "file").read_text() == "emu:t4"


def test_a_path_that_stdout_cannot_encode_is_escaped(bundle):
    child = shell(f"PYTHONUTF8=1 PYTHONIOENCODING=ascii {FLASHGEN} cache export $'\\xc3\\xa9\\xff.zip'")
    assert child.returncode == 0 and child.stdout.startswith(r"Wrote \xe9\udcff.zip"), child.stderr


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_short_write_to_stdout_is_an_error(bundle, unbuffered):
    Path("out").write_bytes(bytes(1020))
    script = "from flashgen import cli; cli.print = lambda text: cli.sys.stdout.write(text)"
    child = shell(
        f"ulimit -f 1; PYTHONUNBUFFERED={unbuffered} \"{sys.executable}\" -c '{script}; cli.main()' --version >> out"
    )
    assert (child.returncode, child.stderr) == (1, "error: [Errno 27] File too large\n")


def test_a_short_write_to_a_file_is_an_error_and_leaves_no_half(bundle):
    child = shell(f"ulimit -f 1; {FLASHGEN} report")
    assert child.returncode == 1 and "File too large" in child.stderr and not Path("report.html").exists()


def test_a_short_write_to_a_trial_log_stops_an_import(flashgen, caches):
    theirs, ours = (cache.trial_log(PROBLEM, GPU, "hardware") for cache in (caches[0], Cache("new")))
    for log in theirs, ours:
        log.append(*(Trial({"n": n, "ours": log is ours}, "key", "ok", 1.0) for n in range(30)))
    assert ours.path.stat().st_size < 4096 < 2 * ours.path.stat().st_size
    flashgen("cache export b.zip")
    child = shell(f"ulimit -f 4; {FLASHGEN} cache import b.zip --cache new")
    assert child.returncode == 1 and "File too large" in child.stderr and "the import stopped" in child.stderr
    assert flashgen("cache import b.zip --cache new").status == 0 and len(ours.read()) == 60


@pytest.mark.parametrize(("number", "pause"), [(signal.SIGTERM, MERGE), (signal.SIGHUP, REMOVE)])
def test_a_signal_leaves_no_unpacked_bundle(importing, number, pause):
    with importing(f"{pause} {REMOVE}" if pause == MERGE else pause) as child:
        child.send_signal(number)
        assert child.stdout.readline() == "rmtree\n"
        child.send_signal(number)  # as `timeout` does
        assert child.communicate("\n") == ("", "")
    assert child.returncode == 128 + number and not list(Path("tmp").iterdir())


def test_nohup_still_outlives_a_hangup(importing):
    with importing(MERGE, "nohup") as child:
        child.send_signal(signal.SIGHUP)
        child.communicate("\n")
    assert child.returncode == 0 and len(list(Path("new/winners").rglob("*.json"))) == 1
