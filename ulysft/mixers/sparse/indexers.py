"""An indexer as a kind of mixer: how its queries, keys and weights are taken from Transformers' own code.

Transformers' indexers all follow one pattern. They compute their keys, hand them to a cache and get all keys back,
multiply their queries with those, combine the heads' scores, and call a function that selects the best. We run that
code on a tile, and replace the cache, the keys that it returns, and the top-k function.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ulysft.batch import Segment
from ulysft.errors import UnsupportedModelError
from ulysft.mixers.base import KernelReport, LayerContext, Mixer, MixerCall, Rounds, mixer_call_handler, shared_values
from ulysft.mixers.head_groups import assign_all_heads_to_all_ranks
from ulysft.mixers.modeling_files import globals_of, rebound_globals
from ulysft.mixers.sparse.kernels.base import ScoreKernel
from ulysft.mixers.sparse.kernels.choice import choose_score_kernel, report_on_score_kernels, traced_score_kernel
from ulysft.mixers.sparse.kernels.torch_kernels import TorchScoreKernel
from ulysft.mixers.sparse.selection import Pool, SelectionPlan, SelectionShape

# The key under which an indexer shares its selection with later layers that have no indexer of their own.
SHARED_SELECTION = "selected keys"


class Selection(NamedTuple):
    """What our indexers return in place of Transformers' tensor of indexes."""

    groups: Tensor  # The last token of each selected group, as int32 [tokens, lists, list length].
    group_size: int


class SelectionMixer(Mixer[SelectionShape]):
    """The indexer of a layer with indexed attention."""

    shape_class = SelectionShape
    layer_types = ()
    is_differentiable = False
    backward_time_ratio = 0

    @classmethod
    def intercept(cls, decoder: nn.Module) -> list[tuple[nn.Module, Callable[..., Any]]]:
        indexers = [module.indexer for module in attention_modules_with_indexers(decoder) if module.indexer is not None]
        return [(indexer, partial(_intercepted_indexer, indexer)) for indexer in indexers]

    @classmethod
    def read_shape(cls, call: MixerCall, layer: LayerContext) -> SelectionShape:
        return call.options["shape"]

    @classmethod
    def untrained_modules(cls, decoder: nn.Module) -> list[nn.Module]:
        # Selecting is not differentiable. The models' authors train their indexers with a loss of their own.
        return [module for name, module in decoder.named_modules() if name.rpartition(".")[2] == "indexer"]

    @classmethod
    @contextlib.contextmanager
    def reference_on_cpu(cls, model: nn.Module) -> Iterator[None]:
        """Have Transformers break ties in favor of the earlier key, as we do. By default it leaves them to `topk`."""
        with contextlib.ExitStack() as stack:
            for indexer in cls.untrained_modules(model)[:1]:
                if select := globals_of(indexer).get("select_topk_indices"):
                    stack.enter_context(
                        rebound_globals(indexer, select_topk_indices=partial(select, deterministic=True))
                    )
            yield

    def choose_kernel(self, dtype: torch.dtype, segments: Sequence[Segment], setting: str) -> ScoreKernel:
        return choose_score_kernel(self.device, dtype, self.shape.kernel_sizes)

    @classmethod
    def cpu_kernel(cls) -> ScoreKernel:
        return TorchScoreKernel()

    @classmethod
    def meta_kernel(cls, gpu: bool) -> ScoreKernel:
        return traced_score_kernel(gpu)

    @classmethod
    def report_on_kernels(
        cls, shape: SelectionShape, device: torch.device, dtype: torch.dtype, segments: Sequence[Segment], setting: str
    ) -> Iterator[KernelReport]:
        return report_on_score_kernels(device, dtype, shape.kernel_sizes)

    def assign_heads(self) -> Rounds:
        return assign_all_heads_to_all_ranks(self.shape.heads, self.sp_group.size)

    def plan_micro_batch(
        self, segments: Sequence[Segment], tokens_per_rank: int, query_ranges: Sequence[range] | None = None
    ) -> Any:
        return SelectionPlan(
            self.shape, self.kernel, segments, tokens_per_rank, self.sp_group, self.device, self.settings.gpu
        )

    def saved_bytes(self, tokens_per_rank: int, dtype: torch.dtype) -> int:
        return tokens_per_rank * self.shape.output_size * torch.int32.itemsize

    def flops(self, tokens: int, attended_pairs: int) -> int:
        shape = self.shape
        scored_pairs = attended_pairs if shape.scoring == "max" else attended_pairs // shape.group_size
        forward = 2 * scored_pairs * shape.query_heads * shape.key_dim
        return 3 * forward

    def exchanged_elements(self) -> float:
        # A rank gets the states of all tokens, but only its share of the queries.
        shape = self.shape
        return shape.state_dim + (shape.query_heads * shape.key_dim + 2 * shape.output_size) / self.sp_group.size

    def runs_short_blocks(self, tokens: float, attended_pairs: float) -> bool:
        return True  # Finding the best scores takes about as long as computing them.


