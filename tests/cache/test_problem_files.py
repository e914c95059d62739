"""Reading the file that `--problems` names."""

import dataclasses
import itertools
import json
import time

import numpy as np
import pytest

from flashgen.cache import rank_winners
from flashgen.cache.problem_files import FEW_BUCKETS, MAX_ENTRIES, ListedProblem, helpers_entry, read_problems
from flashgen.errors import ArgumentError
from flashgen.problem import Problem
from flashgen.reading import MAX_TEXT_BYTES
from tests.cache.records import GPU, winner

DOCUMENTS, GAINS = np.arange(64) // 9, np.ones(4, np.float32)


def same_document(b, h, q_idx, kv_idx):
    return (DOCUMENTS[q_idx] == DOCUMENTS[kv_idx]) & (q_idx - kv_idx < 20)


def gained(score, b, h, q_idx, kv_idx):
    return score * GAINS[h] * 1e-7


PLAIN = Problem(heads=4, seqlen_q=64, head_dim=16)
PROBLEMS = [
    dataclasses.replace(PLAIN, causal="top_left", window=(7, 0), softcap=1e-7, kv_heads=2, dtype="bf16"),
    dataclasses.replace(PLAIN, varlen=True, page_size=16, kv_dtype="fp8", out_dtype="fp32", window=(-1, 5)),
    Problem(heads=4, seqlen_q=64, head_dim=16, score_mod=gained, backward=True, captured_grad=True),
    dataclasses.replace(PLAIN, mask_mod=same_document, block_mask=True),
]
LINES = [ListedProblem(problem).to_line() for problem in PROBLEMS]
LOG = "".join(f"{line}\n" for line in LINES)
LIST = json.dumps([problem.as_dict() for problem in PROBLEMS], indent=1) + "\n"


def problems_in(file):
    return list(dict.fromkeys(entry.problem for entry in file.entries if not entry.problem.empty))


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "calls").write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_problems(str(tmp_path / "calls"))

    return read


