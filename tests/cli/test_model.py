"""`flashgen tune --model`."""

import dataclasses
import json
import re
import sys
from pathlib import Path

import pytest

from flashgen.errors import DeviceMemoryError
from flashgen.problem import Problem
from tests.cache.records import GPU, winner
from tests.models.configs import GEMMA_3, LLAMA, config


@pytest.fixture
def keys_only(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)


def save(file):
    Path("config.json").write_text(json.dumps(file))


@pytest.mark.usefixtures("keys_only")
def test_a_dry_run_lists_problems_and_assumptions_and_stores_nothing(flashgen, caches):
    save(GEMMA_3)
    status, out, err = flashgen("tune --model . --dry-run --seqlen 2k --device emu:t4")
    assert (status, err) == (0, "") and not caches[0].path.exists()
    assert "Assumed: this GPU has no bf16" in out and "Assumed: text_config: head_dim is not given" in out
    assert out.startswith("Read the model from its keys, because Transformers is not installed.")
    listed = re.split(r"\n\d  ", out)[1:]
    assert len(listed) == 5 and all(
        word in listed[1] for word in ("window 1023:0", "kvcache", "sliding", "decode", "mma")
    )


def test_json_has_exactly_the_fields_of_a_problem(flashgen):
    save(LLAMA)
    result = flashgen("tune --model config.json --dry-run --json --seqlen 1k,2k --tensor-parallel 16 --page-size 16")
    assert all(
        list(row) == [field.name for field in dataclasses.fields(Problem) if field.compare] for row in result.json
    )
    found = [(row["heads"], row["seqlen_q"], row["seqlen_k"], row["page_size"]) for row in result.json]
    assert found == [(2, 1024, 1024, None), (2, 1, 1024, 16), (2, 2048, 2048, None), (2, 1, 2048, 16)]
    assert result.err.count("holds a copy") == 1


@pytest.mark.usefixtures("passing_check", "keys_only")
def test_a_model_is_tuned_under_one_display_and_one_budget(flashgen, caches, monkeypatch):
    monkeypatch.setattr("flashgen.cli.progress.LOG_SECONDS", -1)
    save(config("mistral", 2, 1, 32, sliding_window=16))
    result = flashgen("tune --model config.json --seqlen 64 --budget 0.001s --json")
    tuned = [Problem(**record["problem"]) for record in result.json]
    assert [(problem.window, problem.kvcache) for problem in tuned] == [((15, 0), False), ((15, 0), True)]
    assert sum(caches[0].winners_for(problem, GPU)[0].trials for problem in tuned) in (2, 3)  # one spends the budget
    assert "\n  1/2  " in result.err and "\n  2/2  " in result.err


def test_problems_that_do_not_fit_are_skipped_unless_none_is_left(flashgen):
    save(LLAMA)
    line = "tune --model . --device emu:rtx4090 --dry-run --json --seqlen 32k --batch"
    result = flashgen(f"{line} 1,64")
    sizes = [(row["batch"], row["seqlen_q"]) for row in result.json]
    assert (1, 32768) in sizes and (64, 32768) not in sizes and "Skipped, because it does not fit" in result.err
    status, out, err = flashgen(f"{line} 4096")
    assert status != 0 and not out and "error: Q, K, V and O take" in err


@pytest.mark.usefixtures("keys_only")
def test_a_search_that_runs_out_of_memory_does_not_stop_the_others(flashgen, monkeypatch):
    outcomes = [winner(), DeviceMemoryError("it is full")]

    def run(*given):
        if isinstance(outcome := outcomes.pop(), Exception):
            raise outcome
        return outcome

    monkeypatch.setattr("flashgen.tuning.Search.run", run)
    save(config("mistral", 2, 1, 32, sliding_window=16))
    result = flashgen("tune --model . --seqlen 64 --json")
    assert len(result.json) == 1 and "does not fit: it is full" in result.err


def test_an_unknown_key_is_named_on_stderr(flashgen):
    save(config("nemotron-nas", 64, None, 8192, block_configs=[{"attention": {"n_heads_in_group": 8}}]))
    result = flashgen("tune --model . --dry-run --json --seqlen 64")
    assert len(result.json) == 2 and "warning: flashgen does not read block_configs" in result.err
    assert "from its keys, because Transformers" in result.err and "no model_type 'nemotron-nas'" in result.err


def test_decoding_alone_takes_the_decode_batches(flashgen):
    save(LLAMA | {"num_hidden_layers": 1})
    rows = flashgen("tune --model . --dry-run --json --seqlen 32k --decode-batch 8,64").json
    assert {(row["batch"], row["seqlen_q"]) for row in rows} == {(1, 32768), (8, 1), (64, 1)}
    status, _, err = flashgen("tune --model . --dry-run --no-kvcache --decode-batch 8")
    assert status != 0 and "none of these problems decodes" in err


@pytest.mark.parametrize("name", ["mistral", *(pytest.param(one, marks=pytest.mark.slow) for one in ("gpt_oss", "t5"))])
def test_a_tuned_model_generates_in_a_strict_process(flashgen, monkeypatch, name):
    from flashgen.integrations import transformers
    from tests.integrations.models import BOTH, padding, tiny, tokens

    transformers.register()
    ours, eager = (tiny(name, how) for how in BOTH)
    eager.save_pretrained("model")
    result = flashgen("tune --model model --seqlen 16 --trials 1")
    assert result.status == 0 and "with no weights" in result.err
    monkeypatch.setenv("FLASHGEN_STRICT", "1")
    for side in ("left", None):
        given = {"input_ids": tokens(), "attention_mask": padding(side), "max_new_tokens": 3, "do_sample": False}
        assert ours.generate(**given).tolist() == eager.generate(**given).tolist()