def attention_modules_with_indexers(decoder: nn.Module) -> list[Any]:
    """Return the attention modules that have an indexer, and those that reuse the selection of an earlier layer."""
    candidates = [module for module in decoder.modules() if hasattr(module, "indexer") and hasattr(module, "is_causal")]
    return [module for module in candidates if module.indexer is not None or getattr(module, "skip_topk", False)]


def select(
    indexer: nn.Module, shape: SelectionShape, queries: Tensor, states: Tensor, head_weights: Tensor, pool: Pool | None
) -> Selection:
    """Hand a tile's inputs to the mixer, and return its selection. Each of them has a batch dimension of one."""
    inputs = [queries[0].to(states.dtype), states[0, :, None], head_weights[0, :, :, None].float()]
    call = MixerCall(SelectionMixer, indexer, inputs, [], 1.0, {"shape": shape}, {"pool": pool})
    return Selection(mixer_call_handler.get()(call), shape.group_size)


@torch.no_grad()
def _intercepted_indexer(indexer: Any, *args: Any, **kwargs: Any) -> Any:
    """Takes the place of an indexer's `forward`."""
    probe = _Probe()
    probe.run(indexer, args, kwargs)
    if hasattr(indexer, "topk_blocks"):
        # This kind of indexer returns its blocks, and then a list of their tokens that our attention does not need.
        return _select_blocks(indexer, probe), None
    if probe.queries is None or probe.states is None or probe.head_weights is None:
        raise UnsupportedModelError(
            f"its indexer {type(indexer).__name__} selects keys in a way that ulysft does not know"
        )

    shape = SelectionShape(
        heads=1,
        query_heads=probe.queries.shape[2],
        key_dim=probe.queries.shape[3],
        state_dim=probe.states.shape[2],
        group_size=probe.group_size,
        pooled_tokens=probe.group_size,
        top_groups=probe.budget // probe.group_size,
        scoring="relu",
        own_group="if incomplete" if probe.includes_tail and probe.group_size > 1 else "never",
    )
    pool = partial(_pool, indexer, args, kwargs, probe.states.shape[1]) if probe.pools else None
    selection = select(indexer, shape, probe.queries, probe.states, probe.head_weights, pool)
    shared_values.get()[SHARED_SELECTION] = selection
    return selection


def _pool(indexer: nn.Module, args: Any, kwargs: Any, tokens: int, groups: Tensor, _positions: Tensor) -> Tensor:
    """Have the indexer's own code pool the groups' keys. The arguments come from a tile of length `tokens`."""

    def first_token(tensor: Tensor) -> Tensor:
        # The code before the pooling has to run too, but its results are not used.
        return tensor[:, :1] if tensor.dim() > 1 and tensor.shape[1] == tokens else tensor

    probe = _Probe(groups[None])
    probe.run(indexer, *tree_map_only(Tensor, first_token, (args, kwargs)))
    assert probe.keys is not None
    return probe.keys[0]


