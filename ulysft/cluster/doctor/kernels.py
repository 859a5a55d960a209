"""Checks each kernel of the model's mixers against its plain definition on this device, forward and backward."""

from collections.abc import Iterator

import torch

from ulysft.batch import Segment
from ulysft.cluster.doctor.findings import Finding
from ulysft.config import Config
from ulysft.mixers.registry import TYPICAL_SHAPE, mixer_class_for
from ulysft.model.hf.loading import choose_dtype, model_spec_of
from ulysft.pretrained.model_config import Pretrained

# The doctor does not read the data, so it times a row of this length unless data.seq_len is set.
_DEFAULT_ROW_TOKENS = 65_536


def check_kernels(config: Config, device: torch.device) -> Iterator[Finding]:
    """Yield a finding for each kernel that the model could use. Without a model, check those of a typical one."""
    dtype = choose_dtype(config, device)
    segments = [Segment(0, config.data.seq_len or _DEFAULT_ROW_TOKENS)]
    shapes = [TYPICAL_SHAPE]
    if config.model.name or config.model.adapter:
        shapes = model_spec_of(config, Pretrained.read(config.model)).mixer_shapes
    for shape in shapes:
        for report in mixer_class_for(shape).report_on_kernels(shape, device, dtype, segments, config.model.attention):
            yield Finding("attention", report.level, report.text, report.hint)
