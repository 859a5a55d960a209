"""Our model in the test's own process, on one rank and without DeepSpeed."""

import torch

from tests.support import reference
from tests.support.tiny import write_jsonl
from ulysft import RowStream, load_config
from ulysft.config.schema import ModelSettings
from ulysft.mixers.all_to_all import SequenceParallelGroup
from ulysft.mixers.registry import cpu_kernels
from ulysft.model.forward.decoder import SequenceParallelModel
from ulysft.model.hf.freezing import freeze
from ulysft.model.memory_config import MemoryConfig
from ulysft.model.tracing.model_spec import trace_model
from ulysft.tasks.sft import Sft


def one_batch(folder, model, records, task="sft", **data):
    """All the records in one micro-batch, those that share a document on one trunk."""
    files = {"train": write_jsonl(folder / "data.jsonl", records), "cache_dir": folder / "cache"}
    settings = {"task": task, "model.name": model, "data": files | {"share_context": True} | data}
    config = load_config(None, settings | {"train.micro_batch_size": 2 * len(records)})
    return next(iter(RowStream(config)))


def sp_model_of(model, kernel=None, task=None, **memory):
    # As loading does, this freezes the modules that get no gradient, and the routers' fixed biases.
    freeze(model, ModelSettings())
    for name, parameter in model.named_parameters():
        if name.endswith(("correction_bias", "expert_bias")):
            parameter.requires_grad_(False)
    memory = MemoryConfig(**{"tile": 7, "head_tile": 3} | memory)
    model_spec, device = trace_model(model.config), next(model.parameters()).device
    kernels = dict.fromkeys(model_spec.mixer_shapes, kernel) if kernel else cpu_kernels(model_spec.mixer_shapes)
    return SequenceParallelModel(model, model_spec, task or Sft(), kernels, SequenceParallelGroup(), memory, device)


def loss_of(long, batch, seed=0):
    return long(batch=batch, scale=1 / batch["step"].supervised_tokens, seed=seed)[0]


def assert_exact(folder, batch, records, kernel=None, **memory):
    ours, plain = reference.load(folder), reference.load(folder)
    long = sp_model_of(ours, kernel, **memory)
    found, expected = loss_of(long, batch), reference.answer_loss(plain, records)
    torch.testing.assert_close(found, expected)
    reference.assert_same_gradients(reference.gradients(ours, found), reference.gradients(plain, expected))
    return long
