"""An export has the keys of the files that its run began from, and the logits of the model that was trained."""

import shutil

import pytest
from peft import PeftModel

from tests.checkpoint.support import LORA, Trained, shapes
from tests.support.tiny import MODELS, tiny_model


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
