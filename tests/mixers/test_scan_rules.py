import sys
from dataclasses import replace
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from tests.mixers.scans import (
    DELTA_NET,
    FOREST,
    WITH_RULES,
    assert_exact,
    by_transformers,
    end_to_end,
    errors,
    made_up,
    scanned,
    title,
)
from ulysft.mixers.recurrent import fla_rule, rule_choice
from ulysft.mixers.recurrent.fla_rule import FlaRule
from ulysft.mixers.recurrent.rule_check import rule_by_definition
from ulysft.mixers.recurrent.rule_choice import choose_rule, survey_rules
from ulysft.mixers.recurrent.torch_rule import TorchRule

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


def _by_definition(q, k, v, g, beta, *, initial_state, output_final_state, cu_seqlens):
    """Check what all three kernels of fla-core 0.6.2 ask of their arguments, and compute their results."""
    lengths = [stop - start for start, stop in pairwise(cu_seqlens.tolist())]
    assert q.shape == k.shape and q.dtype == k.dtype == v.dtype and q.shape[:2] == v.shape[:2] == (1, sum(lengths))
    assert g.shape[:3] == v.shape[:3] and v.shape[2] % k.shape[2] == 0 and (g <= 0).all()
    assert initial_state.shape == (len(lengths), v.shape[2], k.shape[3], v.shape[3])
    assert initial_state.dtype == g.dtype == torch.float32 and cu_seqlens.dtype == torch.int64
    if beta is not None:
        assert beta.shape == v.shape[:3]
        beta = beta[0, ..., None].float()
    out, states = rule_by_definition(*(tensor[0].float() for tensor in (q, k, v, g)), beta, initial_state, lengths)
    return out[None].to(q.dtype), states if output_final_state else None


def simulated_gated_delta_rule(q, k, v, g, beta, *, use_qk_l2norm_in_kernel, chunk_indices, **options):
    lengths = options["cu_seqlens"].diff().tolist()
    chunks = [[index, start // 64] for index, length in enumerate(lengths) for start in range(0, length, 64)]
    assert chunk_indices.tolist() == chunks and chunk_indices.dtype == torch.int64 and use_qk_l2norm_in_kernel
    return _by_definition(q, k, v, g[..., None], beta, **options)


def simulated_kda(q, k, v, g, beta, *, use_qk_l2norm_in_kernel, cu_seqlens_cpu, **options):
    assert g.shape[3] == k.shape[3] and use_qk_l2norm_in_kernel and cu_seqlens_cpu.equal(options["cu_seqlens"])
    return _by_definition(q, k, v, g, beta, **options)


def simulated_simple_gla(q, k, v, g, *, scale, cu_seqlens_cpu, **options):
    assert k.shape[2] == v.shape[2] and cu_seqlens_cpu.equal(options["cu_seqlens"])
    return _by_definition(q * scale, k, v, g[..., None], None, **options)


SIMULATED_KERNELS = {
    "chunk_gated_delta_rule": simulated_gated_delta_rule,
    "chunk_kda": simulated_kda,
    "chunk_simple_gla": simulated_simple_gla,
}


@pytest.fixture
def install(monkeypatch):
    """Gives the CPU a GPU's candidates, with simulated kernels in the place of flash-linear-attention's."""
    monkeypatch.setattr(rule_choice, "_candidates", lambda device: [FlaRule, TorchRule])

    def use(wrapper=lambda kernel, *inputs, **options: kernel(*inputs, **options)):
        kernels = {name: partial(wrapper, kernel) for name, kernel in SIMULATED_KERNELS.items()}
        monkeypatch.setitem(sys.modules, "fla.ops", SimpleNamespace(**kernels))

    return use


@pytest.mark.parametrize("shape", WITH_RULES, ids=title)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_pytorch_rule_is_the_rule_by_its_definition(dtype, shape):
    assert [(one.title, one.problem) for one in survey_rules(CPU, dtype, shape)] == [(TorchRule.title, None)]


@pytest.mark.parametrize("shape", WITH_RULES, ids=title)
def test_simulated_fla_is_chosen_and_gives_what_transformers_gives(install, capsys, shape):
    install()
    rule = choose_rule(CPU, torch.bfloat16, shape)
    assert isinstance(rule, FlaRule) and "cannot be used" not in capsys.readouterr().err
    problem = made_up(end_to_end((37, None), (140, None), (70, 1), (1, 1)), 250, shape)
    assert_exact(scanned(problem, rule, 128)[0], by_transformers(problem))


def ignores_the_first_state(kernel, *inputs, initial_state, **options):
    return kernel(*inputs, initial_state=initial_state * 0, **options)


def ignores_the_last_states_gradient(kernel, *inputs, **options):
    out, states = kernel(*inputs, **options)
    return out, states.detach() + 0 * states


def has_a_wrong_kernel_for_inference(kernel, *inputs, **options):
    out, states = kernel(*inputs, **options)
    return out if torch.is_grad_enabled() else out * torch.nan, states


def does_not_compile(kernel, *inputs, **options):
    raise RuntimeError("out of resource: shared memory\nand a long listing")


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (ignores_the_first_state, "its output has a relative error of"),
        (ignores_the_last_states_gradient, "its dk has a relative error of"),
        (has_a_wrong_kernel_for_inference, "its output has a relative error of nan"),
        (does_not_compile, "RuntimeError: out of resource: shared memory ("),
    ],
)
def test_a_broken_simulated_fla_is_passed_over_with_a_warning(install, capsys, broken, cause):
    install(broken)
    assert isinstance(choose_rule(CPU, torch.bfloat16, DELTA_NET), TorchRule)
    _, warning = capsys.readouterr().err.splitlines()  # The first line announces the check.
    assert warning.startswith("warning: flash-linear-attention") and cause in warning
    assert "to install a supported version, run `" in warning


