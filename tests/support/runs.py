"""One small run, to interrupt and to damage, and what it gives when it is left alone."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.support.ranks import metrics, ulysft
from tests.support.tiny import example, small_buckets, tiny_model, write_jsonl
from ulysft.checkpoint.format import list_checkpoints
from ulysft.data.streaming import windows

STEPS = 8
KINDS = {"full": [], "lora": ["lora.r=4"], "dropout": ["lora.r=4", "lora.dropout=0.2"]}


class Runs:
    """One shuffled run with a warm-up, and its uninterrupted results on 2 ranks at `sp` 2."""

    def __init__(self, folder):
        self.folder, self._done = folder, {}
        self.model = tiny_model(folder / "model", tie_word_embeddings=True)
        self.records = [example(10 + 3 * n, 1 + n % 4, n) for n in range(13)]
        self.data = write_jsonl(folder / "data.jsonl", self.records)

    def argv(self, out, kind="full"):
        return [
            *["train", f"model.name={self.model}", f"data.train={self.data}", f"data.cache_dir={self.folder}/cache"],
            *[f"output_dir={out}", f"ds_config={small_buckets(self.folder, 'zero3_ulysses')}", "data.packing=false"],
            *["train.sequence_parallel=node", "train.grad_accum=3", f"train.max_steps={STEPS}", "train.lr=3e-3"],
            *["train.warmup_ratio=0.5", "train.weight_decay=0.1", "train.save_every=2", "train.keep_checkpoints=9"],
            *KINDS[kind],
        ]

    def whole(self, kind="full"):
        if kind not in self._done:
            ulysft(2, *self.argv(self.folder / kind, kind)).expect(0)
            self._done[kind] = self.folder / kind
        return self._done[kind]

    def cut_back(self, out, step, kind="full"):
        """As if that run had been killed some time after saving `step`."""
        shutil.copytree(self.whole(kind), out)
        for path in [out / "final", *list_checkpoints(out / "checkpoints")[: (STEPS - step) // 2]]:
            shutil.rmtree(path)
        return out

    def assert_same(self, out, kind="full", tolerance=0):
        whole = self.whole(kind)
        for key in ("step", "lr", "examples", "tokens"):
            assert [line[key] for line in metrics(out)] == [line[key] for line in metrics(whole)]
        assert [line["loss"] for line in metrics(out)] == pytest.approx(
            [x["loss"] for x in metrics(whole)], rel=tolerance
        )
        found, expected = (load_file(next((run / "final").glob("*.safetensors"))) for run in (out, whole))
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def flip(path, at=None, bit=0):
    """One bit, by default in the middle. `at` may be the bytes that stand before it."""
    content = bytearray(path.read_bytes())
    if isinstance(at, bytes):
        at = content.index(at) + len(at)
    content[len(content) // 2 if at is None else at] ^= 1 << bit
    path.write_bytes(content)


def in_small_windows(main, *arguments):
    """A stream of a few records then has several."""
    windows.WINDOW_RECORDS = 3
    main(*arguments)
