"""What preparing costs for records that share text, and for plain ones against an earlier commit.

    python benchmarks/records.py [--against COMMIT]

Each timing is a fresh process that has already prepared one short record, and what that takes is subtracted: imports
and loading the tokenizer do not count. Memory is the growth of its peak. Exits with status 1 if a target is missed.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
RELEASE = "d349bf3"
DOCUMENT_TOKENS, PLAIN_RECORDS = 200_000, 8000
PROSE = " ".join(" ".join(topics.values()).split())
_RANDOM = random.Random(0)


def passage(characters: int) -> str:
    start = _RANDOM.randrange(len(PROSE) - characters)
    return PROSE[start : start + characters].strip()


def chat(turns: int, characters: int, thinking: bool = False) -> dict[str, Any]:
    messages = [{"role": role, "content": passage(characters)} for role in ("user", "assistant") * turns]
    for answer in messages[1::2] if thinking else ():
        answer["reasoning_content"] = passage(2 * characters)
    return {"messages": messages}


PLAIN: dict[str, Callable[[], dict[str, Any]]] = {
    "marked text": lambda: {"text": f"{passage(480)} ### Answer: {passage(20)}"},
    "prompt and completion": lambda: {"prompt": passage(450), "completion": passage(50)},
    "context and question": lambda: {"context": passage(400), "question": passage(80), "answer": passage(20)},
    "chats of three turns": lambda: chat(3, 85),
}


class Cost(NamedTuple):
    seconds: float
    mebibytes: float
    stored: int  # tokens
    computed: int  # tokens, in the rows


def measure_here(settings: dict[str, Any]) -> Cost:
    """Time the preparation through public names, which every commit has. Only this checkout's tokens are counted."""
    import ulysft
    from ulysft import RowStream, load_config

    def prepare(path: str) -> tuple[float, Any]:
        with tempfile.TemporaryDirectory() as cache:
            config = load_config(None, settings | {"data.train": path, "data.cache_dir": cache})
            began = time.perf_counter()
            corpus = RowStream(config, rank=0, world_size=1).corpus
            return time.perf_counter() - began, corpus

    def memory(key: str) -> float:
        return int(Path("/proc/self/status").read_text().partition(f"{key}:")[2].split()[0]) / 1024

    short = Path(settings["data.train"]).with_name("short.jsonl")
    short.write_text(json.dumps(chat(1, 20)))
    fixed = min(prepare(str(short))[0] for _ in range(3))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = memory("VmRSS")
    seconds, corpus = prepare(settings["data.train"])
    if not Path(ulysft.__file__).is_relative_to(ROOT):
        return Cost(seconds - fixed, memory("VmHWM") - before, 0, 0)
    pieces = corpus.training.row_plan.train.pieces
    computed = int((pieces["stop"] - pieces["start"]).sum(dtype="i8"))
    return Cost(seconds - fixed, memory("VmHWM") - before, len(corpus.training.cache.tokens), computed)


class Bench:
    def __init__(self, folder: Path, model: str, rounds: int) -> None:
        self.folder, self.rounds, self.missed = folder, rounds, False
        self.settings = {"model.name": model, "model.rope": {"rope_type": "yarn", "factor": 32}}

    def compare(self, *arms: tuple[list[dict[str, Any]], Path], **settings: Any) -> list[Cost]:
        """Each arm is records, and the checkout that reads them. The arms take turns; gives each one's medians."""
        path, found = self.folder / "data.jsonl", []
        command = [
            sys.executable,
            __file__,
            "--measure",
            json.dumps(self.settings | settings | {"data.train": str(path)}),
        ]
        for _ in range(self.rounds):
            for records, checkout in arms:
                path.write_text("".join(json.dumps(record) + "\n" for record in records))
                environment = os.environ | {"PYTHONPATH": str(checkout), "TRANSFORMERS_VERBOSITY": "error"}
                found.append(json.loads(subprocess.check_output(command, env=environment)))
        return [Cost(*map(statistics.median_low, zip(*found[at :: len(arms)], strict=True))) for at in range(len(arms))]

    def check(self, name: str, ratio: float, most: float) -> None:
        self.missed |= ratio > most
        print(f"  {name:52} {ratio:5.2f}x   target {most:g}x or less{'   MISSED' * (ratio > most)}", flush=True)


def show(name: str, cost: Cost) -> None:
    print(
        f"{name}: {cost.seconds:.2f} s, {cost.mebibytes:.0f} MiB; tokens: {cost.stored:,} stored, {cost.computed:,} run"
    )


