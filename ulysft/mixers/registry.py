"""The kinds of token mixer, and the functions by which the rest of the package reaches them.

To add a kind, write a subclass of `base.Mixer` and list it in `MIXER_CLASSES`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ulysft.batch import Segment
from ulysft.mixers.all_to_all import SequenceParallelGroup
from ulysft.mixers.attention.mixer import AttentionMixer
from ulysft.mixers.attention.ulysses import AttentionShape
from ulysft.mixers.base import Mixer, MixerSettings, MixerShape
from ulysft.mixers.ngrams import NgramMixer
from ulysft.mixers.recurrent.mixer import ScanMixer
from ulysft.mixers.sparse.deepseek_v4 import CompressedMixer
from ulysft.mixers.sparse.indexers import SelectionMixer
from ulysft.mixers.sparse.mixer import SparseMixer

MIXER_CLASSES: tuple[type[Mixer], ...] = (
    AttentionMixer,
    ScanMixer,
    SelectionMixer,
    SparseMixer,
    CompressedMixer,
    NgramMixer,
)

# The attention of Llama-3.1-8B, on which the doctor checks the kernels if no model is named.
TYPICAL_SHAPE: MixerShape = AttentionShape(heads=32, kv_heads=8, key_dim=128, value_dim=128, window=None)

# A kernel, and a mixer, for each shape that a model's layers have. Only a mixer knows the type of its kernel.
Kernels = Mapping[MixerShape, Any]
Mixers = Mapping[MixerShape, Mixer]


def mixer_class_for(shape: MixerShape) -> type[Mixer]:
    """Return the kind of mixer that has shapes of this type."""
    return next(mixer_class for mixer_class in MIXER_CLASSES if type(shape) is mixer_class.shape_class)


def mixer_for(
    shape: MixerShape, kernel: Any, sp_group: SequenceParallelGroup, settings: MixerSettings, device: torch.device
) -> Mixer:
    """Make the mixer for the layers of one shape. `kernel` may be None if only the mixer's costs are needed."""
    return mixer_class_for(shape)(shape, kernel, sp_group, settings, device)


def untrained_modules(decoder: nn.Module) -> list[nn.Module]:
    """Return the decoder's modules to which no loss gives a gradient, such as the indexers of sparse attention."""
    return [module for mixer_class in MIXER_CLASSES for module in mixer_class.untrained_modules(decoder)]


def choose_kernels(
    shapes: Sequence[MixerShape],
    segments: Sequence[Segment],
    *,
    sp: int,
    settings: MixerSettings,
    attention_setting: str,
    device: torch.device,
    dtype: torch.dtype,
) -> Kernels:
    """Check the kernels on the device, and pick for each shape the best one for micro-batches like `segments`."""
    mixers = [mixer_for(shape, None, SequenceParallelGroup(sp), settings, device) for shape in shapes]
    return {mixer.shape: mixer.choose_kernel(dtype, segments, attention_setting) for mixer in mixers}


def cpu_kernels(shapes: Sequence[MixerShape]) -> Kernels:
    """Return each shape's CPU kernel, without checking it."""
    return {shape: mixer_class_for(shape).cpu_kernel() for shape in shapes}


def meta_kernels(shapes: Sequence[MixerShape], gpu: bool) -> Kernels:
    """Return kernels for the meta device, which allocate what the real ones would on a GPU or a CPU."""
    return {shape: mixer_class_for(shape).meta_kernel(gpu) for shape in shapes}
