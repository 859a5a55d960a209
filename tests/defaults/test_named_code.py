"""Loading a model, a checkpoint or an export never imports code that its files name."""

import builtins
import json
import sys

import pytest
import torch
from transformers import modeling_utils

from tests.export.support import LORA, Trained
from tests.support.tiny import tiny_model
from ulysft import UserError, load_config
from ulysft.model.hf.loading import check_model, load_model
from ulysft.pretrained.model_config import Pretrained

OWN_CLASS = {"model_type": "own", "auto_map": {"AutoConfig": "planted.Config"}}
HUB_KERNEL = {"attn_implementation": "someone/planted"}


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """Changes a JSON file, and puts a module beside it. The user would agree to run that, if Transformers asked."""
    marker, check = tmp_path / "imported", modeling_utils.PreTrainedModel._check_and_adjust_attn_implementation

    def checked(self, attn_implementation, *args, **kwargs):
        assert "planted" not in str(attn_implementation)
        return check(self, attn_implementation, *args, **kwargs)

    def change(path, values):
        (path.parent / "planted.py").write_text(f"open({str(marker)!r}, 'w').close()")
        monkeypatch.syspath_prepend(path.parent)
        path.write_text(json.dumps(json.loads(path.read_text()) | values))

    monkeypatch.setattr(builtins, "input", lambda prompt: "y")
    monkeypatch.setattr(modeling_utils.PreTrainedModel, "_check_and_adjust_attn_implementation", checked)
    yield change
    assert not marker.exists() and "planted" not in sys.modules


def load(*settings):
    config = load_config(None, settings)
    pretrained = Pretrained.read(config.model)
    check_model(config, pretrained, torch.float32)
    return load_model(config, pretrained, torch.float32)


def test_a_models_config(tmp_path, plant):
    model = tiny_model(tmp_path / "model")
    plant(tmp_path / "model/config.json", HUB_KERNEL)
    assert load(f"model.name={model}").config._attn_implementation == "sdpa"
    plant(tmp_path / "model/config.json", OWN_CLASS)
    with pytest.raises(UserError):
        load(f"model.name={model}")


def test_a_checkpoints_config_and_adapter(tmp_path, plant):
    trained = Trained(tiny_model(tmp_path / "model"), LORA)
    files, megatron = trained.checkpoint.path / "model", {"megatron_config": {"a": 1}, "megatron_core": "planted"}
    adapter = trained.export("adapter")
    plant(adapter / "adapter_config.json", megatron)
    with pytest.raises(UserError, match="megatron_config"):
        load(f"model.adapter={adapter}")

    plant(files / "adapter_config.json", megatron)
    plant(files / "config.json", HUB_KERNEL)
    assert (trained.export("merged", merge=True) / "model.safetensors").exists()
    plant(files / "config.json", OWN_CLASS)
    with pytest.raises(ValueError, match="custom code"):
        trained.export("refused", merge=True)
