"""Imported once by the process that test ranks are forked from. It must start no thread and touch no GPU."""

import os

from ulysft.cli import _quiet_libraries
from ulysft.training.extensions import prepare_environment

_quiet_libraries()
prepare_environment()
os.environ["OMP_NUM_THREADS"] = "1"

from ulysft.training.engine import import_deepspeed  # noqa: E402

import_deepspeed()

import peft  # noqa: E402, F401
import torch.utils.tensorboard  # noqa: E402, F401
import transformers.models.llama.modeling_llama  # noqa: E402, F401

import ulysft.training.loop  # noqa: E402, F401
