"""Build rollouts or preference pairs from the logbooks of examples/demo.jsonl.

python examples/build_trees.py rollouts --out runs/rollouts.jsonl
python examples/build_trees.py pairs --out runs/pairs.jsonl
"""

import argparse
import json
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

Record = dict[str, Any]
WORDINGS = ("The log says: {}. Over.", "I read {} in the log.")


def value(item: Record) -> str:
    before, _, after = WORDINGS[0].partition("{}")
    return item["answer"].removeprefix(before).removesuffix(after)


def rollouts(logbook: Record) -> Iterator[Record]:
    """Three questions in a row, each answered in two ways: eight conversations."""
    items = logbook["qa"][:3]
    for wordings in product(WORDINGS, repeat=len(items)):
        messages = []
        for item, wording in zip(items, wordings, strict=True):
            messages.append({"role": "user", "content": item["question"]})
            messages.append({"role": "assistant", "content": wording.format(value(item))})
        yield {"context": logbook["context"], "messages": messages}


def pairs(logbook: Record) -> Iterator[Record]:
    """The rejected answers are those of the logbook's other questions."""
    for item in logbook["qa"]:
        others = [other["answer"] for other in logbook["qa"] if other["answer"] != item["answer"]]
        yield {
            "context": logbook["context"],
            "question": item["question"],
            "chosen": item["answer"],
            "rejected": others,
        }


def main(argv: list[str] | None = None) -> None:
    makers = {"rollouts": rollouts, "pairs": pairs}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=makers, help="rollouts for branching conversations, or pairs for preferences")
    parser.add_argument("--out", type=Path, required=True, help="the JSONL file to write")
    parser.add_argument("--overwrite", action="store_true", help="replace --out if it exists")
    args = parser.parse_args(argv)
    logbooks = map(json.loads, Path(__file__).with_name("demo.jsonl").read_bytes().splitlines())
    lines = [json.dumps(record) + "\n" for logbook in logbooks for record in makers[args.kind](logbook)]
    try:
        args.out.parent.mkdir(parents=True, exist_ok=True)
        with args.out.open("w" if args.overwrite else "x") as file:
            file.writelines(lines)
    except OSError as error:
        hint = "Pass --overwrite to replace it." if args.out.is_file() and not args.overwrite else "Check --out."
        parser.exit(2, f"{parser.prog}: Cannot write {args.out}: {error.strerror}. {hint}\n")
    print(f"Wrote {len(lines)} records to {args.out}.")


if __name__ == "__main__":
    main()
