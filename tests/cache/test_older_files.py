"""Files from before a problem could be a backward one, and before a trial named its GPU."""

import json

from flashgen import resources
from flashgen.cache import Cache, Trial, layout, winners
from flashgen.gpus import GPUS
from flashgen.problem import RELEASED_FIELDS, Problem

OLD_LOG = """\
{"config": {"block_m": 32}, "key": "ab gate2-timer1", "outcome": "ok", "time_ms": 1.5, "reason": ""}
{"config": {"block_m": 64}, "key": "cd gate2-timer1", "outcome": "failed", "time_ms": null, "reason": "x"}
"""


def test_every_shipped_record_opens_whole_under_its_own_name_without_the_newer_fields():
    paths = sorted(resources.TUNED.glob("winners/*/*"))
    assert len(paths) > 100 and paths == layout.paths(resources.TUNED, "winners")
    for path in paths:
        fields = json.loads(path.read_text())
        if not fields["problem"].pop("backward", False):
            record = winners.parse(json.dumps(fields).encode())
            reread = json.loads(winners.encode(record))
            assert reread["problem"].pop("backward") is False and reread | {"format": fields["format"]} == fields
            assert reread["format"] == 1 or len(fields["problem"]) >= RELEASED_FIELDS
            assert winners.record_path(resources.TUNED, record) == path and record == winners.load(path)


def test_an_old_trial_log_opens_whole_under_its_old_name(tmp_path):
    path = tmp_path / "trials/tesla-t4-sm75-40/fp16-d16-causal-g2-window_b1-h2-q16-k32-left7-right0.hardware.jsonl"
    path.parent.mkdir(parents=True)
    path.write_text(OLD_LOG)
    problem = Problem(heads=2, kv_heads=1, seqlen_q=16, seqlen_k=32, head_dim=16, causal=True, window=(7, 0))
    assert layout.paths(tmp_path, "trials") == [path]
    assert Cache(tmp_path).trial_log(problem, GPUS["t4"], "hardware").read() == [
        Trial({"block_m": 32}, "ab gate2-timer1", "ok", 1.5),
        Trial({"block_m": 64}, "cd gate2-timer1", "failed", reason="x"),
    ]
