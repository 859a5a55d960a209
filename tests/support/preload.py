"""Imported once by the process that test ranks are forked from. It must start no thread and touch no GPU."""

import gc
import os
from importlib import import_module

from ulysft.cli import _quiet_libraries
from ulysft.runtime.environment import import_deepspeed, prepare_environment

_quiet_libraries()
prepare_environment()
os.environ["OMP_NUM_THREADS"] = "1"

import_deepspeed()
for name in (
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "peft",
    "torch.utils.tensorboard",
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.tokenization_auto",
    "ulysft.training.trainer",
):
    import_module(name)
import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
gc.freeze()  # or each rank's first collection copies every page
