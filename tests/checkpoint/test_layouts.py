"""An export has the keys of the files that its run began from, and the logits of the model that was trained."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel

from tests.checkpoint import logits
from tests.checkpoint.support import IDS, LORA, REWARD, Trained, read_by_version_4, rewrite, shapes, tensors
from tests.support.tiny import MODELS, VOCAB, tiny_config, tiny_model
from ulysft.checkpoint import whole
from ulysft.errors import Failure, UserError


@pytest.mark.parametrize("family", MODELS)
def test_a_whole_model_has_its_bases_keys_and_needs_no_base(tmp_path, family):
    trained = Trained(base := tiny_model(tmp_path / "base", family))
    expected = shapes(base)
    shutil.rmtree(base)
    trained.assert_exports(expected)


@pytest.mark.parametrize("family", MODELS)
def test_an_adapter_loads_in_peft_and_merges(tmp_path, family):
    trained = Trained(base := tiny_model(tmp_path / "base", family), LORA)
    trained.assert_same_logits(PeftModel.from_pretrained(trained.load(base), trained.export("adapter")))
    trained.assert_exports(merge=True)