def _select_blocks(indexer: Any, probe: "_Probe") -> Selection:
    """Select for an indexer in which each head takes the blocks that hold its best keys, as in MiniMax-M3."""
    if indexer.local_blocks != 1:
        raise UnsupportedModelError(f"its indexer always selects {indexer.local_blocks} local blocks, and not just one")
    assert probe.queries is not None and probe.states is not None
    queries = probe.queries.transpose(1, 2)
    _, _, heads, key_dim = queries.shape
    shape = SelectionShape(
        heads=heads,
        query_heads=heads,
        key_dim=key_dim,
        state_dim=key_dim,
        group_size=indexer.block_size,
        pooled_tokens=indexer.block_size,
        top_groups=indexer.topk_blocks - 1,
        scoring="max",
        own_group="always",
    )
    return select(indexer, shape, queries, probe.states, torch.ones_like(queries[..., 0]), pool=None)


class _ProbeFinished(Exception):
    """Ends an indexer's `forward` once the probe has all that it needs."""


class _Probe:
    """Runs an indexer's own code on a tile, and collects what it computes before any two tokens meet.

    Given `groups`, which holds the states of each group's tokens, it instead collects the `keys` that the indexer pools
    from those.
    """

    def __init__(self, groups: Tensor | None = None) -> None:
        self._groups = groups
        self._stops_at_queries = False
        self.states: Tensor | None = None  # For each token its key, or what its group's key is pooled from.
        self.keys: Tensor | None = None
        self.queries: Tensor | None = None
        self.head_weights: Tensor | None = None
        self.pools = False
        self.group_size = 1
        self.budget = 0  # The most tokens that are selected by their scores.
        self.includes_tail = False

    def run(self, indexer: nn.Module, args: Any, kwargs: Any) -> None:
        forward = type(indexer).forward
        signature = inspect.signature(forward)
        if "cache" not in signature.parameters:
            return
        arguments = signature.bind(indexer, *args, **kwargs)
        arguments.arguments["cache"] = self
        self._stops_at_queries = hasattr(indexer, "topk_blocks")
        stand_ins = rebound_globals(
            indexer,
            prepare_compression_groups=self._make_groups,
            select_compression_indices=self._select_groups,
            select_indexer_tokens=self._select_groups,
        )
        with stand_ins, contextlib.suppress(_ProbeFinished):
            forward(*arguments.args, **arguments.kwargs)

    # These two are the methods of Transformers' cache that an indexer calls.

    def get_compression_tail(self, layer_index: int) -> None:
        return None

    def update_compressed_states(self, keys: Tensor, *_: Any, **__: Any) -> "_AllKeys":
        self.keys = keys
        if self._groups is not None:
            raise _ProbeFinished
        if not self.pools:
            self.states = keys
        return _AllKeys(self._multiply_with_keys, keys.device)

    def _make_groups(self, states: Tensor, attention_mask: Any, group_size: int, **_: Any) -> tuple[Tensor, None]:
        self.states = states
        self.pools = True
        self.group_size = group_size
        # Without real groups, one group of zeros lets the indexer's code go on.
        return states.new_zeros(1, 1, group_size, states.shape[2]) if self._groups is None else self._groups, None

    def _multiply_with_keys(self, queries: Tensor) -> Tensor:
        """Take the queries, [1, tokens, heads, dim], and return made-up scores that will reveal the heads' weights.

        There is one made-up key for each head, which only that head scores, with 1. Whatever the indexer then
        multiplies and sums, the combined score of key h is the weight of head h.
        """
        self.queries = queries
        if self._stops_at_queries:
            raise _ProbeFinished
        _, tokens, heads, _ = queries.shape
        return torch.eye(heads, dtype=queries.dtype, device=queries.device).expand(1, tokens, heads, heads)

    def _select_groups(
        self, scores: Tensor, attention_mask: Any, budget: int, include_tail: bool = True, **_: Any
    ) -> None:
        self.head_weights = scores
        self.budget = budget
        self.includes_tail = include_tail
        raise _ProbeFinished


class _AllKeys:
    """Stands for the keys of all tokens, up to their matrix product with the queries. Any other use of it fails."""

    shape = (1, 1, 1, 1)

    def __init__(self, multiply: Callable[[Tensor], Tensor], device: torch.device) -> None:
        self._multiply = multiply
        self.device = device

    def _unchanged(self, *_: Any) -> "_AllKeys":
        return self

    transpose = unsqueeze = float = _unchanged

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.matmul:
            return NotImplemented
        queries, keys = args
        return keys._multiply(queries)
