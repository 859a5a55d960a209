"""What `ulysft slurm` prints and refuses. test_slurm_jobs.py hands such scripts to SLURM."""

import re
import subprocess

import pytest

from tests.support.published import save_config
from tests.support.tiny import example, tiny_model, write_jsonl
from ulysft.cli import main
from ulysft.planning.gpu_specs import GPU_SPECS, gpu_spec_named
from ulysft.shipped import shipped

RUN = ["model.name=org/model", "data.train=long.jsonl"]


@pytest.fixture
def slurm(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*argv: str, check: bool = False) -> tuple[int, str, str]:
        capsys.readouterr()  # DeepSpeed prints a warning if making a model was the first to import it.
        with pytest.raises(SystemExit) as stop:
            main(["slurm", *argv, *["--no-check"] * (not check)])
        return (stop.value.code, *capsys.readouterr())

    return run


def directives(script: str) -> dict[str, str]:
    """Those that sbatch reads: the ones before the first command."""
    head = re.match(r"(?:(?:#.*)?\n)*", script)[0]
    found = re.findall(r"^#SBATCH --([\w-]+)=?(\S*)", head, re.MULTILINE)
    assert len(dict(found)) == len(found) == script.count("\n#SBATCH")
    return dict(found)


@pytest.mark.parametrize(("nodes", "template"), [("1", "single_node"), ("2", "multi_node")])
def test_the_defaults_are_those_of_the_shipped_template(slurm, nodes, template):
    status, script, _ = slurm("--nodes", nodes, *RUN)
    original = shipped("launchers", "slurm", f"{template}.sbatch").read_text()
    assert status == 0
    assert directives(script) == directives(original) | {"job-name": "long"}
    assert script.partition('cd "$WORK_DIR"')[2] == original.partition('cd "$WORK_DIR"')[2] != ""
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)


def test_options_become_directives(slurm, tmp_path):
    argv = "--nodes 4 --gpus-per-node 4 --gpu-type h100 --cpus-per-task 12 --mem 1.5TB --time 2d --warn-before 30m"
    more = "--partition gpu --account lab --job-name books --log-dir . --sbatch qos=high --sbatch exclusive"
    _, script, _ = slurm(*argv.split(), *more.split(), "--setup", "module load cuda", "--interface", "ib0", *RUN)
    assert directives(script) == {
        "job-name": "books",
        "nodes": "4",
        "gpus-per-node": "h100:4",
        "ntasks-per-node": "4",
        "cpus-per-task": "12",
        "mem": "1572864M",
        "time": "48:00:00",
        "signal": "USR1@1800",
        "output": f"{tmp_path}/%x-%j.log",
        "open-mode": "append",
        "requeue": "",
        "partition": "gpu",
        "account": "lab",
        "qos": "high",
        "exclusive": "",
    }
    assert "\nmodule load cuda\n" in script and "\nINTERFACE=ib0 " in script


def test_a_sites_own_way_to_ask_replaces_the_usual_one(slurm):
    found = directives(slurm("--sbatch", "gres=gpu:a100:8", "--sbatch", "mem-per-gpu=90G", *RUN)[1])
    assert (found["gres"], found["mem-per-gpu"]) == ("gpu:a100:8", "90G")
    assert not found.keys() & {"gpus-per-node", "mem"}


@pytest.mark.parametrize(
    ("time", "limit", "signal"),
    [
        ("16", "00:16:00", "USR1@120"),
        ("39:30", "00:40:00", "USR1@297"),
        ("4:00:00", "04:00:00", "USR1@900"),
        ("1-12", "36:00:00", "USR1@900"),
        ("2-00:30", "48:30:00", "USR1@900"),
        ("1h30m", "01:30:00", "USR1@675"),
    ],
)
def test_time_is_read_in_slurms_forms_and_ours(slurm, time, limit, signal):
    found = directives(slurm("--time", time, *RUN)[1])
    assert (found["time"], found["signal"]) == (limit, signal)


def test_an_evaluation_keeps_all_its_time(slurm):
    script = slurm("--run", "eval", *RUN)[1]
    assert "signal" not in directives(script) and "COMMAND=(\n    eval\n" in script
    assert "requeues itself" not in script and "requeues itself" in slurm(*RUN)[1]


def test_groups_that_span_nodes_get_a_warning(slurm):
    status, script, warning = slurm("--nodes", "2", "train.sequence_parallel=16", *RUN)
    assert status == 0 and script.startswith("#!/bin/bash")
    assert "span nodes" in warning and "train.sequence_parallel=node" in warning
    assert slurm("--nodes", "2", "train.sequence_parallel=node", *RUN)[2] == ""


