"""Which lines of metrics.jsonl a run keeps when it starts again."""

import json

from ulysft.checkpoint.metrics_file import read_evaluations, read_metrics_up_to

LINES = [
    {"step": 0, "eval_loss": 3.0},
    {"step": 1, "loss": 2.0},
    {"step": 1, "eval_loss": 2.5},
    {"step": 2, "loss": 1.0},
]


def test_a_resumed_run_keeps_the_lines_up_to_its_checkpoint_and_a_fresh_one_none(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in LINES) + '{"step": 1, "lo')
    assert read_metrics_up_to(tmp_path, 1) == LINES[:3] and read_evaluations(tmp_path, 1) == [LINES[0], LINES[2]]
    # The earlier attempt's baseline may be of other evaluation data.
    assert read_metrics_up_to(tmp_path, 0) == read_evaluations(tmp_path, 0) == []
