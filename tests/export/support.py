"""Checkpoints made by hand, without a launch, and reading their exports."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ulysft
from tests.export.logits import IDS
from tests.support import served
from tests.support.records import identity, run_record
from ulysft.checkpoint.format import ParamShard, save_checkpoint
from ulysft.checkpoint.records import Manifest
from ulysft.export import base_layout
from ulysft.export.exporter import export
from ulysft.export.model_files import export_run_fields, model_files
from ulysft.model.added_tokens import refresh_rows
from ulysft.model.hf.loading import load_model
from ulysft.model.lora.adapter_weights import saved_name
from ulysft.model.skeleton import model_class
from ulysft.pretrained.model_config import Pretrained
from ulysft.pretrained.weights import weight_files, weights_digest

VERSION_4 = Path(sys.prefix, "transformers4")
LORA, REWARD = "lora.r=2", "task=reward"
ALONE = SimpleNamespace(
    is_rank0=True,
    launch=SimpleNamespace(rank=0),
    run_on_rank0=lambda work: work(),
    run_on_all_ranks=lambda work: work(),
    gather=lambda value: [value],
)


class Trained:
    """A model as a run loads it, with each trained parameter moved, and its checkpoint."""

    def __init__(self, base, *settings, dtype=torch.float32, step=0.1):
        self.base, self.head = Path(base), "score" if REWARD in settings else "lm_head"
        config = ulysft.load_config(None, [f"model.name={base}", *settings])
        pretrained = Pretrained.read(config.model)
        config = pretrained.with_adapter_settings(config)
        self.model = load_model(config, pretrained, dtype).eval()
        files = model_files(config, pretrained, self.model, dtype, [])
        trained = {saved_name(name): p.data for name, p in self.model.named_parameters() if p.requires_grad}
        for tensor in trained.values():
            tensor.add_(torch.randn_like(tensor) * step)
        for module in self.model.modules():
            refresh_rows(module)
        trained_as = identity(model={"weights": weights_digest(weight_files(str(base)))}, lora={"r": config.lora.r})
        run = run_record(identity=trained_as, position={"step": 1}, **export_run_fields(config, pretrained, dtype))
        manifest = Manifest(step=1, shapes={name: list(tensor.shape) for name, tensor in trained.items()}, run=run)
        shards = [ParamShard(name, 0, {"weight": tensor.flatten().float()}) for name, tensor in trained.items()]
        self.checkpoint = save_checkpoint(self.base.with_name("step-1"), ALONE, shards, manifest, files)

    def export(self, name="out", **options):
        export(self.checkpoint, out := self.base.with_name(name), **options)
        return out

    def load(self, folder):
        config = transformers.AutoConfig.from_pretrained(folder)
        model, report = model_class(config, self.head).from_pretrained(folder, output_loading_info=True)
        assert not report["missing_keys"]
        return model

    @torch.no_grad()
    def logits(self, model=None):
        return (model or self.model).eval()(input_ids=IDS, use_cache=False).logits

    def assert_same_logits(self, model):
        torch.testing.assert_close(self.logits(model), self.logits(), rtol=1e-4, atol=1e-4)

    def assert_exported(self, out, expected=None):
        assert shapes(out) == (expected or shapes(self.base))
        self.assert_same_logits(self.load(out))
        assert not {base_layout.LAYOUT_FILE, base_layout.UNTRAINED_FILE, "adapter_config.json"} & {
            file.name for file in out.iterdir()
        }


def tensors(folder):
    files = weight_files(str(folder))
    return {k: v for file in files for k, v in (torch.load if file.suffix == ".bin" else load_file)(file).items()}


def shapes(folder):
    return {key: list(tensor.shape) for key, tensor in tensors(folder).items()}


def rewrite(base, change):
    changed = {key: tensor.clone() for key, tensor in change(tensors(base)).items()}
    save_file(changed, Path(base, "model.safetensors"), metadata={"format": "pt"})
    return base


def as_published(gemma3):
    """Transformers 5 saves a new one's tower without `vision_model`, and version 4 cannot read that."""
    return rewrite(gemma3, lambda old: {k.replace("_tower.", "_tower.vision_model."): v for k, v in old.items()})


def read_by_version_4(paths, out, reader=served):
    if not VERSION_4.is_dir():
        pytest.skip(f"`make test` installs Transformers 4 in {VERSION_4}")
    env = os.environ | {"PYTHONPATH": str(VERSION_4), "HF_HUB_OFFLINE": "1"}
    # The environment's `kernels` and DeepSpeed are for Transformers 5, and a server has neither.
    program = "import runpy, sys; sys.modules.update(kernels=None, deepspeed=None); sys.argv.pop(0); "
    program += "runpy.run_path(sys.argv[0], run_name='__main__')"
    subprocess.run([sys.executable, "-c", program, reader.__file__, out, *paths], env=env, check=True, timeout=300)
    version, found = torch.load(out)
    assert version.startswith("4.57.")
    return [found[str(path)] for path in paths]