@pytest.mark.parametrize(("missing", "said"), [("fla", "it is not installed"), ("triton", "No module named 'triton'")])
def test_a_gpu_without_fla_is_told_what_is_missing(monkeypatch, capsys, missing, said):
    def fail(name):
        raise ModuleNotFoundError(f"No module named {missing!r}", name=missing)

    monkeypatch.setattr(fla_rule, "import_module", fail)
    assert isinstance(choose_rule(CPU, torch.bfloat16, DELTA_NET), TorchRule) and not capsys.readouterr().err
    assert isinstance(choose_rule(CUDA, torch.bfloat16, DELTA_NET), TorchRule)
    warning = capsys.readouterr().err
    assert said in warning and "pip install 'fla-core" in warning
    assert survey_rules(CUDA, torch.bfloat16, DELTA_NET)[0].installed == (missing != "fla")


@pytest.mark.gpu
@pytest.mark.parametrize("shape", WITH_RULES, ids=title)
def test_the_real_fla_passes_its_check_and_scans_a_forest(shape):
    pytest.importorskip("fla")
    shape = replace(shape, key_dim=128, value_dim=128)
    fla, plain = survey_rules(CUDA, torch.bfloat16, shape)
    assert (fla.problem, plain.problem) == (None, None)
    problem = made_up(FOREST, FOREST[-1].stop + 3, shape, dtype=torch.bfloat16)
    inputs, weights = ([one.to(CUDA) for one in some] for some in (problem.inputs, problem.weights))
    problem = problem._replace(inputs=inputs, weights=weights, dout=problem.dout.to(CUDA))
    expected = [one.cpu() for one in scanned(problem, plain.rule, 512)[0]]
    scanned(problem, fla.rule, 512)  # Triton's tuning waits for the GPU
    # The other two kernels copy the indexes of their chunks to the GPU, and wait for that.
    torch.cuda.set_sync_debug_mode("error" if shape.kind == DELTA_NET.kind else "default")
    try:
        found = scanned(problem, fla.rule, 512)[0]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not {name: error for name, error in errors(found, expected).items() if not error <= 2e-2}