def questions(bench: Bench) -> None:
    from transformers import AutoTokenizer

    text = " ".join(passage(10_000) for _ in range(120))
    encoding = AutoTokenizer.from_pretrained(bench.settings["model.name"]).backend_tokenizer.encode(text)
    document = text[: encoding.offsets[DOCUMENT_TOKENS][0]]
    pairs = [{"question": passage(50), "answer": passage(15)} for _ in range(200)]
    one, many = bench.compare(*(([{"context": document, "qa": pairs[:count]}], ROOT) for count in (1, 200)))
    show("1 question", one)
    show("200 questions", many)
    bench.check("time against one question", many.seconds / one.seconds, 2)
    bench.check("memory against one question", many.mebibytes / one.mebibytes, 2)


def turns(bench: Bench) -> None:
    template = {"model.chat_template": str(files("trl") / "chat_templates" / "qwen3.jinja")}
    short_chat, long_chat = ([chat(count, 200, thinking=True)] for count in (50, 500))
    short, long = bench.compare((short_chat, ROOT), (long_chat, ROOT), **template)
    # Under this setting, the token cache stores each token of the tree exactly once.
    (tree,) = bench.compare((long_chat, ROOT), **template, **{"data.share_context": "tree"})
    show("50 turns with thinking", short)
    show("500 turns with thinking", long)
    bench.check(f"tokens run against the {tree.stored:,} of the tree", long.computed / tree.stored, 1.05)
    bench.check("tokens stored against those of the tree", long.stored / tree.stored, 1.05)

    short, long = bench.compare((short_chat, ROOT), (long_chat, ROOT), **template, **{"data.share_context": False})
    show("500 turns with thinking, without a tree", long)
    bench.check(
        "growth of the store against that of the rows", long.stored / short.stored / (long.computed / short.computed), 1
    )

    longest_chat = [chat(5000, 200, thinking=True)]
    settings = template | {"model.rope": {"rope_type": "yarn", "factor": 256}}
    for share_context in ("auto", "tree"):
        (longest,) = bench.compare((longest_chat, ROOT), **settings, **{"data.share_context": share_context})
        show(f"5,000 turns with thinking, with data.share_context={share_context}", longest)
        bench.check("tokens run against those stored", longest.computed / longest.stored, 1.02)


def scaling(bench: Bench) -> None:
    """Prepare some data, and ten times as much of the same kind."""
    template = {"model.chat_template": str(files("trl") / "chat_templates" / "qwen3.jinja")}
    kinds = {
        "prompt and completion": (PLAIN["prompt and completion"], PLAIN_RECORDS, {}),
        "chats of three turns": (PLAIN["chats of three turns"], PLAIN_RECORDS // 2, {}),
        "reasoning chats of 20 turns": (lambda: chat(20, 200, thinking=True), 50, template),
    }
    print("Ten times the records, time against the smaller set:")
    for name, (make, count, settings) in kinds.items():
        records = [make() for _ in range(10 * count)]
        small, large = bench.compare((records[:count], ROOT), (records, ROOT), **settings)
        bench.check(f"{name}: {large.seconds:.2f} s against {small.seconds:.2f} s", large.seconds / small.seconds, 11)


def plain(bench: Bench, commit: str) -> None:
    (earlier := bench.folder / "earlier").mkdir()
    subprocess.run(
        ["tar", "-x"], input=subprocess.check_output(["git", "archive", commit], cwd=ROOT), cwd=earlier, check=True
    )
    print(f"{PLAIN_RECORDS:,} plain records of 500 characters, time against {commit}:")
    for name, make in PLAIN.items():
        records = [make() for _ in range(PLAIN_RECORDS)]
        before, now = bench.compare((records, earlier), (records, ROOT))
        bench.check(f"{name}: {now.seconds:.2f} s against {before.seconds:.2f} s", now.seconds / before.seconds, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--against", default=RELEASE, metavar="COMMIT", help="default: the release")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=("questions", "turns", "scaling", "plain"))
    parser.add_argument("--measure", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(measure_here(args.measure)))
        return
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), args.model, args.rounds)
        for name, part in {
            "questions": questions,
            "turns": turns,
            "scaling": scaling,
            "plain": lambda one: plain(one, args.against),
        }.items():
            if args.only in (None, name):
                part(bench)
    sys.exit(bench.missed)


if __name__ == "__main__":
    main()
