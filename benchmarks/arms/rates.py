"""No trainer: each of its steps times the device at single operations, on all ranks at once and at the run's sizes."""

import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from benchmarks.group import Step
from benchmarks.rank import Turns
from benchmarks.workload import Trial
from ulysft.planning.cards import Rates
from ulysft.pretrained import Pretrained
from ulysft.runtime.ranks import Ranks

_ELEMENTS = 2**20  # of a copy, an exchange and an update: about what a layer has at a time


def train(trial: Trial, turns: Turns) -> None:
    device, text = Ranks.start(600).device, Pretrained.read(trial.config().model).text
    dtype = torch.bfloat16 if trial.bf16 else torch.float32
    rows, length = (8192, 32_768) if device.type == "cuda" else (512, 4096)

    def new(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device, dtype=dtype)

    x, weight = new(rows, text.hidden_size), new(text.hidden_size, text.intermediate_size)
    gate, up, q = x @ weight, x @ weight, new(1, 1, length, text.head_dim).requires_grad_()
    sent, received, on_host = new(_ELEMENTS), new(_ELEMENTS), torch.zeros(_ELEMENTS, dtype=dtype)
    master = torch.zeros(_ELEMENTS)
    master.grad, adam = torch.ones(_ELEMENTS), torch.optim.AdamW([master], fused=True)

    def attend() -> None:
        torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True).sum().backward()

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
            "attention": each(7 * length**2 * text.head_dim, attend, 5),
            "memory": each(3 * up.nbytes, lambda: gate * up, 100),
            "host_link": each(sent.nbytes, lambda: on_host.copy_(sent), 20),
            "link": each(
                sent.nbytes * (1 - 1 / trial.workload.ranks) or 1, lambda: dist.all_to_all_single(received, sent), 20
            ),
            "host_adam": each(_ELEMENTS, adam.step, 20),
        }
        turns.done(0, 0, **{f"{name} seconds": one for name, one in seconds.items()})


def rates_of(step: Step, ranks: int) -> Rates:
    """Those of the slowest rank."""
    rates = {key.removesuffix(" seconds"): 1 / one for key, one in step.items() if key.endswith(" seconds")}
    return Rates(**rates | {"network": rates["link"], "host_adam": rates["host_adam"] * ranks})
