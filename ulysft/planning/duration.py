"""How long a step takes, from counts of its operations and bytes. It is an estimate: nothing here is timed."""

from collections import Counter
from typing import NamedTuple

from ulysft.mixers.attention.buckets import SHORTEST_BUCKET, splits_window
from ulysft.mixers.attention.ulysses import AttentionShape
from ulysft.model.forward.recompute import kept_bytes
from ulysft.model.memory_config import MemoryConfig
from ulysft.model.tracing.layer_spec import MixerShape
from ulysft.planning.gpu_specs import Rates
from ulysft.planning.memory import MemoryModel
from ulysft.planning.work import Work

# A kernel's backward pass has five matrix products for the forward pass's two.
_ATTENTION_BACKWARD = 2.5
# How often a layer's forward pass, and the loss, read or write their widest tensor: unfused, and fused. The backward
# pass does so twice as often. Rounded from Llama's, as `make bench ARGS=traffic` counts them.
_LAYER_PASSES, _LOSS_PASSES = {False: 28, True: 9}, {False: 36, True: 4}
# Bytes for each parameter that Adam reads and writes on a device.
_ADAM_BYTES = 40
# An offloaded update runs beside the next forward pass, which hides this share of the shorter of the two.
_UPDATE_OVERLAP = 0.5
# A smaller difference between two estimates is noise, and no reason to change a setting.
NOTICEABLE_SPEED_UP = 1.02


class Duration(NamedTuple):
    parts: dict[str, float]  # the seconds of the mean step
    forward: float  # its forward passes alone

    @property
    def step(self) -> float:
        return sum(self.parts.values())


def step_duration(model: MemoryModel, memory: MemoryConfig, work: Work, rates: Rates) -> Duration:
    hardware, zero, sizes = model.hardware, model.config.deepspeed, model.sizes
    parts = {part: seconds * work.micro_batches for part, seconds in _micro_batch(model, memory, work, rates).items()}
    forward_pass = sum(_micro_batch(model, memory, work, rates, trains=False).values())
    on_rank = sizes.trained / hardware.world_size
    if zero.offloads_optimizer:
        parts["the update"] = on_rank * hardware.ranks_per_node / rates.host_adam
    else:
        parts["the update"] = on_rank * _ADAM_BYTES / rates.memory
    if zero.overlaps_update and hardware.gpu:
        parts["the update"] -= _UPDATE_OVERLAP * min(parts["the update"], forward_pass)
    if zero.stage == 2:  # the new weights go to all ranks
        parts["the update"] += _to_all(model, rates, sizes.trained * model.dtype.itemsize)
    return Duration(parts, work.micro_batches * forward_pass)


