"""The limits on what is read."""

import json
import random

import pytest

from flashgen.reading import MAX_JSON_DEPTH, MAX_TEXT_BYTES, PastLimit, parse_json, read_bytes


def test_only_real_nesting_counts_against_the_depth():
    chance = random.Random(0)

    def text():
        return "".join(chance.choices('[]{}"\\\né', k=chance.randrange(9)))

    for depth in chance.choices(range(MAX_JSON_DEPTH - 2, MAX_JSON_DEPTH + 3), k=100):
        value = text()
        for _ in range(depth):
            value = chance.choice(([text(), value, text()], {text(): value}))
        data = json.dumps(value).encode(chance.choice(("utf-8", "utf-8-sig", "utf-16")))
        if depth <= MAX_JSON_DEPTH:
            assert parse_json(data) == value
        else:
            with pytest.raises(PastLimit, match="limit of 64 levels"):
                parse_json(data)


def test_a_file_at_the_limit_is_read_whole(tmp_path):
    (tmp_path / "file").write_bytes(bytes(MAX_TEXT_BYTES))
    assert len(read_bytes(tmp_path / "file")) == MAX_TEXT_BYTES
    with pytest.raises(PastLimit):
        read_bytes(tmp_path / "file", MAX_TEXT_BYTES - 1)
