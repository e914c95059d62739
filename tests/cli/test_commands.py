import dataclasses
import io
import json
import re
from pathlib import Path

from flashgen.cache import Cache, store
from flashgen.checking import Verdict
from flashgen.cli import options
from flashgen.gpus import GPUS
from flashgen.kernels import describe, outline
from flashgen.kernels.copy import COPY_NAME
from flashgen.runtime.selection import look_up
from tests.cache.records import GPU, PROBLEM, config, winner
from tests.tuning.faults import compile_with_fault

SHAPE = "--heads 3 --seqlen 200 --head-dim 16"


def test_tune_shows_progress_then_the_winner_beside_the_default(flashgen, caches, passing_check, monkeypatch):
    monkeypatch.setattr("flashgen.cli.progress.LOG_SECONDS", -1)
    status, out, err = flashgen(f"tune {SHAPE} --trials 3")
    (stored,) = caches[0].winners_for(PROBLEM, GPU)
    title, best, default, *_, summary = out.splitlines()
    assert (status, title) == (0, f"{PROBLEM} on {GPU.name}")
    assert best.startswith("  winner") and default.startswith("  default")
    of_best, of_default, of_both = (set(part.split()) for part in re.split("  default|  both", out))
    assert {word for word in of_best | of_both if "=" in word} == set(describe(stored.config).split()[1:])
    assert {word for word in of_default | of_both if "=" in word} == set(describe(stored.default["config"]).split()[1:])
    assert "3 trials" in summary and "emulator" in summary
    assert re.search(r"trial +best +left +stage\n", err) and re.search(r"1/3 .* ms .* \d+ s ", err) and "3/3" in err
    assert all("(estimated)" in line for line in (out + err).splitlines() if " ms" in line)
    assert all(len(line) <= 80 for line in (out + err).splitlines() if not line.startswith("Cache: "))