@pytest.mark.parametrize("sp", ["auto", "2"])
def test_a_token_budget_may_leave_the_row_length_to_the_data(slurm, sp):
    assert slurm(*RUN, "train.token_budget=10M", f"train.sequence_parallel={sp}")[::2] == (0, "")


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--nodes", "0"], "--nodes is 0"),
        (["--time", "soon"], "--time is 'soon'"),
        (["--time", "10m", "--warn-before", "9m"], "no time is left to train"),
        (["--time", "7d", "--warn-before", "1d"], "more than SLURM allows"),
        (["--mem", "512"], "Expected a size with its unit"),
        (["--partition", "gpu\necho hello"], "cannot contain line breaks"),
        (["--log-dir", "missing"], "is not an existing folder"),
        (["--sbatch", "ntasks=3"], "Use --nodes and --gpus-per-node"),
        (["--sbatch", "q high"], "is not a long option of sbatch"),
        (["--mem", "8GB", "--sbatch", "mem-per-cpu=1G"], "Remove one of the two"),
        (["train.sequence_parallel=3"], "does not divide the world size, which is 8"),
        (["train.sequence_parallel=2", "train.global_batch_size=6"], "is not a multiple"),
        (["train.lrr=1"], "Did you mean train.lr?"),
        (["model.name=null"], "No model is given"),
        (["data.train=null"], "No data is given"),
        (["--run", "eval", "data.train=null"], "Set data.eval"),
        (["task=pretrain"], "Set data.seq_len"),
        (
            ["data.streaming=true", "data.seq_len=8", "data.eval_fraction=0.1"],
            "Set data.eval to separate evaluation data instead",
        ),
        (["data.columns.anwser=output"], "Did you mean answer?"),
        (["model.rope={rope_type: yarm, factor: 2}"], "Did you mean yarn?"),
        (["model.rope={rope_type: yarn, factor: 0.5}"], "model.rope.factor is 0.5"),
        (["data.encoding=cp9999"], "cp9999"),
        (["lora.r=4", "lora.target_modules='.*(q_proj'"], "lora.target_modules"),
        (["train.micro_batch_size=2", "train.global_batch_size=3"], "is not a multiple"),
    ],
)
def test_a_mistake_is_refused_before_the_queue(slurm, argv, message):
    status, script, error = slurm(*RUN, *argv)
    assert (status, script) == (2, "")
    assert message in error and error.count("\n") == 1


def test_a_job_that_would_fail_is_warned_of_and_still_gets_its_script(slurm, tmp_path):
    def warnings(model, *argv):
        status, script, said = slurm(f"model.name={model}", f"data.train={data}", *argv, check=True)
        assert status == 0 and directives(script)
        return "".join(line for line in said.splitlines() if line.startswith("warning: This job would fail."))

    data, tiny = write_jsonl(tmp_path / "data.jsonl", [example(20, 5, 0)]), tiny_model(tmp_path / "tiny")
    assert not warnings(tiny) and not warnings(tiny, "--run=eval", f"data.eval={data}")
    assert "lost.jsonl" in warnings(tiny, "data.eval=lost.jsonl")
    assert "attention_dropout" in warnings(tiny, "model.config={attention_dropout: 0.1}")
    assert "step-9" in warnings(tiny, "train.resume=runs/step-9")
    (tmp_path / "8b").mkdir()
    said = warnings(
        save_config("meta-llama/Llama-3.1-8B-Instruct", tmp_path / "8b"),
        "--mem=64GB",
        "--gpu-type=a100_80gb",
        "ds_config=zero3_ulysses",
    )
    assert "per node (64.0 GiB available)" in said and "ds_config=zero3_no_offload" in said and "has no weights" in said


@pytest.mark.parametrize(
    ("argv", "assumed"),
    [
        ([], ["pass --gpu-type", "pass --mem", "set data.seq_len"]),
        (["--gpu-type=v100", "--mem=64GB", "data.seq_len=64"], ["It knows only these GPUs: a100"]),
        (["--gpu-type=h100", "--mem=64GB", "data.seq_len=64"], []),
    ],
)
def test_the_memory_check_says_what_it_assumed(slurm, argv, assumed):
    said = slurm("model.name=/no/such", "data.train=a.jsonl", *argv, check=True)[2]
    assert said.count("The memory check assumed") == len(assumed) and all(fix in said for fix in assumed)


@pytest.mark.parametrize(
    ("name", "key"),
    [
        *[("NVIDIA_A100-SXM4-80GB", "a100"), ("h100", "h100"), ("h100_nvl", None), ("gh200", None)],
        *[("NVIDIA GeForce RTX 4090", "rtx4090"), ("rtx_5090", "rtx5090"), ("GeForce RTX 4090 Laptop GPU", None)],
        *[("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtxpro6000"), ("rtx6000", None), ("l40s", "l40s")],
    ],
)
def test_a_gpu_with_other_memory_is_not_taken_for_a_known_one(name, key):
    assert gpu_spec_named(name) is GPU_SPECS.get(key)
