"""What a release shows to its users, through public names alone. `record.py` stores it, and the tests compare."""

import hashlib
import inspect
import json
import re
from importlib import import_module

from tests.data.support import ulysft as run_command
from tests.support.tiny import example, words

COMMANDS = ("train", "steps", "inspect", "prepare", "plan", "eval", "export", "slurm", "doctor")
MODULES = {
    "ulysft": ["Config", "RowStream", "StepPlan", "UserError", "load_config", "plan_steps", "train"],
    "ulysft.batch": ["IGNORE", "Segment", "ExampleInfo", "StepInfo", "MicroBatch"],
}


def interface():
    """Each entry is a list that a later release may add to."""
    import ulysft

    found = {}
    for command in COMMANDS:
        found[f"ulysft {command}"] = sorted(set(re.findall(r"(?<![\w-])--[\w-]+", run_command(command, "--help").out)))
    for module, names in MODULES.items():
        for name in names:
            found[f"{module}.{name}"] = _signature(getattr(import_module(module), name))
    found["settings"] = list(_leaves(ulysft.Config().model_dump(mode="json")))
    return found


def _signature(value):
    if isinstance(value, int):
        return [value]
    if isinstance(value, type) and issubclass(value, Exception):
        return [base.__name__ for base in value.__mro__]
    if isinstance(value, type) and (issubclass(value, dict) or hasattr(value, "model_fields")):
        return list(value.__annotations__)
    return [
        f"{'keyword' if one.kind == one.KEYWORD_ONLY else place} {one.name}"
        + ("" if one.default is one.empty else f"={one.default!r}")
        for place, one in enumerate(inspect.signature(value).parameters.values())
    ]


def _leaves(values, prefix=""):
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={json.dumps(value)}"


def json_keys(value, prefix=""):
    """Every key of a JSON value, by its path."""
    if isinstance(value, list):
        return sorted({key for item in value for key in json_keys(item, prefix)})
    items = value.items() if isinstance(value, dict) else ()
    return sorted({path for key, item in items for path in (prefix + key, *json_keys(item, f"{prefix}{key}."))})


def questions():
    documents = [words(length, length) for length in (14, 25, 9)]
    asked = [{"context": documents[n % 3], "question": words(2, n), "answer": words(1 + n % 3, -n)} for n in range(9)]
    several = [{"question": words(3, 20 + n), "answer": words(2, 30 + n)} for n in range(5)]
    return [*asked, {"context": words(30, 1), "qa": several}, example(12, [3, 4, 10], 0)]


def pairs():
    return [
        {
            "prompt": words(6 + 5 * (n % 3), n % 3),
            "chosen": words(2 + n % 4, 10 + n),
            "rejected": [words(1 + (n + k) % 6, 20 + n + 9 * k) for k in range(1 + n % 4)],
        }
        for n in range(9)
    ]


def documents():
    """A stream's window holds 8 MiB. The padding, which is not learned, makes these fill several."""
    return [{"text": words(9 + 7 * n % 23, n), "padding": "é" * 900_000} for n in range(14)]


def _lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def _table(records):
    return "text,padding\r\n" + "".join(f"{record['text']} café,{record['padding']}\r\n" for record in records)


_STREAM = {"task": "pretrain", "data.streaming": True, "data.seq_len": 16, "train.max_steps": 99}
# name -> its file's content, and settings
ROW_CASES = {
    "packed.jsonl": (lambda: _lines(questions()), {"data.seq_len": 48, "train.epochs": 2}),
    "shared.jsonl": (lambda: _lines(questions()), {"data.share_context": True, "data.eval_fraction": 0.3}),
    "trimmed.jsonl": (lambda: _lines(questions()), {"data.seq_len": 24, "data.overlong": "trim_context"}),
    "pairs.jsonl": (lambda: _lines(pairs()), {"task": "reward", "data.share_context": True, "data.seq_len": 30}),
    "trimmed-pairs.jsonl": (
        lambda: _lines(pairs()),
        {"task": "reward", "data.seq_len": 16, "data.overlong": "trim_context"},
    ),
    "dropped-pairs.jsonl": (lambda: _lines(pairs()), {"task": "reward", "data.seq_len": 22, "data.overlong": "drop"}),
    "strided.jsonl": (lambda: _lines(documents()), {"task": "pretrain", "data.seq_len": 16, "data.stride": 11}),
    "utf-8.jsonl": (lambda: _lines(documents()).encode("utf-8-sig"), _STREAM),
    "utf-16.json": (lambda: json.dumps(documents(), indent=1, ensure_ascii=False).encode("utf-16"), _STREAM),
    "cp1252.csv": (lambda: _table(documents()).encode("cp1252"), _STREAM),
}


def row_settings(name, folder, model):
    content, settings = ROW_CASES[name]
    made = content()
    (folder / name).write_bytes(made.encode() if isinstance(made, str) else made)
    places = {"model.name": model, "data.train": folder / name, "data.cache_dir": folder / "cache"}
    return places | {"train.global_batch_size": 4, "train.sequence_parallel": 2} | settings


def rows(settings, position=None):
    """For each micro-batch of the last of four ranks: a digest of all that it holds, and its position."""
    import ulysft

    found = []
    for batch in ulysft.RowStream(ulysft.load_config(None, settings), rank=3, world_size=4, position=position):
        tensors = ("input_ids", "position_ids", "shift_labels", "targets", "target_examples", "pairs")
        examples = [(one.source.rpartition(":")[2], one.tokens, one.part) for one in batch["examples"]]
        segments = [(one.start, one.length, one.trunk) for one in batch["segments"]]
        content = [[batch[key].tolist() for key in tensors], segments, examples, batch["step"][:5], batch["ends_step"]]
        found.append([hashlib.sha256(json.dumps(content).encode()).hexdigest()[:12], batch["step"].position])
    return found


def outputs(model, data, folder):
    """The JSON keys of the commands that need no ranks."""
    given = [f"model.name={model}", f"data.train={data}", f"data.cache_dir={folder}/cache", "data.eval_fraction=0.3"]
    found = {}
    for command in ("steps", "prepare", "inspect"):
        lines = run_command(command, "--json", *given).out.splitlines()
        found[f"ulysft {command} --json"] = json_keys([json.loads(line) for line in lines])
    return found


def run_files(run):
    """The names and JSON keys of what a finished run has left."""
    found = {"files": sorted(path.name for path in run.iterdir() if not path.name.startswith("."))}
    for name in ("metrics.jsonl", "eval/step-6.jsonl"):
        found[name] = json_keys([json.loads(line) for line in (run / name).read_text().splitlines()])
    for name in ("run.json", "ds_config.json", "final/ulysft.json"):
        found[name] = json_keys(json.loads((run / name).read_text()))
    return found