def test_redrawing_the_progress_on_a_terminal_erases_no_result(flashgen, passing_check, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    terminal = Terminal()
    with monkeypatch.context() as patch:
        patch.setenv("TERM", "xterm")
        for stream in "sys.stdout", "sys.stderr":
            patch.setattr(stream, terminal)
        assert flashgen(f"tune {SHAPE} --dtype fp32 --batch 1,2 --trials 1").status == 0
    screen, row = [""], 0
    for piece in re.split(r"(\n|\x1b\[[\d;?]*[A-Za-z])", terminal.getvalue().replace("\r", "")):
        row += {"\n": 1, "\x1b[1A": -1}.get(piece, 0)
        screen += [""] * (row + 1 - len(screen))
        screen[row] = "" if piece == "\x1b[2K" else screen[row] + re.sub(r"\n|\x1b.*", "", piece)
    starts = [line.split()[0] for line in screen if line.strip() and not line.startswith("    ")]
    assert " ".join(starts).startswith("In " + "Tuning batch winner default both 1 " * 2 + "Cache:")
    assert "stage" in terminal.getvalue()


def test_tune_takes_lists_and_shares_its_budget(flashgen, passing_check):
    found = flashgen("tune --heads 3 --seqlen 200,201 --batch 1,2 --head-dim 16 --budget 0.001s --json").json
    sizes = [(record["problem"]["seqlen_q"], record["problem"]["batch"]) for record in found]
    assert sorted(sizes) == [(200, 1), (200, 2), (201, 1), (201, 2)]
    assert sum(record["trials"] for record in found) in (4, 5)  # the defaults, and at most one trial, which spends it


def test_tune_says_when_a_measurement_stands(flashgen, caches, passing_check):
    caches[0].store_winner(winner())
    _, out, err = flashgen(f"tune {SHAPE} --trials 1")
    assert "(measured)" in out and "an estimate does not replace" in err


def test_tune_fails_but_prints_its_winner_when_the_cache_cannot_be_written(flashgen, passing_check):
    Path("file").touch()
    status, out, err = flashgen(f"tune {SHAPE} --trials 2 --cache file/cache --json")
    assert (status, json.loads(out)[0]["trials"]) == (1, 2)
    assert err.count("warning: cannot write to the cache") == 1 and "FLASHGEN_CACHE or --cache" in err
    assert err.splitlines()[-1].startswith("error: the winner was not stored")


def test_without_a_gpu_the_emulator_is_chosen_aloud(flashgen, monkeypatch):
    monkeypatch.delenv("FLASHGEN_DEVICE")
    monkeypatch.setattr(options, "gpu_count", lambda: 0)
    result = flashgen(f"inspect {SHAPE} --set family=simt --json")
    assert result.json["gpu"] == GPUS["h100"].name
    assert "No GPU found" in result.err and "emu:h100" in result.err


def test_inspect_prints_each_form_of_the_stored_kernel(flashgen, caches):
    caches[0].store_winner(winner())
    binary = look_up(PROBLEM, GPU, caches[0]).binary
    assert flashgen(f"inspect {SHAPE}").out == binary.source
    assert flashgen(f"inspect {SHAPE} --emit PTX").out == binary.ptx
    assert "HMMA" in flashgen(f"inspect {SHAPE} --emit sass").out
    assert flashgen(f"inspect {SHAPE} --emit cubin -o kernel.cubin")[:2] == (0, "")
    assert Path("kernel.cubin").read_bytes() == binary.cubin
    shown = flashgen(f"inspect {SHAPE} --json").json
    assert (shown["origin"], shown["config"], shown["cuda"]) == ("measured", config(), binary.source)
    figures = flashgen(f"inspect {SHAPE} --emit stats --json").json
    assert (figures["registers"], figures["spill_bytes"]) == (binary.registers, 0)
    text = flashgen(f"inspect {SHAPE} --emit stats").out
    assert f"{figures['main_loop']['per_score']:.2f} instructions per score" in text and "(estimated)" in text


def test_inspect_counts_a_backward_kernels_main_entry(flashgen):
    lines = flashgen(f"inspect {SHAPE} --backward --emit stats").out
    assert "attention_backward, the main one, and " in lines and "prepare_rows" in lines
    assert "instructions per score" in lines and "HMMA" in lines and "RED" in lines


def test_inspect_warns_of_a_stored_failure(flashgen, caches):
    caches[0].store_winner(winner())
    assert "warning" not in flashgen(f"inspect {SHAPE}").err
    failure = dataclasses.asdict(Verdict(False, "short", "emulator", reason="wrong result"))
    caches[0].store_check(look_up(PROBLEM, GPU, caches[0]).binary, GPU, "emulator", failure)
    status, _, err = flashgen(f"inspect {SHAPE}")
    assert status == 0 and "failed its check on emu:a100" in err and "wrong result" in err


def test_inspect_says_which_tiles_its_count_is_for(flashgen):
    out = flashgen(f"inspect {SHAPE} --window 64 --set block_m=32,block_n=16 --emit stats").out
    assert "only for tiles that the window leaves unchanged" in out


def test_cache_build_adds_the_copy_kernels_for_the_device_and_for_built_targets(flashgen, caches):
    look_up(PROBLEM, GPU, caches[0], config())
    assert flashgen("cache build --device emu:t4").status == 0
    copies = (caches[0].path / "kernels").glob(f"{COPY_NAME}-*.cubin")
    assert sorted(path.name.split("-")[1] for path in copies) == ["sm_75", "sm_80"]


def test_inspect_pins_knobs(flashgen):
    shown = flashgen(f"inspect {SHAPE} --set block_m=32 --set Block-N=16,lazy_rescale=off --json").json
    assert shown["origin"] == "pinned"
    assert shown["config"].items() >= {"block_m": 32, "block_n": 16, "lazy_rescale": False}.items()


def test_list_shows_the_standing_winners_and_narrows(flashgen, caches):
    cache, shipped = caches
    assert flashgen("list --json").json == [] and "No winners" in flashgen("list").err
    for record in (winner(), winner(origin="estimated"), winner(gpu=GPUS["t4"], origin="estimated")):
        cache.store_winner(record)
    shipped.store_winner(winner(dataclasses.replace(PROBLEM, causal=True), origin="estimated"))
    shipped.store_winner(winner(gpu=GPUS["l40s"]))

    def listed(line):
        return [(row["place"], row["gpu"]["capability"], row["origin"]) for row in flashgen(f"{line} --json").json]

    assert listed("list") == [("cache", 80, "measured"), ("cache", 75, "estimated"), ("shipped", 80, "estimated")]
    assert "None of the winners on hand match" in flashgen("list --head-dim 96").err
    assert listed("list --causal") == [("shipped", 80, "estimated")]
    assert listed("list --device emu:l40s") == [("shipped", 89, "measured")]
    own, other, shipped, _ = flashgen("list").out.split("\n\n")
    assert own.startswith(f"In your cache, for {GPU.name}: 1 winner, with measured times") and outline(config()) in own
    assert "Tesla T4: 1 winner, with estimated" in other and shipped.startswith("Shipped") and "causal" in shipped


def test_list_holds_classes_with_and_without_each_feature(flashgen, caches):
    features = [{}, {"mask": "bool"}, {"window": (7, 0)}, {"kvcache": True}, {"kvcache": True, "page_size": 16}]
    for changes in features:
        caches[0].store_winner(dataclasses.replace(winner(), problem=dataclasses.replace(PROBLEM, **changes)))
    assert len(flashgen("list --json").json) == len(features)
    assert [row["problem"]["window"] for row in flashgen("list --window 8 --json").json] == [[7, 0]]
    assert [row["problem"]["page_size"] for row in flashgen("list --kvcache --json").json] == [None, 16]
    assert "pages of 16" in flashgen("list --page-size 16").out


def test_verify_all_checks_the_users_winners(flashgen, caches):
    assert flashgen("verify --all --json").json == []
    caches[0].store_winner(winner(block_n=16))
    caches[0].store_winner(winner(gpu=dataclasses.replace(GPU, name="Unknown")))
    caches[1].store_winner(winner(gpu=GPUS["t4"]))
    result = flashgen("verify --all --json")
    (checked,) = result.json
    assert (checked["passed"], checked["level"], checked["config"]) == (True, "full", config(16))
    assert 0 < checked["error_ratio"] <= 1 and "Unknown is neither in this machine nor emulated" in result.err


def test_verify_fails_a_wrong_kernel(flashgen, caches, monkeypatch):
    caches[0].store_winner(winner())
    monkeypatch.setattr(store, "compile_source", lambda *given: compile_with_fault("wrong", *given))
    status, out, err = flashgen(f"verify {SHAPE}")
    assert status == 1 and out.startswith("FAILED") and "wrong result" in out
    assert err.startswith("error: 1 of 1 kernel failed")


def test_cache_build_makes_every_record_loadable_without_compiling(flashgen, caches):
    cache, shipped = caches
    shipped.store_winner(winner(gpu=GPUS["t4"]))
    cache.store_winner(winner())
    cache.store_winner(winner(origin="estimated", config={"family": "retired"}))
    assert [built["target"] for built in flashgen("cache build --device emu:t4 --json").json] == ["sm_75"]
    status, out, err = flashgen("cache build")
    assert (status, out) == (0, f"2 kernels are ready in {cache.path}\n") and "Skipped" in err
    for gpu in (GPU, GPUS["t4"]):
        assert look_up(PROBLEM, gpu, Cache(cache.path, strict=True)).origin == "measured"

    Path("file").touch()
    status, _, err = flashgen("cache build --cache file/cache")
    assert status == 1 and "could not be written" in err
