"""The records that the manual shows are read as it says."""

import re
from pathlib import Path

import pytest

from tests.data.support import Desk

MANUAL = (Path(__file__).parents[2] / "docs" / "data.md").read_text()


@pytest.mark.parametrize(("task", "examples"), [("sft", 11), ("reward", 5), ("pretrain", 2)])
def test_the_manuals_records(tmp_path, task, examples):
    section = MANUAL.partition(f"## Shapes for `task: {task}`")[2].partition("\n## ")[0]
    desk = Desk(tmp_path)
    desk.model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    path = desk.write("".join(re.findall(r"```json\n(.*?)```", section, re.DOTALL)))
    assert len(desk.examples(path, task=task, seq_len=128, prompt_marker="### Question:")) == examples
