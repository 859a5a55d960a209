"""The records that the manual shows are read as it says."""

import re
from pathlib import Path

import pytest

from tests.data.support import Desk

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    ("page", "heading", "task", "examples"),
    [
        ("reference/record-formats.md", "Supervised fine-tuning", "sft", 16),
        ("reference/record-formats.md", "Preference pairs", "reward", 11),
        ("reference/record-formats.md", "Preference pairs", "dpo", 11),
        ("reference/record-formats.md", "Pretraining", "pretrain", 2),
        ("guides/sft.md", "The data", "sft", 4),
        ("guides/sft.md", "Long documents with several questions", "sft", 2),
    ],
)
def test_the_manuals_records(tmp_path, page, heading, task, examples):
    section = (DOCS / page).read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    desk = Desk(tmp_path)
    desk.model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    path = desk.write("".join(re.findall(r"```json\n(.*?)```", section, re.DOTALL)))
    assert len(desk.examples(path, task=task, seq_len=128, prompt_marker="### Question:")) == examples
