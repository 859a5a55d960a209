"""Works out the `vllm serve` command that suits a run's settings."""

import json
import os
import re
from collections.abc import Sequence
from typing import Any

from ulysft.config import Config
from ulysft.config.lora import EXPERTS
from ulysft.errors import UserError
from ulysft.pretrained.model_config import Pretrained
from ulysft.remote import hub
from ulysft.sampling.vllm_completions import logprobs_modes
from ulysft.sampling.vllm_policies import max_lora_rank, require_plain_adapter

# These keys of a model's config do not change what the model computes, or are for vLLM to choose.
_IGNORED_CONFIG_KEY = re.compile(
    r"_.*|.*_token_id|architectures|dtype|quantization_config|transformers_version|use_cache"
)


def serve_command(config: Config, vllm: Sequence[str], gpus: int) -> list[str]:
    """Return the command for a server on `gpus` GPUs of one node, without the address at which it listens.

    `vllm` is the command that runs vLLM. This reads the model's config, but not its weights.
    """
    logprobs_mode = logprobs_modes(config.sampling)[0]
    pretrained = Pretrained.read(config.model)
    lora = pretrained.with_adapter_settings(config).lora
    flags = [f"--tensor-parallel-size={gpus}", "--max-model-len=auto", f"--logprobs-mode={logprobs_mode}"]
    if pretrained.revision:
        flags.append(f"--revision={pretrained.revision}")
    if overrides := _config_overrides(pretrained):
        flags.append(f"--hf-overrides={json.dumps(overrides)}")

    if lora.r:
        require_plain_adapter(lora.modules_to_save, bool(pretrained.added_token_ids))
        variable = "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
        flags += ["--enable-lora", f"--max-lora-rank={max_lora_rank(lora.r)}"]
        if EXPERTS in lora.target_names():
            flags.append("--enable-mixed-moe-lora-format")
    else:
        _refuse_grown_vocabulary(pretrained)
        variable = "VLLM_SERVER_DEV_MODE=1"
    model = os.path.abspath(pretrained.name) if hub.is_folder(pretrained.name) else pretrained.name
    # VLLM_HOST_IP is the address at which vLLM's own processes talk to each other.
    return ["env", variable, "VLLM_HOST_IP=127.0.0.1", *vllm, "serve", model, *flags]


def _config_overrides(pretrained: Pretrained) -> dict[str, Any]:
    """Return what the run changes in the model's config, as with `model.rope`, in the form of --hf-overrides."""
    assert pretrained.stored_config is not None
    stored = pretrained.stored_config.get_text_config().to_dict()
    changes = {
        key: value
        for key, value in pretrained.text_config.to_dict().items()
        if value != stored.get(key) and not _IGNORED_CONFIG_KEY.fullmatch(key)
    }
    is_multimodal = pretrained.text_config is not pretrained.config
    return {"text_config": changes} if changes and is_multimodal else changes


def _refuse_grown_vocabulary(pretrained: Pretrained) -> None:
    if pretrained.stored_vocab_size is not None:
        raise UserError(
            f"model.add_tokens makes the vocabulary larger than that of {pretrained.name}, so a server that starts "
            "with that model cannot reload the trained weights.",
            "Add the tokens in an earlier run, and set model.name to its export.",
        )
