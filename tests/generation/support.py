"""Runs `ulysft generate` in this process, on tiny models."""

import json

from transformers import GenerationConfig

from tests.data.support import ulysft
from tests.support.tiny import tiny_model, tiny_tokenizer, write_jsonl

NEW = 4


def arguments(folder, model, records, *more):
    data = write_jsonl(folder / "data.jsonl", records)
    given = [f"model.name={model}", f"data.eval={data}", f"data.cache_dir={folder}/cache", f"output_dir={folder}/run"]
    options = ["--output", folder / "out.jsonl", "--json", "--chunk=7", f"--max-new-tokens={NEW}"]
    return ["generate", *given, *options, *more]


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def generate(folder, model, records, *more):
    """Return the metrics and the lines of a new job."""
    (folder / "out.jsonl").unlink(missing_ok=True)
    ended = ulysft(*arguments(folder, model, records, *more))
    assert ended.status == 0, ended.err
    return json.loads(ended.out), read_lines(folder / "out.jsonl")


def model_with_words(folder, family="llama", **generation):
    """A model whose generation_config.json asks for what `generate` must not do."""
    model = tiny_model(folder / "model", family)
    tiny_tokenizer(model)
    settings = {"do_sample": True, "top_k": 2, "repetition_penalty": 9.0, "eos_token_id": 2} | generation
    GenerationConfig(**settings).save_pretrained(model)
    return model
