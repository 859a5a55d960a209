"""Loading a tokenizer: which library's, and what that library has to say."""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import MistralConfig, PreTrainedTokenizerFast

from tests.data.support import ulysft

MISTRAL_COMMON = Path(sys.prefix, "mistral_common")


def mistral(folder, size):
    """As Mistral publishes one: tekken.json lies beside tokenizer.json."""
    backend = Tokenizer(models.WordLevel({f"w{n}": n for n in range(size)}, "w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="w1", eos_token="w2").save_pretrained(folder)
    config = MistralConfig(vocab_size=size).to_dict() | {"transformers_version": "4.50.0"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tekken.json").write_text("{}")
    (folder / "data.jsonl").write_text(json.dumps({"prompt": "w5 w6", "completion": " w7"}))
    return [
        "inspect",
        "--json",
        f"model.name={folder}",
        f"data.train={folder}/data.jsonl",
        f"data.cache_dir={folder}/c",
    ]


@pytest.mark.slow
@pytest.mark.skipif(not MISTRAL_COMMON.is_dir(), reason="`make test` installs mistral_common for this")
def test_mistrals_tokenizer_is_the_same_with_mistral_common_installed(tmp_path):
    argv = mistral(tmp_path, 10)
    program = (
        "from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES as names\n"
        "assert names['mistral'] == 'MistralCommonBackend'\n"
        "from ulysft.cli import main; main()"
    )
    env = os.environ | {"PYTHONPATH": str(MISTRAL_COMMON)}
    assert subprocess.check_output([sys.executable, "-c", program, *argv], env=env, text=True) == ulysft(*argv).out


def test_a_warning_of_wrong_tokens_is_passed_on_once(tmp_path):
    said = ulysft(*mistral(tmp_path, 100_001)).err
    assert said.count("This will lead to incorrect tokenization") == 1 and "model.tokenizer" in said
    assert logging.getLogger("transformers").level == logging.ERROR
