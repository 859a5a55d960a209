"""The transform that an imported recipe uses for Axolotl's `type: alpaca`.

Settings files name the function as `ulysft.recipes.alpaca:add_prompt`, so it must keep that name.
"""

from typing import Any

TRANSFORM_NAME = f"{__name__}:add_prompt"

# This is the prompt format of Stanford's Alpaca. A model that was trained with it expects it at inference too.
_TASK = "Below is an instruction that describes a task."
_TASK_WITH_INPUT = "Below is an instruction that describes a task, paired with an input that provides further context."
_REQUEST = "Write a response that appropriately completes the request."


def add_prompt(record: dict[str, Any]) -> dict[str, Any]:
    """Turn a record with `instruction`, `output` and an optional `input` into Alpaca's prompt and its completion."""
    for field in ("instruction", "output"):
        if field not in record:
            raise ValueError(f"a record of Axolotl's type alpaca needs the field {field}")
    has_input = bool(record.get("input"))
    paragraphs = [
        f"{_TASK_WITH_INPUT if has_input else _TASK} {_REQUEST}",
        f"### Instruction:\n{record['instruction']}",
    ]
    if has_input:
        paragraphs.append(f"### Input:\n{record['input']}")
    paragraphs.append("### Response:\n")
    return {"prompt": "\n\n".join(paragraphs), "completion": record["output"]}