@pytest.mark.parametrize("text", [LOG, LIST, LIST + LOG + LIST], ids=["log", "list", "joined"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_reads_the_same_however_it_was_saved(read, text, encoding):
    for ending in "\n", "\r\n", "\r", " \r\n\t\r\n\n":
        once = text.replace("\n", ending).encode(encoding)
        for data in once, once + once, text.rstrip().encode(encoding):
            found = read(data)
            assert (problems_in(found), found.notes) == (PROBLEMS, [])


def test_a_line_is_what_problem_takes_and_keeps_a_functions_numbers_and_shapes(read):
    assert [Problem(**json.loads(line)) for line in LINES] == PROBLEMS
    found = problems_in(read(LOG))
    assert [problem.examples for problem in found] == [problem.examples for problem in PROBLEMS]
    assert (64,) in found[3].examples.values() and not found[3].callables


def test_the_json_itself_may_stand_for_the_file(read, tmp_path, monkeypatch):
    assert problems_in(read_problems(LINES[2])) == [PROBLEMS[2]]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "[1].jsonl").write_text(LOG)
    assert problems_in(read_problems("[1].jsonl")) == PROBLEMS


@pytest.mark.parametrize("cut", [*LINES[:3], json.dumps(PLAIN.as_dict())], ids=range(4))
def test_a_line_that_is_cut_anywhere_is_skipped_with_a_note(cut):
    whole = LINES[0]
    for length, after in itertools.product(range(1, len(cut)), ["", f"\n{whole}", whole]):
        found = read_problems(f"{whole}\n\n{cut[:length]}{after}")
        assert (problems_in(found), found.notes) == (
            PROBLEMS[:1],
            ["--problems, line 3 was cut short, and is skipped."],
        )


def test_so_is_one_that_is_cut_inside_a_character(read):
    found = read(LOG.encode("utf-16")[:-7])
    assert problems_in(found) == PROBLEMS[:3] and "line 4 was cut" in found.notes[0]


MISTAKES = {
    "print('hello')": "line 2: this is not JSON",
    '{"heads": 1 "seqlen_q": 1}': "line 2: this is not JSON",
    "{'heads': 1}": "line 2: this is not JSON",
    '{\n"heads": 1,\n"seqlen_q": x}': "line 4: this is not JSON",
    "7": "line 2: 7 is no problem",
    '{"heads": 1}': "line 2: the problem lacks seqlen_q and head_dim",
    '{"hidden_size": 1}': "line 2: a problem has no field 'hidden_size'",
    '[\n{"heads": 1, "seqlen_q": 1, "head_dim": 9000}]': "line 3: head_dim is 9000",
    '{"heads": [1], "seqlen_q": 1, "head_dim": 8}': r"line 2: heads is \[1\]",
    '{"heads": 1, "seqlen_q": 1, "head_dim": 8, "mask_mod": "f.py:f"}': "line 2: mask_mod is 'f.py:f'",
    '{"heads": 1, "seqlen_q": 1, "head_dim": 8, "config": {"a": []}}': "line 2: config is",
    '{"heads": 1, "seqlen_q": 1, "head_dim": 8, "source": 1}': "line 2: source is 1",
    LINES[2].replace("mul float", "system float"): "line 2: the stored graph of a function is not valid",
    f"[{LINES[0]},": "line 2: the list has no end",
    '{"heads": ' + "[" * 100_000: "line 2: .* nested too deeply",
    '{"heads": ' + "1" * 5000 + "}": "line 2: a number is too long",
    '{"batch"\n' * 200: "line 10[23]: this is not JSON",
}


@pytest.mark.parametrize("text", MISTAKES, ids=MISTAKES.values())
def test_an_error_names_the_file_and_the_line(read, text):
    with pytest.raises(ArgumentError, match=f"calls, {MISTAKES[text]}") as caught:
        read(f"{LINES[0]}\r\n{text}")
    assert "\n" not in str(caught.value)


def test_any_value_in_any_field_is_taken_or_refused_clearly():
    refused = 0
    for name, value in itertools.product(PLAIN.as_dict(), [None, "", "x", -1, 0.5, 1e999, [], [[], []], {}, {"a": 1}]):
        try:
            assert problems_in(read_problems(json.dumps(PLAIN.as_dict() | {name: value})))
        except ArgumentError as error:
            refused += "line 1: " in str(error)
    assert refused > 250


def test_a_file_with_nothing_to_read_is_refused(read, tmp_path):
    for data in b"", b"\xef\xbb\xbf\r\n", b"[]", b'{"batch": 1, "hea':
        with pytest.raises(ArgumentError, match="calls holds no whole problem"):
            read(data)
    for path, cause in (tmp_path / "missing", "No such file"), (tmp_path, "Is a directory"):
        with pytest.raises(ArgumentError, match=f"cannot read .*{cause}"):
            read_problems(str(path))
    with pytest.raises(ArgumentError, match="line 1: this is not JSON"):
        read(bytes(range(1, 256)))


def test_input_past_a_limit_is_refused_quickly(read):
    start = time.process_time()
    with pytest.raises(ArgumentError, match="larger than the limit of 16 MiB"):
        read(b" " * (MAX_TEXT_BYTES + 1))
    with pytest.raises(ArgumentError, match=f"line {MAX_ENTRIES + 1}: this passes the limit of {MAX_ENTRIES}"):
        read("".join(f'{{"heads":1,"seqlen_q":{length},"head_dim":1}}\n' for length in range(100_000)))
    assert time.process_time() - start < 5


def test_a_log_gives_one_problem_for_each_bucket_and_a_list_gives_all(read):
    problems = [dataclasses.replace(PLAIN, seqlen_k=keys) for keys in (100, 120, 200)]
    lines = [ListedProblem(problem).to_line() for problem in problems]
    assert problems_in(read("\n".join(lines))) == problems[::2]
    assert problems_in(read(f"[{','.join(lines)}]")) == problems


def test_helpers_and_pinned_kernels_are_built_and_not_tuned_twice(read):
    entries = [helpers_entry(), helpers_entry(PROBLEMS[3].mask_mod), ListedProblem(PLAIN, {"block_m": 32})]
    entries += [ListedProblem(PLAIN, source="/k.cu"), ListedProblem(PLAIN)]
    found = read("\n".join(entry.to_line() for entry in entries))
    assert (found.entries, problems_in(found)) == (entries, [PLAIN])


def test_a_servers_buckets_are_thinned_to_a_few_whose_winners_serve_them_all(read):
    sizes = itertools.product(range(9), range(14), range(5, 18))
    called = [
        dataclasses.replace(PLAIN, varlen=True, batch=2**batch, seqlen_q=2**queries, seqlen_k=2**keys)
        for batch, queries, keys in sizes
        if queries <= keys
    ]
    few = [dataclasses.replace(PLAIN, seqlen_k=2**keys) for keys in range(FEW_BUCKETS)]
    found = read("\n".join(ListedProblem(problem).to_line() for problem in called + few))
    kept, made_up = problems_in(found)[: -len(few)], winner()
    assert problems_in(found)[-len(few) :] == few and len(kept) < len(called) / 15
    assert f"has {len(called + few)} problems, of which {len(problems_in(found))} are taken" in found.notes[0]
    winners = [dataclasses.replace(made_up, problem=problem) for problem in kept]
    assert all(rank_winners(winners, problem, GPU) for problem in called[::7])
