"""Learns what a layer is made of by running it once on the meta device. Whatever is not understood is refused."""

import contextlib
import math
from collections import UserDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ulysft.errors import UnsupportedModelError
from ulysft.mixers.base import LayerContext, MixerCall, MixerShape
from ulysft.mixers.registry import mixer_class_for
from ulysft.model import layer_split
from ulysft.model.experts.balance import Router
from ulysft.model.submodules import ExpertsCall, expert_matrix_names, is_experts
from ulysft.model.token_values import TokenValues
from ulysft.model.tracing.meta_device import Dataflow

# Tracing runs on this many tokens. It is a prime that no model has as a size, so any dimension that it divides counts
# tokens.
TRACED_TOKENS = 1009
# The entries of a config's `layer_types` for layers that treat each token alone, and so need no mixer.
MIXERLESS_LAYER_TYPES = ("mlp", "moe")
# The autograd nodes of additions, and of the operations that change neither the values nor their order.
_NODES_THAT_KEEP_TERMS = {
    f"{operation}Backward{variant}"
    for operation in ("Add", "View", "UnsafeView", "Squeeze", "Unsqueeze", "ToCopy", "Clone")
    for variant in (0, 1)
}


class OutputSpec(NamedTuple):
    """The output of a submodule, as it was traced on `TRACED_TOKENS` tokens in bf16."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    def zeros(self, like: Tensor) -> Tensor:
        """Return zeros in place of this output, for as many tokens as `like` has. They take the memory of one row."""
        shape = [size // TRACED_TOKENS * len(like) if size % TRACED_TOKENS == 0 else size for size in self.shape]
        dtype = like.dtype if self.dtype == torch.bfloat16 else self.dtype  # bf16 stands for the model's dtype.
        return like.new_zeros(shape[-1:], dtype=dtype).expand(shape)


class Skips(NamedTuple):
    """The submodules of a layer that one of its halves need not compute, by their names."""

    unused: Mapping[str, OutputSpec]  # The half's result does not depend on these.
    unread: tuple[str, ...]  # No gradient depends on the outputs of these linear modules, so recomputation skips them.


class ExpertsCut(NamedTuple):
    """How a layer's second half is cut at its experts, so that they can run slice by slice."""

    name: str  # That of the experts module in the layer.
    width: int  # The elements of the experts' input and output for a token.
    output_is_added: bool  # Whether the layer does nothing with the experts' output but add it to its own.
    skips: Skips  # What routing the tokens does not need.


class Routing(NamedTuple):
    """The routed experts of a layer."""

    experts: int
    active: int  # The experts that each token is sent to.
    matrix_shape: tuple[int, ...]  # That of one expert's last matrix.
    expert_size: int  # The weights in the matrices of one expert.
    # It is None if the layer calls experts more than once, or before a mixer. They then run tile by tile.
    cut: ExpertsCut | None


class FirstHalf(NamedTuple):
    """The part of a layer from its start up to one of its mixers."""

    mixer_shape: MixerShape
    skips: Skips
    skips_without_queries: Skips  # On a tile without queries, the first of the mixer's inputs is not needed.


@dataclass(frozen=True, eq=False)
class LayerSpec:
    """What the schedule and the plan need to know of a layer. Layers that are built alike share one instance."""

    first_halves: tuple[FirstHalf, ...]  # One for each of its mixers. Most layers have one mixer.
    second_half_skips: Skips
    tuple_length: int  # That of its output, or 0 if it returns a tensor.
    token_axes: tuple[int | None, ...]  # Those of its arguments.
    shared_reads: tuple[Any, ...]  # The keys of the values that it reads from earlier layers.
    shared_writes: Mapping[Any, TokenValues]  # The values that it offers to later layers, as they were traced.
    max_width: int  # The most elements that any of its tensors has for a token.
    key_weights: int  # The number of parameters that every token passes through, even if it is no query.
    first_half_weights: int
    unread_weights: int  # The number of parameters that recomputing the second half skips.
    routing: Routing | None
    router: Router | None  # None if the layer has no router whose logits Transformers records, or has several.

    @property
    def mixer_shapes(self) -> list[MixerShape]:
        return [half.mixer_shape for half in self.first_halves]

    @property
    def can_skip_queries(self) -> bool:
        """Whether the layer can compute its output for only some tokens, which is all that the last layer has to do.

        Only its last mixer skips any, so no gradient may flow through an earlier one.
        """
        if not self.first_halves:
            return True
        *earlier_classes, last_class = map(mixer_class_for, self.mixer_shapes)
        return last_class.can_skip_queries and not any(earlier.is_differentiable for earlier in earlier_classes)


