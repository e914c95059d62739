"""Tables fit the terminal, and lose nothing."""

import dataclasses
import io
import re

import pytest

from flashgen import resources
from flashgen.cli.output import prose
from flashgen.cli.tables import parts, problem_table
from flashgen.gpus import GPUS
from flashgen.kernels import default_family, describe, space
from flashgen.problem import Problem
from flashgen.scalars import counted
from tests.cache.records import GPU, PROBLEM, winner

TUNED = resources.TUNED


def test_what_rows_share_is_stated_once(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    first = Problem(heads=8, kv_heads=2, seqlen_q=2048, head_dim=64, causal=True)
    second = dataclasses.replace(first, seqlen_q=1, kvcache=True, page_size=16)
    assert problem_table([(first, {"#": 1, "ms": 0.5}), (second, {"#": 2, "ms": 0.5})]).splitlines() == [
        "These 2: batch 1, heads 8/2, head dim 64, fp16, causal",
        "#  length  features              ms",
        "1  2k      -                     0.5",
        "2  1 x 2k  kvcache, pages of 16  0.5",
    ]


@pytest.mark.parametrize("columns", [40, 80, 200])
def test_a_long_row_wraps_between_its_features_and_is_never_cut(monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    features = {"causal": True, "window": (4095, 0), "softcap": 50, "alibi": True, "sinks": True, "kv_dtype": "fp8"}
    problem = dataclasses.replace(PROBLEM, **features, kvcache=True, page_size=16, batch_invariant=True)
    lines = problem_table([(problem, {"kernel": "tcgen05 128x128"})]).splitlines()
    assert all(any(feature in line for line in lines) for feature in parts(problem)[5:])
    assert max(map(len, lines)) <= max(columns, 80) and (len(lines) == 2) == (columns == 200)


@pytest.mark.parametrize("gpu", GPUS)
def test_the_shipped_winners_fit_80_columns(flashgen, monkeypatch, gpu):
    monkeypatch.setattr(resources, "TUNED", TUNED)
    records, out = flashgen(f"list --device emu:{gpu} --json").json, flashgen(f"list --device emu:{gpu}").out
    assert max(map(len, out.splitlines())) <= 80 and f"{len(records)} winners, with estimated times" in out
    assert all(f" {record['time_ms']:.4g} " in out for record in records) and "--knobs" in out


def test_knobs_shows_every_knob_and_repeats_none_that_is_shared(flashgen, caches):
    records = winner(), winner(dataclasses.replace(PROBLEM, causal=True), block_n=16)
    for record in records:
        caches[0].store_winner(record)
    out = flashgen("list --knobs").out
    knobs = {knob for record in records for knob in describe(record.config).split()[1:]}
    assert sorted(re.findall(r"\w+=\w+", out)) == sorted(knobs) and max(map(len, out.splitlines())) <= 80


def test_a_sentence_wraps_only_on_a_terminal_and_keeps_a_command_whole(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("COLUMNS", "40")
    sentence = "There is no winner at all here: run `flashgen tune --trials 4` first."
    assert prose(sentence, io.StringIO()) == sentence
    assert prose(sentence, Terminal()) == "There is no winner at all here: run\n  `flashgen tune --trials 4` first."


@pytest.mark.parametrize("gpu", [GPU, GPUS["h100"], GPUS["b200"]], ids=lambda gpu: gpu.target)
@pytest.mark.parametrize("changes", [{}, {"dtype": "fp32"}, {"backward": True}, {"seqlen_q": 1, "kvcache": True}])
def test_the_family_of_a_dry_run_is_that_of_the_default(gpu, changes):
    class Compiled:
        ptxas_warning = None

    problem = dataclasses.replace(PROBLEM, **changes)
    assert default_family(problem, gpu, {}) == space.default_variant(problem, gpu, lambda _: Compiled)[0].family


def test_a_count_agrees_with_its_noun():
    assert [counted(count, "trial") for count in (0, 1, 2)] == ["0 trials", "1 trial", "2 trials"]
    assert [counted(count, "entry", "entries") for count in (1, 2)] == ["1 entry", "2 entries"]
