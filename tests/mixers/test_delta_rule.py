import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5

from tests.mixers.scans import FOREST, SHAPE, assert_exact, by_transformers, errors, made_up, scanned
from ulysft.mixers.recurrent import delta_rule
from ulysft.mixers.recurrent.delta_rule import FlaRule, TorchRule, choose_rule, survey_rules
from ulysft.mixers.recurrent.delta_rule_check import delta_rule_by_definition
from ulysft.mixers.recurrent.scan import ScanShape

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


def simulated_fla(
    q,
    k,
    v,
    g,
    beta,
    scale=None,
    initial_state=None,
    output_final_state=False,
    use_qk_l2norm_in_kernel=False,
    *,
    cu_seqlens=None,
    chunk_indices=None,
):
    """What `chunk_gated_delta_rule` of fla-core 0.6.2 takes and gives, stated in plain PyTorch."""
    lengths = [stop - start for start, stop in pairwise(cu_seqlens.tolist())]
    assert q.shape == k.shape and q.dtype == k.dtype == v.dtype and q.shape[:2] == v.shape[:2] == (1, sum(lengths))
    assert g.shape == beta.shape == v.shape[:3] and v.shape[2] % k.shape[2] == 0 and (g <= 0).all()
    assert initial_state.shape == (len(lengths), v.shape[2], k.shape[3], v.shape[3])
    assert initial_state.dtype == g.dtype == torch.float32 and cu_seqlens.dtype == chunk_indices.dtype == torch.int64
    chunks = [[one, start // 64] for one, length in enumerate(lengths) for start in range(0, length, 64)]
    assert chunk_indices.tolist() == chunks and scale is None and use_qk_l2norm_in_kernel
    out, states = delta_rule_by_definition(*(one[0].float() for one in (q, k, v, g, beta)), initial_state, lengths)
    return out[None].to(q.dtype), states if output_final_state else None


@pytest.fixture
def install(monkeypatch):
    """Gives the CPU a GPU's candidates, with a function in the place of flash-linear-attention's."""
    monkeypatch.setattr(delta_rule, "_candidates", lambda device: [FlaRule, TorchRule])

    def use(function):
        monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", SimpleNamespace(chunk_gated_delta_rule=function))

    return use


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_pytorch_rule_is_the_rule_by_its_definition(dtype):
    assert [(one.title, one.problem) for one in survey_rules(CPU, dtype, SHAPE)] == [(TorchRule.title, None)]


def test_the_pytorch_rule_is_below_all_that_could_hand_it_to_another_library():
    assert TorchRule()._rule.__code__.co_filename == modeling_qwen3_5.__file__


def test_simulated_fla_is_chosen_and_gives_what_transformers_gives(install, capsys):
    install(simulated_fla)
    rule, problem = choose_rule(CPU, torch.bfloat16, SHAPE), made_up(FOREST, FOREST[-1].stop + 3)
    assert isinstance(rule, FlaRule) and "cannot be used" not in capsys.readouterr().err
    assert_exact(scanned(problem, rule, 512)[0], by_transformers(problem))


def ignores_the_first_state(*inputs, initial_state, **options):
    return simulated_fla(*inputs, initial_state=initial_state * 0, **options)


def ignores_the_last_states_gradient(*inputs, **options):
    out, states = simulated_fla(*inputs, **options)
    return out, states.detach() + 0 * states


def has_a_wrong_kernel_for_inference(*inputs, **options):
    out, states = simulated_fla(*inputs, **options)
    return out if torch.is_grad_enabled() else out * torch.nan, states


def does_not_compile(*inputs, **options):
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
    assert isinstance(choose_rule(CPU, torch.bfloat16, SHAPE), TorchRule)
    _, warning = capsys.readouterr().err.splitlines()  # The first line announces the check.
    assert warning.startswith("warning: flash-linear-attention") and cause in warning
    assert "to install a supported version, run `" in warning


@pytest.mark.parametrize(("missing", "said"), [("fla", "it is not installed"), ("triton", "No module named 'triton'")])
def test_a_gpu_without_fla_is_told_what_is_missing(monkeypatch, capsys, missing, said):
    def fail(name):
        raise ModuleNotFoundError(f"No module named {missing!r}", name=missing)

    monkeypatch.setattr(delta_rule, "import_module", fail)
    assert isinstance(choose_rule(CPU, torch.bfloat16, SHAPE), TorchRule) and not capsys.readouterr().err
    assert isinstance(choose_rule(CUDA, torch.bfloat16, SHAPE), TorchRule)
    warning = capsys.readouterr().err
    assert said in warning and "pip install 'fla-core" in warning
    assert survey_rules(CUDA, torch.bfloat16, SHAPE)[0].installed == (missing != "fla")


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [1, 2])
def test_the_real_fla_passes_its_check_and_scans_a_forest_without_reading_from_the_gpu(heads):
    pytest.importorskip("fla")
    shape = ScanShape(heads, 128, 2 * heads, 128)
    fla, plain = survey_rules(CUDA, torch.bfloat16, shape)
    assert (fla.problem, plain.problem) == (None, None)
    problem = made_up(FOREST, FOREST[-1].stop + 3, shape, dtype=torch.bfloat16)
    inputs, weights = ([one.to(CUDA) for one in some] for some in (problem.inputs, problem.weights))
    problem = problem._replace(inputs=inputs, weights=weights, dout=problem.dout.to(CUDA))
    expected = [one.cpu() for one in scanned(problem, plain.rule, 512)[0]]
    scanned(problem, fla.rule, 512)  # Triton's tuning waits for the GPU
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = scanned(problem, fla.rule, 512)[0]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not {name: error for name, error in errors(found, expected).items() if not error <= 2e-2}