def trace_layer(
    layer: nn.Module,
    x: Tensor,
    arguments: TokenValues,
    shared: dict[Any, Any],
    config: Any,
    layer_type: str | None,
    router_recorders: Sequence[Any] = (),
) -> LayerSpec:
    """Run a layer on the meta tensor `x`, [TRACED_TOKENS, hidden], and describe it. Raises `UnsupportedModelError`.

    `shared` has the values that earlier layers have shared, and gets those of this layer. `router_recorders` are
    Transformers' `OutputRecorder`s for the model's router logits.
    """
    args, kwargs = arguments.value
    shared_record = _SharedRecord(shared)
    tracer = _LayerTracer(layer, x, LayerContext(config, layer_type, kwargs), router_recorders)
    layer_output = tracer.run(layer_split.CallArguments(args, kwargs, shared_record))
    shared.update(shared_record)

    layer_class = type(layer).__name__
    if not tracer.calls and layer_type not in MIXERLESS_LAYER_TYPES:
        raise UnsupportedModelError(f"its layer {layer_class} mixes tokens in a way that ulysft does not know")
    if tracer.dataflow.reads_values:
        raise UnsupportedModelError(f"its layer {layer_class} has control flow that depends on the values of tensors")
    y = layer_split.output_hidden_states(layer_output)
    if y.shape != x.shape:
        raise UnsupportedModelError("its layers change the shape of the hidden states")

    shared_writes = {key: _with_token_axes(TokenValues.of(value)) for key, value in shared_record.items()}
    shared_tensors = [leaf for value in shared_writes.values() for leaf in value.leaves if isinstance(leaf, Tensor)]
    first_halves = []
    key_inputs: list[Tensor] = []  # These are computed for every token, even in the last layer.
    for traced in tracer.calls:
        queries, *other_inputs = traced.call.inputs
        is_last = traced is tracer.calls[-1]
        other_results = [*other_inputs, *traced.call.weights, *(shared_tensors if is_last else [])]
        skips = tracer.skips([queries, *other_results], traced.progress)
        first_halves.append(FirstHalf(traced.mixer_shape, skips, tracer.skips(other_results, traced.progress)))
        key_inputs += other_inputs if is_last else traced.call.inputs
    all_inputs = [tensor for traced in tracer.calls for tensor in traced.call.inputs]
    second_half_skips = tracer.skips([y], tracer.progress())
    routing = tracer.routing(y)
    shapes = tracer.dataflow.shapes
    if routing and routing.cut:  # What the experts compute is no part of a tile.
        shapes = shapes - tracer.experts_calls[0].inner_shapes
    sizes = [shape.numel() for shape in shapes]
    return LayerSpec(
        first_halves=tuple(first_halves),
        second_half_skips=second_half_skips,
        tuple_length=0 if isinstance(layer_output, Tensor) else len(layer_output),
        token_axes=tuple(_with_token_axes(arguments).token_axes),
        shared_reads=tuple(shared_record.read_keys),
        shared_writes=shared_writes,
        max_width=max(size // TRACED_TOKENS for size in sizes if size % TRACED_TOKENS == 0),
        key_weights=_count_parameters(layer, tracer.dataflow.sources(key_inputs)),
        first_half_weights=_count_parameters(layer, tracer.dataflow.sources(all_inputs)),
        unread_weights=_count_parameters(layer, second_half_skips.unread),
        routing=routing,
        router=tracer.router(routing),
    )


class _Progress(NamedTuple):
    """What a layer has done up to some point, by the names of its submodules."""

    called: set[str]
    saved: set[str]  # Autograd has saved their outputs, or tensors that were computed from those.


class _TracedCall(NamedTuple):
    call: MixerCall
    mixer_shape: MixerShape
    progress: _Progress


class _TracedExperts(NamedTuple):
    """One call of an experts module."""

    name: str
    call: ExpertsCall
    mixers_passed: int
    progress: _Progress  # That of the layer as the call began.
    inner_shapes: set[torch.Size]  # The shapes that the layer had not computed before this call, and did inside it.
    output_node: Any  # The autograd node that made the output.


class _SharedRecord(UserDict):
    """Holds the values that a layer shares, and notes which of the earlier layers' values it reads."""

    def __init__(self, earlier_values: Mapping[Any, Any]) -> None:
        super().__init__()
        self._earlier_values = earlier_values
        self.read_keys: list[Any] = []

    def __missing__(self, key: Any) -> Any:
        self.read_keys.append(key)
        # Return new tensors, so that tracing does not follow them into the earlier layer.
        return tree_map_only(Tensor, torch.empty_like, self._earlier_values[key])


class _LayerTracer:
    """Runs a layer once, and records its submodules' outputs, what depends on them, and its calls of a mixer."""

    def __init__(self, layer: nn.Module, x: Tensor, context: LayerContext, router_recorders: Sequence[Any]) -> None:
        self._router_recorders = router_recorders
        self._layer = layer
        self._x = x
        self._context = context
        # For each submodule, the distinct outputs of its calls. None stands for anything but a floating-point tensor.
        self._outputs: dict[str, set[OutputSpec | None]] = {}
        self._saved: set[str] = set()
        self.dataflow = Dataflow()
        self.calls: list[_TracedCall] = []
        self.experts_calls: list[_TracedExperts] = []
        self._before_experts: tuple[_Progress, set[torch.Size]] = (self.progress(), set())
        self._router_calls: list[tuple[str, int, int]] = []  # The name, the logits' index and the number of experts.

    def run(self, arguments: layer_split.CallArguments) -> Tensor | tuple[Any, ...]:
        """Run the layer with autograd on, and return its output."""
        with contextlib.ExitStack() as stack:
            for name, module in self._layer.named_modules():
                if module is not self._layer:
                    hook = partial(self._record_output, name)
                    stack.enter_context(module.register_forward_hook(hook, with_kwargs=True))
                if is_experts(module):
                    stack.enter_context(module.register_forward_pre_hook(self._note_state_before_experts))
            stack.enter_context(self.dataflow)
            # No backward pass is run, so it does not matter which tensor would be unpacked.
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._record_saved, lambda _: self._x))
            x = self._x.detach().requires_grad_().clone()  # It is no leaf, so the layer may change it in place.
            return layer_split.run_with_mixer(self._layer, x, arguments, self._record_mixer_call)

    def progress(self) -> _Progress:
        return _Progress(called=set(self._outputs), saved=set(self._saved))

    def skips(self, results: list[Tensor], progress: _Progress) -> Skips:
        """Find what can be left out of a half that gives `results`, and that has ended at `progress`."""
        needed = self.dataflow.sources(results)
        unused: dict[str, OutputSpec] = {}
        unread: list[str] = []
        # Zeros can stand in for an output only if nothing writes to it, and if it is alike in all calls.
        for name in sorted(progress.called - self.dataflow.overwritten - self._names_around_mixers()):
            if len(self._outputs[name]) != 1:
                continue
            (output,) = self._outputs[name]
            if output is not None and name not in needed:
                unused[name] = output
            elif type(self._layer.get_submodule(name)) is nn.Linear and name not in progress.saved:
                unread.append(name)
        return Skips(unused, tuple(unread))

    def routing(self, y: Tensor) -> Routing | None:
        """Describe the layer's experts, if it has any. `y` is the layer's output."""
        if not self.experts_calls:
            return None
        name, call, mixers_passed, progress, _, output_node = self.experts_calls[0]
        module = self._layer.get_submodule(name)
        matrices = [getattr(module, matrix_name) for matrix_name in expert_matrix_names(module)]
        cut = None
        if len(self.experts_calls) == 1 and mixers_passed == len(self.calls) and len(call.x) == TRACED_TOKENS:
            output_is_added = call.x.numel() == y.numel() and _is_only_added(output_node, y)
            cut = ExpertsCut(name, call.x.shape[1], output_is_added, self.skips(list(call), progress))
        return Routing(
            experts=len(matrices[-1]),
            active=call.chosen.shape[-1],
            matrix_shape=tuple(matrices[-1].shape[1:]),
            expert_size=sum(matrix[0].numel() for matrix in matrices),
            cut=cut,
        )

    def router(self, routing: Routing | None) -> Router | None:
        """Describe the layer's router, if it has exactly one."""
        active = routing.active if routing else getattr(self._context.config, "num_experts_per_tok", None)
        if len(self._router_calls) != 1 or not active:
            return None
        return Router(*self._router_calls[0], active)

    def _note_state_before_experts(self, module: nn.Module, args: Any) -> None:
        self._before_experts = (self.progress(), set(self.dataflow.shapes))

    def _names_around_mixers(self) -> set[str]:
        """Return the submodules inside which a mixer is called. They must run, as the calls are answered in turn."""
        callers = {traced.call.module for traced in self.calls}
        return {name for name, module in self._layer.named_modules() if not callers.isdisjoint(module.modules())}

    def _record_output(self, name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        output_spec = None
        if isinstance(output, Tensor) and output.is_floating_point():
            output_spec = OutputSpec(tuple(output.shape), output.dtype)
            self.dataflow.name_tensor(output, name)
        self._outputs.setdefault(name, set()).add(output_spec)

        if is_experts(module):
            progress, earlier_shapes = self._before_experts
            inner_shapes = self.dataflow.shapes - earlier_shapes
            call = ExpertsCall.of(args, kwargs)
            self.experts_calls.append(
                _TracedExperts(name, call, len(self.calls), progress, inner_shapes, output.grad_fn)
            )
        for recorder in self._router_recorders:
            if type(module) is recorder.target_class and f".{recorder.layer_name or name}." in f".{name}.":
                logits = output if isinstance(output, Tensor) else output[recorder.index]
                self._router_calls.append((name, recorder.index, logits.shape[-1]))

    def _record_saved(self, tensor: Tensor) -> None:
        self._saved.update(self.dataflow.sources([tensor]))

    def _record_mixer_call(self, call: MixerCall) -> Tensor:
        """Note the call, and answer it with an output that depends on none of the submodules."""
        if any(tensor.dim() != 3 or len(tensor) != TRACED_TOKENS for tensor in call.inputs):
            raise UnsupportedModelError("its attention does not take one query, key and value for each token")
        shape = call.mixer_class.read_shape(call, self._context)
        self.calls.append(_TracedCall(call, shape, self.progress()))
        size = (TRACED_TOKENS, shape.heads, shape.output_size // shape.heads)
        if not call.mixer_class.is_differentiable:
            return torch.empty(size, dtype=torch.int32, device=self._x.device)
        return torch.empty(size, dtype=self._x.dtype, device=self._x.device, requires_grad=True)


def _is_only_added(term_node: Any, total: Tensor) -> bool:
    """Whether the autograd graph shows that `total` is the result of `term_node` plus values independent of that."""

    @cache
    def paths_to_term(node: Any) -> float:
        """Count the paths from this node to the term. One through any other operation than a sum counts as infinite."""
        if node is term_node:
            return 1
        count = sum(paths_to_term(parent) for parent, _ in node.next_functions if parent is not None)
        keeps_values = node.name() in _NODES_THAT_KEEP_TERMS and getattr(node, "_saved_alpha", 1) == 1
        return count if keeps_values or not count else math.inf

    return paths_to_term(total.grad_fn) == 1


def _count_parameters(layer: nn.Module, submodule_names: Iterable[str]) -> int:
    """Count the elements of the parameters that these submodules own directly."""
    parameters: set[nn.Parameter] = set()
    for name in submodule_names:
        parameters.update(layer.get_submodule(name).parameters(recurse=False))
    return sum(parameter.numel() for parameter in parameters)


def _with_token_axes(values: TokenValues) -> TokenValues:
    return replace(values, token_axes=[_token_axis(leaf) for leaf in values.leaves])


def _token_axis(argument: Any) -> int | None:
    """Return the dimension of a layer's argument that counts tokens, if it has one."""
    if not isinstance(argument, Tensor):
        return None
    axes = [axis for axis, size in enumerate(argument.shape) if size == TRACED_TOKENS]
    if len(axes) > 1:
        raise UnsupportedModelError("it passes its layers a mask or a bias with an entry for each pair of tokens")
    return axes[0] if axes else None
