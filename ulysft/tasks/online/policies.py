"""Publishes the weights of a run's latest step in `output_dir/policy`, from where the sampler loads them."""

import shutil
from functools import partial
from pathlib import Path
from typing import Any

from ulysft.model.hf.frozen_model import FrozenModel, frozen_model
from ulysft.pretrained.adapter import EXPORT_RECORD_FILE
from ulysft.pretrained.weights import weight_files
from ulysft.runtime import disk
from ulysft.sampling.base import Policy
from ulysft.training.run import Run

# A published policy has the run's changes to the model in its own files.
_SETTINGS_IN_THE_FILES: dict[str, Any] = {
    "revision": None,
    "adapter": None,
    "tokenizer": None,
    "chat_template": None,
    "rope": None,
    "config": {},
    "add_tokens": [],
}


class Policies:
    """Each policy is an export in `policy/step-N`, which appears complete or not at all.

    Without a `run_folder`, nothing is trained or published, and the only policy is the model that is evaluated.
    """

    def __init__(self, run: Run, run_folder: Path | None) -> None:
        self._run = run
        self._folder = run_folder and (run_folder / "policy").absolute()
        self._latest: Policy | None = None

    def current(self) -> Policy:
        """Return the policy that has the weights of the last finished step. All ranks call this."""
        run, ranks = self._run, self._run.ranks
        if self._latest is not None and self._latest.step == run.step:
            return self._latest
        if self._folder is None:
            self._latest = ranks.run_on_all_ranks(self._evaluated_policy)
            return self._latest
        if self._latest is None:  # An earlier job may have published later steps, which this one repeats.
            ranks.run_on_rank0(partial(self._delete, before_step=None))
        path = self._folder / f"step-{run.step}"
        run.export_weights(path)
        self._latest = Policy(run.step, path, is_adapter=bool(run.config.lora.r))
        return self._latest

    def as_frozen_model(self, policy: Policy) -> FrozenModel:
        """Say how to load a policy with Transformers."""
        run = self._run
        if self._folder is None:
            return FrozenModel(run.config, run.spec.pretrained)
        config = run.config.with_(model=_SETTINGS_IN_THE_FILES | {"name": str(policy.folder)})
        return frozen_model(config, dict(run.spec.commits))

    def delete_older(self, policy: Policy | None = None) -> None:
        """Delete the policies before this one, or before the latest. Only rank 0 calls this."""
        policy = policy or self._latest
        if policy is not None:
            self._delete(before_step=policy.step)

    def _delete(self, before_step: int | None) -> None:
        if self._folder is None:
            return
        for record in self._folder.glob(f"step-*/{EXPORT_RECORD_FILE}"):
            path, number = record.parent, record.parent.name.removeprefix("step-")
            if number.isdigit() and (before_step is None or int(number) < before_step):
                # It is renamed first, so that no half-deleted folder has a policy's name.
                shutil.rmtree(disk.temporary_path(path), ignore_errors=True)
                with disk.writing(path):
                    path.rename(disk.temporary_path(path))
        for leftover in self._folder.glob(".step-*.partial"):
            shutil.rmtree(leftover, ignore_errors=True)

    def _evaluated_policy(self) -> Policy:
        pretrained = self._run.spec.pretrained
        files = pretrained.adapter.files if pretrained.adapter else weight_files(pretrained.source)
        return Policy(0, files[0].parent.absolute(), is_adapter=pretrained.adapter is not None)
