"""`ulysft eval`: evaluation without a run around it."""

import json
from itertools import count
from pathlib import Path
from typing import Any

from ulysft.config import Config
from ulysft.data import report
from ulysft.errors import UserError
from ulysft.pretrained import Pretrained, turn_off_attention_dropout
from ulysft.training.evaluation import evaluate, summarize, write_results
from ulysft.training.run import Run, join_ranks
from ulysft.training.setup import RunSpec


def score(config: Config, output: Path | None = None) -> dict[str, Any]:
    """The figures of `model.name` on the evaluation data. Each example's result goes to `output`."""
    with join_ranks(config) as ranks:
        path = ranks.on_first(lambda: _new_file(config, output))
        config, pretrained, adapter = ranks.node_by_node(lambda: _as_saved(config))
        turn_off_attention_dropout(pretrained.text)  # evaluation has none
        spec = RunSpec.count(config, ranks, scored=pretrained)
        report.warn_of_reading(spec.corpus)
        with Run(config, ranks, spec, adapter=adapter) as run:
            results = evaluate(run)

        ranks.on_first(lambda: write_results(path, results))
        return summarize(spec.task, results) | {"results": str(path)}


def _as_saved(config: Config) -> tuple[Config, Pretrained, str | None]:
    """A run's settings may be reused to score its result, so what they say about training is set aside."""
    config = config.with_(
        lora={"r": 0}, model={"init": "pretrained"}, train={"grad_accum": None, "global_batch_size": None}
    )
    folder = Path(config.model.name or "")
    if not config.model.name or not (folder / "adapter_config.json").is_file():
        return config, Pretrained.read(config.model), None
    try:
        base = json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]
    except (ValueError, KeyError):
        raise UserError(f"{folder / 'adapter_config.json'} names no base_model_name_or_path.", "Add it.") from None
    own_tokenizer = str(folder) if (folder / "tokenizer_config.json").is_file() else None
    config = config.with_(model={"name": base, "tokenizer": config.model.tokenizer or own_tokenizer})
    pretrained = Pretrained.read(config.model)
    if (folder / "config.json").is_file():  # it was trained with a changed config
        pretrained = Pretrained(base, type(pretrained.config).from_pretrained(folder))
    return config, pretrained, str(folder)


def _new_file(config: Config, output: Path | None) -> Path:
    if output is not None:
        if output.exists():
            raise UserError(f"{output} exists.", "Name a new file with --output, or remove that one.")
        return output
    name = Path(config.model.name or "model").name
    options = (Path(config.output_dir) / "eval" / f"{name}{f'-{n}' if n > 1 else ''}.jsonl" for n in count(1))
    return next(path for path in options if not path.exists())
