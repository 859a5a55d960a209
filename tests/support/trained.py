"""Gradients from the real command, to compare with plain Transformers on each example alone."""

import re
import subprocess
import sys

import pytest
import torch

from tests.support import reference
from tests.support.ranks import Job, command, metrics
from tests.support.tiny import small_buckets, write_jsonl
from ulysft.checkpoint.format import Checkpoint
from ulysft.export.exporter import export

LORA = "lora.r=4"
SHARED = "data.share_context=true"


class Trained:
    """Two steps, each over all the data. With Adam's first beta at zero its state holds the second step's gradient, as
    the optimizer got it. By then LoRA's second matrix is no longer zero, so the first has a gradient too.
    """

    def __init__(self, folder, model, records, dp, sp, zero, *settings, env=None, main=command):
        self.model, self.out, self.lora = model, folder / "run", LORA in settings
        self.argv = [
            f"model.name={model}",
            f"data.train={write_jsonl(folder / 'data.jsonl', records)}",
            f"data.cache_dir={folder / 'cache'}",
            f"output_dir={self.out}",
            f"ds_config={small_buckets(folder, zero)}",
            f"train.sequence_parallel={sp}",
            *["train.max_steps=2", "train.save_every=1", "train.lr=1e-2", "train.adam_betas=[0,0.999]"],
            *["train.max_grad_norm=0", "train.global_batch_size=8", "memory.tile=7"],
            # A tiny model always has room for its activations, and the long rows that matter most never do.
            *["memory.keep_activations=false", *settings],
        ]
        self._folder = folder
        if main is None:  # `train_together` launches it
            return
        if env is None:
            Job(dp * sp, main, ["train", *self.argv]).wait().expect(0)
        else:  # forked ranks would keep the CPU, which DeepSpeed chose when it was imported
            launch = [sys.executable, "-m", "ulysft", "train", f"--nproc={dp * sp}", *self.argv]
            subprocess.run(launch, env=env, check=True, timeout=400)
        self.read()

    def read(self, step=2):
        """Read the gradients and metrics of a step. `before` then returns the model that this step began with."""
        checkpoint = Checkpoint.read(self.out / f"checkpoints/step-{step}")
        self.gradients = {name: checkpoint.tensor(name, "exp_avg") for name in checkpoint.shapes}
        self.record = metrics(self.out)[step - 1]
        self._before = self._folder / f"before-step-{step}"
        if not self._before.exists():
            export(Checkpoint.read(self.out / f"checkpoints/step-{step - 1}"), self._before)

    def before(self, **options):
        lora = (self._before / "adapter_config.json").exists()
        model = reference.load(self._before, base=self.model if lora else None, **options)
        for pattern in (arg.removeprefix("model.freeze=") for arg in self.argv if arg.startswith("model.freeze=")):
            for name, parameter in model.named_parameters(remove_duplicate=False):
                parameter.requires_grad &= not re.search(pattern, name)
        return model

    def assert_exact(self, model, loss):
        expected = reference.gradients(model, loss)
        reference.assert_same_gradients(self.gradients, expected)
        assert self.record["loss"] == pytest.approx(loss.item(), rel=1e-5)
        norm = torch.cat([grad.flatten() for grad in expected.values()]).norm().item()
        assert self.record["grad_norm"] == pytest.approx(norm, rel=1e-4)

    def assert_answers_exact(self, records, **options):
        model = self.before(**options)
        self.assert_exact(model, reference.answer_loss(model, records))
        assert self.record["examples"] == len(records)


def train_together(ranks, runs):
    """Several runs in one launch, one after the other."""
    return Job(ranks, commands, [["train", *run.argv] for run in runs]).wait(60 + 30 * len(runs)).expect(0)


def commands(argvs, statuses=None):
    for argv, status in zip(argvs, statuses or [0] * len(argvs), strict=True):
        with pytest.raises(SystemExit, match=f"^{status}$"):
            command(argv)
