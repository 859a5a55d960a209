"""No trainer: each of its steps times the device at single operations, on all ranks at once and at the run's sizes."""

import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.group import Step
from benchmarks.rank import Turns
from benchmarks.workload import Trial
from ulysft.distributed.ranks import Ranks
from ulysft.planning.gpu_specs import Rates
from ulysft.pretrained.model_config import Pretrained

# The elements of a copy, an exchange and an update: about what a layer has at a time.
_ELEMENTS = {"cpu": 2**20, "cuda": 2**26}
_SHORT_BLOCK = 1024


def train(trial: Trial, turns: Turns) -> None:
    device, text = Ranks.start(600).device, Pretrained.read(trial.config().model).text_config
    dtype = torch.bfloat16 if trial.bf16 else torch.float32
    on_gpu, elements = device.type == "cuda", _ELEMENTS[device.type]
    rows, heads, length = (8192, 8, 32_768) if on_gpu else (512, 1, 4096)

    def new(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device, dtype=dtype)

    x, weight = new(rows, text.hidden_size), new(text.hidden_size, text.intermediate_size)
    gate, up, q = x @ weight, x @ weight, new(heads * length, text.head_dim).requires_grad_()
    sent, received, on_host = new(elements), new(elements), torch.zeros(elements, dtype=dtype, pin_memory=on_gpu)
    master = torch.zeros(elements)
    master.grad, adam = torch.ones(elements), torch.optim.AdamW([master], fused=True)

    def attend(block: int) -> None:
        blocks = q.view(-1, heads, block, text.head_dim)
        torch.nn.functional.scaled_dot_product_attention(blocks, blocks, blocks, is_causal=True).sum().backward()

    def attend_in_short_blocks() -> None:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # ulysft gives cuDNN only long blocks.
            attend(_SHORT_BLOCK)

    def each(amount: float, work: Callable[[], object], repeats: int) -> float:
        dist.barrier()
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        x[0, 0].item()  # waits for the device
        return (time.perf_counter() - began) / repeats / amount

    turns.ready()
    while True:
        seconds = {
            "matmul": each(2 * rows * weight.numel(), lambda: x @ weight, 100),
            "attention": each(7 * length * q.numel(), lambda: attend(length), 5),
            "short_attention": each(7 * _SHORT_BLOCK * q.numel(), attend_in_short_blocks, 5),
            "memory_bandwidth": each(3 * up.nbytes, lambda: gate * up, 100),
            "host_link": each(sent.nbytes, lambda: on_host.copy_(sent), 20),
            "link": each(
                sent.nbytes * (1 - 1 / trial.workload.ranks) or 1, lambda: dist.all_to_all_single(received, sent), 20
            ),
            "host_adam": each(elements, adam.step, 20),
        }
        turns.done(0, 0, **{f"{name} seconds": one for name, one in seconds.items()})


def rates_of(step: Step, ranks: int) -> Rates:
    """Those of the slowest rank."""
    rates = {key.removesuffix(" seconds"): 1 / one for key, one in step.items() if key.endswith(" seconds")}
    return Rates(**rates | {"network": rates["link"], "host_adam": rates["host_adam"] * ranks})
