"""Estimates how long a step takes, from counts of its FLOPs and bytes. Nothing here is timed."""

from collections import Counter
from typing import NamedTuple

from ulysft.mixers.base import Mixer
from ulysft.model.forward.recompute import RecomputeGroups, SavedSizes, saved_bytes_by_layer
from ulysft.model.memory_config import MemoryConfig
from ulysft.planning.flops import FORWARD_AND_BACKWARD, LayerFlops, flops_by_layer, lm_head_flops
from ulysft.planning.gpu_specs import Rates
from ulysft.planning.memory import MemoryModel
from ulysft.planning.work import Work

# A smaller difference between two estimates is noise, and no reason to change a setting.
NOTICEABLE_SPEED_UP = 1.02

# How often a layer's forward pass, and the loss, read or write their widest tensor, by whether they are fused. These
# are rounded from Llama's, as `make bench ARGS=traffic` counts them.
_LAYER_ACCESSES = {False: 28, True: 9}
_LOSS_ACCESSES = {False: 36, True: 4}
# A layer's widest tensor counts as at most this many times the hidden size.
_MAX_WIDTH_RATIO = 4
# The bytes that Adam reads and writes on a device for each parameter.
_ADAM_BYTES = 40
# ZeRO reduces gradients in float32.
_GRADIENT_ITEMSIZE = 4
# FP8 kernels are twice as fast as those for bf16, but their factors must be rounded first. This is an assumption.
_FP8_SPEED_UP = 1.5
# An offloaded update runs beside the next forward pass, which hides this share of the shorter of the two.
_UPDATE_OVERLAP = 0.5


class Duration(NamedTuple):
    """The estimated time of the mean step, in seconds."""

    parts: dict[str, float]  # By what the time is spent on. The keys are shown to the user.
    forward: float  # The step's forward passes alone, as in an evaluation.

    @property
    def step(self) -> float:
        return sum(self.parts.values())


def step_duration(model: MemoryModel, memory: MemoryConfig, work: Work, rates: Rates) -> Duration:
    """Estimate the time of a step that holds this `work`, on hardware with these `rates`."""
    estimator = _Estimator(model, memory, work, rates)
    micro_batch = estimator.micro_batch_seconds(trains=True)
    forward_pass = sum(estimator.micro_batch_seconds(trains=False).values())
    parts = {part: seconds * work.micro_batches for part, seconds in micro_batch.items()}
    sampling = model.config.get_task().sampling
    if sampling and sampling.keeps_starting_weights:
        parts["the reference model"] = work.micro_batches * forward_pass
    parts["the update"] = estimator.update_seconds(forward_pass)
    return Duration(parts, work.micro_batches * forward_pass)


class _LayerPasses(NamedTuple):
    """What one layer runs for a micro-batch."""

    forwards: int  # The forward passes of the whole layer: two if it is recomputed with its group.
    backward: bool
    recomputes_tiles: bool  # Its backward pass rebuilds the tiles' graphs.
    recomputes_mixer: bool  # Its backward pass first runs the mixer forward again.

    @property
    def mixer_forwards(self) -> int:
        return self.forwards + 1 if self.recomputes_mixer else self.forwards

    def backward_as_forwards(self, ratio: float = 2) -> float:
        """Return the cost of the backward pass, if there is one, given that it costs `ratio` forward passes."""
        return ratio if self.backward else 0


