"""A cache and a bundle, and what the release said of them."""

import contextlib
import hashlib
import json
import re
import shutil
import sys
from pathlib import Path

import pytest

import flashgen
from tests.release.make_sources import at_start_of_kernels
from tests.release.using import command, inspect_trial, run, standin, trial_logs

SMALL = "--heads 2 --kv-heads 1 --seqlen 32 --head-dim 16"
OTHER_LINE = "// No release has this line."
SEARCHES = {
    "measured": f"{SMALL} --device cuda:0 --trials 5",
    "estimated": f"{SMALL} --device emu:t4 --trials 2",  # of the same problem on the same model
    "other templates": f"{SMALL} --causal --device emu:a100 --trials 2",
    "backward": f"{SMALL} --backward --varlen --dtype bf16 --top-left --alibi --device emu:a100 --trials 1",
    "features": "--heads 2 --seqlen-k 64 --head-dim 16 --value-dim 8 --kvcache --page-size 8 --window 20:3 "
    "--softcap 5 --sinks --device emu:h100 --trials 1",
}


def tune_with_faults():
    """`flashgen tune`, where the compiler makes one candidate spill, one crash and one not compile."""
    from cuda.bindings import nvrtc

    from flashgen.cli import app

    faults = iter(
        [
            str,  # the default
            lambda source: re.sub(r"__launch_bounds__\([^)]*\)", "__maxnreg__(32)", source),
            lambda source: at_start_of_kernels(source, "*(volatile int *)8 = 0;"),
            lambda source: source + "#error no",
        ]
    )
    create = nvrtc.nvrtcCreateProgram
    nvrtc.nvrtcCreateProgram = lambda source, *rest: create(next(faults, str)(source.decode()).encode(), *rest)
    app(["tune", *SEARCHES["measured"].split()])


@contextlib.contextmanager
def other_templates():
    originals = {path: path.read_text() for path in Path(flashgen.__file__).parents[1].glob("templates/**/*.cu.jinja")}
    for path, text in originals.items():
        path.write_text(f"{text}{OTHER_LINE}\n")
    yield
    for path, text in originals.items():
        path.write_text(text)


def make(folder):
    cache, logs = Path("cache"), {}
    for name, options in SEARCHES.items():
        print(name, flush=True)
        before = trial_logs(cache)
        if name == "measured":
            run(sys.executable, "-c", f"import {__name__} as m; m.tune_with_faults()", env=standin())
        elif name == "other templates":
            with other_templates():
                run(sys.executable, "-m", "flashgen", "tune", *options.split())
        else:
            command(f"tune {options}")
        ((path, trials),) = (log for log in trial_logs(cache).items() if log[0] not in before)
        assert name != "measured" or len({trial["outcome"] for trial in trials}) == 4, trials
        problem = re.sub(r" --trials \d+", "", options).replace("cuda:0", "emu:t4")
        sources = [inspect_trial(f"{problem} --cache scratch", trial)["cuda"] for trial in trials]
        sums = [None if name == "other templates" else hashlib.sha256(text.encode()).hexdigest() for text in sources]
        logs[name] = {"options": options, "problem": problem, "log": path, "source_sha256": sums}

    source = command(f"inspect {SMALL} --set family=simt --device emu:t4 --cache scratch")["cuda"]
    Path("wrong.cu").write_text(at_start_of_kernels(source, "return;"))
    with pytest.raises(flashgen.FlashgenError, match="failed"):  # and the verdict is stored
        command("verify --source wrong.cu --device emu:t4")

    # A record lasts without its kernel. To stay small, this keeps the T4's and the one from other templates.
    for path in cache.glob("kernels/*.cu"):
        if "sm_75" not in path.name and (OTHER_LINE not in path.read_text() or path.name.startswith("copy")):
            for file in path.parent.glob(f"{path.stem}.*"):
                file.unlink()

    said = {
        "searches": logs,
        "exported": command("cache export bundle.zip --device emu:t4"),
        "listed": [record for record in command("list") if record["place"] == "cache"],
        "reported": [
            {key: search[key] for key in ("origin", "winner", "trials")}
            for search in command("report")["searches"]
            if search["place"] == "cache"
        ],
    }
    (folder / "said.json").write_text(json.dumps(said, indent=1))
    shutil.copytree(cache, folder / "cache")
    for file in ("bundle.zip", "wrong.cu"):
        shutil.copy(file, folder)
