"""`train.precision=fp8` on CPU ranks, which emulate its products, and the hardware that is refused."""

import sys
from pathlib import Path

import pytest
import torch

from tests.support import reference
from tests.support.ranks import Job
from tests.support.tiny import example, tiny_config, tiny_model
from tests.support.trained import LORA, Trained, commands
from ulysft import UserError, load_config
from ulysft.model.forward.float8 import EMULATION_VARIABLE
from ulysft.planning.duration import step_duration
from ulysft.planning.footprint import Hardware
from ulysft.planning.gpu_specs import GPU_SPECS
from ulysft.planning.preflight import Inputs, preflight

TORCHAO = Path(sys.prefix, "torchao")
WIDE = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
}
needs_torchao = pytest.mark.skipif(not TORCHAO.is_dir(), reason="`make test` installs torchao for this")


def compare_with_torchaos_linear():
    sys.path.append(str(TORCHAO))
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear

    from ulysft.model.forward.float8 import _Float8Forward

    torch.manual_seed(0)
    linear = torch.nn.Linear(128, 256, dtype=torch.bfloat16)
    x, grad = torch.randn(1, 7, 128, dtype=torch.bfloat16, requires_grad=True), torch.randn(1, 7, 256).bfloat16()
    results = []
    for forward in (_Float8Forward(linear), Float8Linear.from_float(linear, Float8LinearConfig(emulate=True))):
        y = forward(x)
        results.append([y, *torch.autograd.grad(y, [x, linear.weight, linear.bias], grad)])
    torch.testing.assert_close(*results)


@needs_torchao
def test_a_linear_module_computes_what_torchaos_does():
    Job(1, compare_with_torchaos_linear).wait().expect(0)


def commands_with_torchao(argvs):
    sys.path.append(str(TORCHAO))
    commands(argvs)


@needs_torchao
@pytest.mark.slow
def test_gradients_on_two_ranks_are_rounded_but_point_the_right_way(tmp_path):
    model, records = tiny_model(tmp_path / "model", **WIDE), [example(40, 30, seed) for seed in range(3)]
    runs = []
    for name, settings in {"full": ("memory.keep_activations=1",), "lora": (LORA, "memory.fuse=true")}.items():
        (tmp_path / name).mkdir()
        settings = ("train.precision=fp8", "train.lr=1e-4", *settings)
        runs.append(Trained(tmp_path / name, model, records, 1, 2, "zero3_no_offload", *settings, main=None))
    argvs = [["train", *run.argv] for run in runs]
    ended = Job(2, commands_with_torchao, argvs, env={EMULATION_VARIABLE: 1}).wait(300).expect(0)
    assert ended.stderr.count("in fp8 precision") == 2

    for run in runs:
        run.read()
        plain = run.before()
        loss = reference.answer_loss(plain, records)
        exact = reference.gradients(plain, loss)
        errors = [reference.relative(run.gradients[name], exact[name]) for name in exact if "_proj" in name]
        # One product rounds its factors to 3 and 2 bits, which is 6% off, and a gradient has passed through up to 20.
        assert min(errors) > 0.04 and max(errors) < 0.06 * 20**0.5 * 1.5, errors
        assert run.record["loss"] == pytest.approx(loss.item(), rel=0.02)


def plan(folder, gpu, precision):
    tiny_config(**WIDE).save_pretrained(folder)
    config = load_config(None, [f"model.name={folder}", "data.seq_len=4096", f"train.precision={precision}"])
    gpu_spec = GPU_SPECS.get(gpu)
    return preflight(config, Hardware(1, 1, gpu_spec and gpu_spec.memory, None, gpu_spec=gpu_spec), Inputs.NONE)


@pytest.mark.parametrize(("gpu", "where"), [("a100", "is planned for a GPU that has no FP8"), (None, "is on CPUs")])
def test_hardware_without_fp8_is_refused(tmp_path, gpu, where):
    with pytest.raises(UserError, match=f"needs GPUs with FP8 matrix products, but this run {where}"):
        plan(tmp_path, gpu, "fp8")


def test_the_plan_counts_faster_products_and_nothing_else(tmp_path):
    runs = [plan(tmp_path, "h100", precision) for precision in ("bf16", "fp8")]
    bf16, fp8 = (step_duration(run.fit.model, run.fit.memory, run.work, run.rates).parts for run in runs)
    assert 1.1 < bf16.pop("matrix products") / fp8.pop("matrix products") < 1.5
    assert bf16 == fp8