def _micro_batch(
    model: MemoryModel, memory: MemoryConfig, work: Work, rates: Rates, trains: bool = True
) -> dict[str, float]:
    model_spec, sizes, sp, size, gpu = model.model_spec, model.sizes, model.sp, model.dtype.itemsize, model.hardware.gpu
    mixers, groups, width = model.mixers(memory), model.groups(memory), work.tokens / sp
    kept, busiest = kept_bytes(model_spec, mixers, round(width), model.dtype), min(work.targets, width)
    last_of_group = {group[-1] for group in groups.recomputed}
    rerun = {index for group in groups.recomputed for index in group[:-1]}
    keeping = groups.layers_keeping_activations(memory.keep_activations)
    link = rates.network if model.hardware.ranks_per_node % sp else rates.link
    per_kind = {shape: (one.busiest, one.exchanged()) for shape, one in mixers.items()}
    seconds: Counter[str] = Counter()

    for index, (kind, layer) in enumerate(zip(model_spec.layers, sizes.layers, strict=True)):
        mixer, (share, exchanged) = mixers[kind.mixer], per_kind[kind.mixer]
        back = trains and index >= sizes.lowest
        whole = 1 + (back and index in rerun)  # forward passes of all the layer
        remixed = back and (index in last_of_group or not memory.keep_attention)  # one more of its mixer
        pruned = index == len(model_spec.layers) - 1 and mixer.prunes
        # In the backward pass, each product has one for its input and one for its weight.
        weights = whole * layer.active + back * (layer.active + layer.active_trained)
        recomputes_tiles = back and index not in keeping
        if recomputes_tiles:
            weights += layer.active - kind.unread_weights + remixed * kind.input_weights
        at_keys = min(1, kind.key_weights / layer.active)
        tokens = width * at_keys + busiest * (1 - at_keys) if pruned else width
        mixing = mixer.flops(round(work.tokens), round(work.attended)) / 3 * share
        mixing *= (whole + remixed + back * _ATTENTION_BACKWARD) * (work.targets / work.tokens if pruned else 1)
        passes = _LAYER_PASSES[memory.fuse] * (whole + recomputes_tiles + 2 * back)
        moved = passes * tokens * min(kind.widest, 4 * model_spec.hidden) * size
        own = {"matrix products": 2 * weights * tokens / rates.matmul, "element-wise work": moved / rates.memory}

        sent = exchanged * work.tokens * size * (whole + remixed + 2 * back) * (sp - 1) / sp
        copied = memory.offload * back * (3 * kept[index].input + 2 * (not remixed) * kept[index].mixed)
        zero = _zero(model, work, rates, layer.elements(model.dtype), layer.trained * back, whole + back)
        # On a GPU, copies run beside the token-wise work, and most rounds of the exchange beside the mixer.
        beside, attention = gpu * sum(own.values()), mixing / _mixing_rate(kind.mixer, work, rates)
        own["attention"] = attention
        own["the exchange"] = max(sent / link - gpu * attention, sent / link / len(mixer.turns))
        own["offloaded activations"] = max(0, copied / rates.host_link - beside)
        # ZeRO-3's traffic runs beside all of that, while ZeRO-2 makes the computation wait for each reduction.
        hidden = beside + gpu * attention if model.config.deepspeed.stage == 3 else 0
        own["ZeRO's traffic"] = max(0, zero - hidden)
        seconds.update(own)

    if model.config.get_task().head == "lm_head":
        logits = busiest * model_spec.vocabulary
        products = 1 + trains * (1 + sizes.embedding_trained)
        seconds.update({"matrix products": 2 * products * logits * model_spec.hidden / rates.matmul})
        seconds.update({"element-wise work": _LOSS_PASSES[memory.fuse] * logits * size / rates.memory})
    ends = sizes.total - sum(layer.total for layer in sizes.layers)
    trained = sizes.trained - sum(layer.trained for layer in sizes.layers)
    seconds.update({"ZeRO's traffic": _zero(model, work, rates, ends, trained * trains, 1 + trains)})
    return dict(seconds)


def _mixing_rate(shape: MixerShape, work: Work, rates: Rates) -> float:
    """Short examples and narrow windows run in a slower kernel than long blocks do."""
    if not isinstance(shape, AttentionShape):
        return rates.attention
    usual_example = 2 * work.attended / work.tokens
    narrow = shape.window is not None and not splits_window(shape.window, SHORTEST_BUCKET)
    return rates.short_attention if narrow or usual_example < SHORTEST_BUCKET else rates.attention


def _zero(model: MemoryModel, work: Work, rates: Rates, elements: int, trained: int, gathers: int) -> float:
    """Gathering weights, and reducing their gradients, which is in float32."""
    zero, world = model.config.deepspeed, model.hardware.world_size
    weights, gradients = elements * model.dtype.itemsize * gathers * (zero.stage == 3), trained * 4
    # DeepSpeed sums offloaded gradients on the GPU, so they go both ways in each micro-batch. After a step's last one,
    # they go to the host once more, for the optimizer.
    crossings = 2 + 1 / work.micro_batches if zero.offloads_optimizer else 0
    to_host = (weights * zero.offloads_parameters + gradients * crossings) / world
    reduced = gradients if zero.stage == 3 else 2 * gradients  # ZeRO-2 uses an all-reduce, which sends twice as much.
    return _to_all(model, rates, weights + reduced) + to_host / rates.host_link


def _to_all(model: MemoryModel, rates: Rates, size: float) -> float:
    """A gather or a reduction over all ranks. Between nodes, it uses the adapters of all a node's GPUs."""
    world, per_node = model.hardware.world_size, model.hardware.ranks_per_node
    rate = rates.link if world <= per_node else min(rates.link, rates.network * per_node)
    return size * (world - 1) / world / rate