class _Estimator:
    """Estimates the parts of a step's time on the busiest rank."""

    def __init__(self, model: MemoryModel, memory: MemoryConfig, work: Work, rates: Rates) -> None:
        self.model = model
        self.memory = memory
        self.work = work
        self.rates = rates
        self.itemsize = model.dtype.itemsize
        self.tokens_per_rank = work.tokens / model.sp
        self.targets_on_rank = min(work.targets, self.tokens_per_rank)  # They may well all be on one rank.

        mixers = model.mixers(memory)
        self.layer_flops = flops_by_layer(model.model_spec, model.param_counts, mixers)
        if model.router_aux_loss:  # The last layer then computes every token.
            self.layer_flops[-1] = self.layer_flops[-1]._replace(only_targets_are_queries=False)
        self.saved_bytes = saved_bytes_by_layer(model.model_spec, mixers, round(self.tokens_per_rank), model.dtype)
        self.groups: RecomputeGroups = model.recompute_groups(memory)
        self.keeping_activations = self.groups.layers_keeping_activations(memory.keep_activations)
        # These two go through all ranks' heads, so they are worked out once for each mixer and not for each layer.
        self.mixer_shares = {mixer: mixer.busiest_rank_share for mixer in mixers.values()}
        self.exchanged_elements = {mixer: mixer.exchanged_elements() for mixer in mixers.values()}

    def micro_batch_seconds(self, *, trains: bool) -> dict[str, float]:
        """Return the parts of one micro-batch's time. Unless it `trains`, it has only a forward pass."""
        model_spec = self.model.model_spec
        counts = self.model.param_counts
        seconds: Counter[str] = Counter()  # Its `update` adds to the values that it has.
        for index in range(len(model_spec.layers)):
            seconds.update(self._layer_seconds(index, self._passes_of(index, trains)))

        if self.model.config.get_task().head == "lm_head":
            flops = lm_head_flops(model_spec, counts, self.targets_on_rank, backward=trains)
            logits = self.targets_on_rank * model_spec.vocab_size
            accessed_bytes = _LOSS_ACCESSES[self.memory.fuse] * logits * self.itemsize
            seconds.update({"matrix products": flops / self.rates.matmul})
            seconds.update({"element-wise work": accessed_bytes / self.rates.memory_bandwidth})

        # The embeddings and the head are gathered and reduced too, with no computation to hide that.
        outside_layers = counts.total - sum(layer.total for layer in counts.layers)
        trained_outside_layers = counts.trained - sum(layer.trained for layer in counts.layers)
        if trains:
            zero_seconds = self._zero_seconds(outside_layers, trained_outside_layers, gathers=2)
        else:
            zero_seconds = self._zero_seconds(outside_layers, reduced_elements=0, gathers=1)
        seconds.update({"ZeRO's traffic": zero_seconds})
        return dict(seconds)

    def update_seconds(self, forward_pass_seconds: float) -> float:
        """Return the time by which the optimizer's update holds up the next step."""
        hardware = self.model.hardware
        zero = self.model.config.deepspeed
        trained = self.model.param_counts.trained
        trained_per_rank = trained / hardware.world_size
        if zero.offloads_optimizer:  # The ranks of a node share its CPUs.
            seconds = trained_per_rank * hardware.ranks_per_node / self.rates.host_adam
        else:
            seconds = trained_per_rank * _ADAM_BYTES / self.rates.memory_bandwidth
        if zero.overlaps_update and hardware.has_gpus:
            seconds -= _UPDATE_OVERLAP * min(seconds, forward_pass_seconds)
        if zero.stage == 2:  # The new weights go to all ranks.
            seconds += self._collective_seconds(trained * self.itemsize)
        return seconds

    def _passes_of(self, index: int, trains: bool) -> _LayerPasses:
        if not trains or index < self.model.param_counts.lowest_trained_layer:
            return _LayerPasses(forwards=1, backward=False, recomputes_tiles=False, recomputes_mixer=False)
        runs_again = any(index in group[:-1] for group in self.groups.recomputed)
        ends_group = any(index == group[-1] for group in self.groups.recomputed)
        return _LayerPasses(
            forwards=2 if runs_again else 1,
            backward=True,
            recomputes_tiles=index not in self.keeping_activations,
            recomputes_mixer=ends_group or not self.memory.keep_attention,
        )

    def _layer_seconds(self, index: int, passes: _LayerPasses) -> dict[str, float]:
        """Return the parts of one layer's time. Each transfer counts only as far as no computation hides it."""
        flops = self.layer_flops[index]
        tokens = self.tokens_per_rank
        if flops.only_targets_are_queries:
            tokens = tokens * flops.key_share + self.targets_on_rank * (1 - flops.key_share)
        matmul = _matmul_flops_per_token(flops, passes) * tokens / self.rates.matmul
        counts = self.model.param_counts.layers[index]
        matmul *= 1 - counts.in_fp8 / counts.active * (1 - 1 / _FP8_SPEED_UP)
        element_wise = self._element_wise_seconds(index, passes, tokens)
        mixing = sum(self._mixer_seconds(mixer, flops, passes) for mixer in flops.mixers)

        # On a GPU, copies to the host run beside the token-wise work, and the all-to-all runs beside the mixer.
        # ZeRO-3's traffic runs beside both, while ZeRO-2 makes the computation wait for each reduction.
        on_gpu = self.model.hardware.has_gpus
        hides_offload = matmul + element_wise if on_gpu else 0
        hides_exchange = mixing if on_gpu else 0
        hides_zero = hides_offload + hides_exchange if self.model.config.deepspeed.stage == 3 else 0

        exchanges = [(self._exchange_seconds(mixer, passes), len(mixer.rounds)) for mixer in flops.mixers]
        exchange = sum(seconds for seconds, _ in exchanges)
        one_round = sum(seconds / rounds for seconds, rounds in exchanges)  # So much can never be hidden.
        return {
            "matrix products": matmul,
            **self._packed_expert_seconds(index, passes, matmul * self._expert_share(index)),
            "element-wise work": element_wise,
            "attention": mixing,
            "the exchange": max(exchange - hides_exchange, one_round),
            "offloaded activations": max(0, self._offload_seconds(self.saved_bytes[index], passes) - hides_offload),
            "ZeRO's traffic": max(0, self._layer_zero_seconds(index, passes) - hides_zero),
        }

    def _expert_share(self, index: int) -> float:
        """Return the share of a layer's matrix products that its routed experts compute."""
        routing = self.model.model_spec.layers[index].routing
        return routing.active * routing.expert_size / self.model.param_counts.layers[index].active if routing else 0

    def _packed_expert_seconds(self, index: int, passes: _LayerPasses, expert_products: float) -> dict[str, float]:
        """Return the time of expanding a layer's packed experts, and of gathering them as far as that is not hidden."""
        counts, routing = self.model.param_counts, self.model.model_spec.layers[index].routing
        placement = self.model.expert_placement(self.memory)
        if not (counts.expert_format and placement and routing and routing.cut):
            return {}
        reads = passes.forwards
        if passes.backward:
            reads += 1 if routing.cut.output_is_added else 2
        weights = counts.layers[index].packed * reads
        expanding = weights * counts.expert_format.accessed_bytes / self.rates.memory_bandwidth
        packed_bytes = counts.packed_bytes(self.model.dtype, weights)
        gathering = self._collective_seconds(packed_bytes) if placement.shards > 1 else 0
        if placement.on_host:
            gathering += packed_bytes / placement.shards / self.rates.host_link
        hidden = expert_products + expanding if self.model.hardware.has_gpus else 0
        return {"expanding experts": expanding, "gathering experts": max(0, gathering - hidden)}

    def _element_wise_seconds(self, index: int, passes: _LayerPasses, tokens: float) -> float:
        model_spec = self.model.model_spec
        forwards = passes.forwards + passes.backward_as_forwards()
        if passes.recomputes_tiles:
            forwards += 1
        accesses = _LAYER_ACCESSES[self.memory.fuse] * forwards
        width = min(model_spec.layers[index].max_width, _MAX_WIDTH_RATIO * model_spec.residual_size)
        return accesses * tokens * width * self.itemsize / self.rates.memory_bandwidth

    def _mixer_seconds(self, mixer: Mixer, flops: LayerFlops, passes: _LayerPasses) -> float:
        work = self.work
        tokens, attended_pairs = round(work.tokens), round(work.attended_pairs)
        is_slow = mixer.runs_short_blocks(work.tokens, work.attended_pairs)
        flop_rate = self.rates.short_attention if is_slow else self.rates.attention
        computing = mixer.flops(tokens, attended_pairs) / FORWARD_AND_BACKWARD / flop_rate
        fetching = mixer.fetched_elements(tokens, attended_pairs) * self.itemsize / self.rates.memory_bandwidth
        forward_seconds = max(computing, fetching) * self.mixer_shares[mixer]
        forwards = passes.mixer_forwards + passes.backward_as_forwards(mixer.backward_time_ratio)
        return forward_seconds * forwards * flops.query_share(mixer, work.targets / work.tokens)

    def _exchange_seconds(self, mixer: Mixer, passes: _LayerPasses) -> float:
        sp = self.model.sp
        forwards = passes.mixer_forwards + passes.backward_as_forwards(2 if mixer.is_differentiable else 0)
        exchanged_bytes = self.exchanged_elements[mixer] * self.work.tokens * self.itemsize * forwards
        sent_bytes = exchanged_bytes * (sp - 1) / sp  # A rank's own tokens stay where they are.
        spans_nodes = self.model.hardware.ranks_per_node % sp != 0
        return sent_bytes / (self.rates.network if spans_nodes else self.rates.link)

    def _offload_seconds(self, saved_bytes: SavedSizes, passes: _LayerPasses) -> float:
        if not self.memory.offload or not passes.backward:
            return 0
        copied_bytes = 3 * saved_bytes.input  # It goes to the host, and comes back once for each half.
        if not passes.recomputes_mixer:
            copied_bytes += 2 * saved_bytes.mixer_output
        return copied_bytes / self.rates.host_link

    def _layer_zero_seconds(self, index: int, passes: _LayerPasses) -> float:
        counts = self.model.param_counts.layers[index]
        elements = counts.elements(self.model.dtype)
        if passes.backward:
            return self._zero_seconds(elements, counts.trained, gathers=passes.forwards + 1)
        return self._zero_seconds(elements, reduced_elements=0, gathers=passes.forwards)

    def _zero_seconds(self, weight_elements: int, reduced_elements: int, gathers: int) -> float:
        """Return the time that ZeRO takes to gather some weights several times, and to reduce their gradients."""
        zero = self.model.config.deepspeed
        gathered_bytes = weight_elements * self.itemsize * gathers if zero.stage == 3 else 0
        gradient_bytes = reduced_elements * _GRADIENT_ITEMSIZE
        # ZeRO-2 uses an all-reduce, which sends twice as much as ZeRO-3's reduce-scatter.
        reduced_bytes = gradient_bytes if zero.stage == 3 else 2 * gradient_bytes

        host_bytes: float = gathered_bytes if zero.offloads_parameters else 0
        if zero.offloads_optimizer:
            # DeepSpeed sums offloaded gradients on the GPU, so they go both ways in each micro-batch. After a step's
            # last one, they go to the host once more, for the optimizer.
            host_bytes += gradient_bytes * (2 + 1 / self.work.micro_batches)
        host_seconds = host_bytes / self.model.hardware.world_size / self.rates.host_link
        return self._collective_seconds(gathered_bytes + reduced_bytes) + host_seconds

    def _collective_seconds(self, total_bytes: float) -> float:
        """Return the time of a gather or a reduction over all ranks."""
        world_size = self.model.hardware.world_size
        ranks_per_node = self.model.hardware.ranks_per_node
        rate = self.rates.link
        if world_size > ranks_per_node:  # Between nodes, it uses the network adapters of all of a node's GPUs.
            rate = min(rate, self.rates.network * ranks_per_node)
        return total_bytes * (world_size - 1) / world_size / rate


def _matmul_flops_per_token(flops: LayerFlops, passes: _LayerPasses) -> float:
    """Return the FLOPs of all matrix products that a layer runs for a token, including the recomputed ones."""
    total = passes.forwards * flops.forward
    if passes.backward:
        total += flops.backward
    if passes.recomputes_tiles:
        total += flops.recomputed_halves
        if passes.recomputes_mixer:
            total += flops.first_half
    return total
