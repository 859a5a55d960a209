"""Tiny real tokenizers and model folders, and a desk on which a test writes data and reads it back."""

import io
import json
import struct
from collections import defaultdict
from contextlib import redirect_stderr, redirect_stdout
from importlib.util import find_spec
from itertools import count, groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast

from ulysft import RowStream, UserError, load_config
from ulysft.batch import IGNORE
from ulysft.cli import main
from ulysft.data.corpus import open_corpus

BOS, EOS, VOCABULARY, POSITIONS = 0, 1, 600, 512
PROSE = "The keeper rowed to the island at dawn. The lamp was dark and the door stood open. "
CONTROL = [
    *("<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    *("<start_of_turn>", "<end_of_turn>"),
]


def stock_templates():
    return Path(find_spec("trl").origin).parent / "chat_templates"


def stock_template(name):
    return (stock_templates() / f"{name}.jinja").read_text()


def make_tokenizer(pieces):
    """Nothing stops merges at a word's edge, so the marker merges with its neighbours. Pad is EOS."""
    backend = Tokenizer(models.BPE())
    if pieces == "bytes":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder, alphabet = decoders.Metaspace(prepend_scheme="first"), [*map(chr, range(10, 127))]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=CONTROL,
        initial_alphabet=alphabet,
        max_token_length=6,
        show_progress=False,
    )
    backend.train_from_iterator([PROSE, ".###", ":7", " yes", " Answer"] * 3, trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>")


def write_megatron(prefix, documents, dtype="<u2"):
    """`documents` are lists of sentences. The bytes are those of megatron-core's IndexedDatasetBuilder."""
    sentences = [np.array(sentence, dtype) for document in documents for sentence in document]
    lengths = np.array([len(sentence) for sentence in sentences], "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    starts = np.cumsum([0, *map(len, documents)], dtype="<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, {"<u2": 8, "<i4": 4}[dtype], len(lengths), len(starts))
    Path(f"{prefix}.idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + starts.tobytes())
    Path(f"{prefix}.bin").write_bytes(b"".join(sentence.tobytes() for sentence in sentences))
    return str(prefix)


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def ulysft(*argv):
    """The command, in this process."""
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as ending:
        main([str(arg) for arg in argv])
    return Outcome(ending.value.code, out.getvalue(), err.getvalue())


class Sources(tuple):
    """Entries of data.train, for a desk. It would take a plain list of mappings for records."""

    def __new__(cls, *entries):
        return super().__new__(cls, entries)


class Desk:
    """Settings are keywords: those of `data` bare, the others as `train__epochs`. Data is a path, or records."""

    def __init__(self, folder):
        self.folder, self._numbers = folder, count()
        self.model = self.use_model(None)

    def use_model(self, pieces="bytes", template=None):
        self.model = self.folder / f"model-{next(self._numbers)}"
        shape = {"hidden_size": 16, "num_attention_heads": 8, "max_position_embeddings": POSITIONS}
        LlamaConfig(vocab_size=VOCABULARY, bos_token_id=BOS, eos_token_id=EOS, **shape).save_pretrained(self.model)
        if pieces:
            tokenizer = make_tokenizer(pieces)
            tokenizer.chat_template = template
            tokenizer.save_pretrained(self.model)
            self.tokenizer = AutoTokenizer.from_pretrained(self.model)
        return self.model

    def write(self, content, name=None):
        path = self.folder / (name or f"data-{next(self._numbers)}.jsonl")
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    def settings(self, data, task="sft", **more):
        source = self.write(data) if isinstance(data, list) and isinstance(data[0], dict) else data
        source = list(source) if isinstance(source, Sources) else source
        named = {key.replace("__", ".") if "__" in key else f"data.{key}": value for key, value in more.items()}
        common = {"model.name": str(self.model), "data.cache_dir": str(self.folder / "cache")}
        return {"task": task, "data.train": source, **common, **named}

    def argv(self, data, **more):
        return [f"{key}={value}" for key, value in self.settings(data, **more).items()]

    def config(self, data, **more):
        return load_config(None, self.settings(data, **more))

    def corpus(self, data, **more):
        return open_corpus(self.config(data, **more))

    def examples(self, data, **more):
        """(ids, labels) of each example that is used, in file order."""
        stores = self.corpus(data, **more).caches()
        each = ((store, example) for store, layout in stores for example in np.flatnonzero(layout.splits))
        return [(store.ids(example).tolist(), store.labels_of(example).tolist()) for store, example in each]

    def learned(self, data, **more):
        """The text of each supervised run of each example."""
        return [self.runs(labels) for _, labels in self.examples(data, **more)]

    def runs(self, labels):
        runs = (list(run) for kept, run in groupby(labels, lambda label: label != IGNORE) if kept)
        return [self.tokenizer.decode(run) for run in runs]

    def refusal(self, data, **more):
        with pytest.raises(UserError) as error:
            self.corpus(data, **more)
        return str(error.value)


@pytest.fixture
def desk(tmp_path):
    """Its model has no tokenizer files until `use_model` is called."""
    return Desk(tmp_path)


def answered(prompt, answer):
    return {"input_ids": [*prompt, *answer], "labels": [IGNORE] * len(prompt) + list(answer)}


class Seen(NamedTuple):
    """An example as the model meets it: what its last token attends to, and what each position predicts."""

    ids: tuple
    predicts: tuple  # (position, label)
    source: str


class Trained(NamedTuple):
    examples: list
    pairs: list
    info: object


def run_ranks(config, world_size=1, corpus=None, **options):
    """Every rank's stream, put together again and checked against the batch's contract. Returns the steps."""
    corpus = corpus or open_corpus(config)
    streams = [RowStream(config, rank=r, world_size=world_size, corpus=corpus, **options) for r in range(world_size)]
    plan, sp = streams[0].plan, streams[0].plan.sequence_parallel
    steps, tokens = {}, defaultdict(int)
    for turn, batches in enumerate(zip(*streams, strict=True), 1):
        info = batches[0]["step"]
        assert all(one["step"] == info and one["ends_step"] == (turn % plan.grad_accum == 0) for one in batches)
        step = steps.setdefault(info.number, Trained([], [], info))
        for group in range(0, world_size, sp):
            seen, first = _join(batches[group : group + sp], config.task), batches[group]
            step.examples.extend(seen)
            step.pairs.extend((seen[a].ids, seen[b].ids) for a, b in first["pairs"].tolist())
            tokens[info.number] += (computed := sum(segment.length for segment in first["segments"]))
            assert computed <= plan.micro_batch_size * plan.seq_len
    for number, step in steps.items():
        assert step.info.tokens == tokens[number]
        assert step.info.examples == len(step.pairs or step.examples)
        assert step.info.supervised_tokens == sum(len(example.predicts) for example in step.examples)
    return list(steps.values())


def _join(slices, task):
    first = slices[0]
    assert len({one["input_ids"].shape for one in slices}) == 1
    assert all(one["segments"] == first["segments"] and one["targets"].equal(first["targets"]) for one in slices)
    ids, positions, labels = (
        torch.cat([one[key][0] for one in slices]).tolist() for key in ("input_ids", "position_ids", "shift_labels")
    )
    segments, targets = first["segments"], first["targets"].tolist()
    assert [segment.start for segment in segments] == [0, *(segment.stop for segment in segments)][:-1]
    assert 0 <= len(ids) - (segments[-1].stop if segments else 1) < len(slices)
    assert [at for at, label in enumerate(labels) if label != IGNORE] == ([] if task == "reward" else targets)
    seen = []
    for number, info in enumerate(first["examples"]):
        mine = [at for at, owner in zip(targets, first["target_examples"].tolist(), strict=True) if owner == number]
        (own,) = [segment for segment in segments if segment.start <= mine[0] and mine[-1] < segment.stop]
        parts = [own] if own.trunk is None else [segments[own.trunk], own]
        places = [at for part in parts for at in range(part.start, part.stop)]
        assert [positions[at] for at in places] == list(range(info.tokens))
        seen.append(
            Seen(tuple(ids[at] for at in places), tuple((positions[at], labels[at]) for at in mine), info.source)
        )
    return seen
