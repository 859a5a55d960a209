"""The templates and `ulysft slurm`'s scripts, as jobs of a real SLURM."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.private_slurm import CannotStart, private_slurm, wait_for
from tests.support.system import unavailable
from tests.support.tiny import example, tiny_model, write_jsonl
from ulysft.shipped import shipped

pytestmark = pytest.mark.slow

RUN = ["model.name=org/model", "data.train=long.jsonl"]
SMALL = ["--cpus-per-task=1", "--mem=4GB"]


@pytest.fixture(scope="module")
def cluster():
    try:
        with private_slurm() as started:
            yield started
    except CannotStart as reason:
        unavailable(f"SLURM cannot start here: {reason}")


@pytest.fixture
def slurm(cluster):
    yield cluster
    cluster.run("scancel", "--full", "--signal=KILL", "--partition=debug", check=False)


def write_script(folder: Path, *argv: str) -> Path:
    command = [sys.executable, "-m", "ulysft", "slurm", "--no-check", *SMALL, *argv]
    (folder / "job.sbatch").write_bytes(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout)
    return folder / "job.sbatch"


def stand_in(folder: Path) -> str:
    program = folder / "not python"
    argv = [sys.executable, str(Path(__file__).with_name("stand_in.py"))]
    program.write_text(f'#!/bin/sh\nexec {shlex.join(argv)} "$@"\n')
    program.chmod(0o755)
    return f"--python={program}"


def seen_by_ranks(folder: Path) -> list[dict]:
    return [json.loads(file.read_text()) for file in sorted(folder.glob("rank-*.json"))]


def logs(folder: Path) -> str:
    return "".join(file.read_text() for file in folder.glob("*.log"))


def test_ranks_get_their_places_and_the_users_text_unchanged(slurm, tmp_path):
    folder = tmp_path / 'it\'s 100%j "$HOME" `id` #1'
    folder.mkdir()
    name = 'a "b" \\c $(touch made) #d \'é'
    argv = [
        *RUN,
        "data.marker=\r\n### $(touch made) `touch made` 'A' \"\\1\":\nPYTHON=x",
        "data.prompt_marker=* ; é !",
    ]
    options = ["--nodes=2", "--gpus-per-node=2", "--gpu-type=card", f"--job-name={name}", f"--log-dir={folder}"]
    script = write_script(folder, stand_in(folder), *options, f"--local-cache={folder}/c", "--time=30m", *argv)
    job = slurm.submit(script, "train.lr=1", cwd=tmp_path)
    shown = slurm.wait_for_end(job)

    assert (shown["JobState"], shown["JobName"]) == ("COMPLETED", name), logs(folder)
    assert len(list(folder.glob("*.log"))) == 1
    assert not list(tmp_path.rglob("made"))
    ranks = seen_by_ranks(folder)
    places = [(rank["environment"]["SLURMD_NODENAME"], rank["local_rank"], rank["ranks_per_node"]) for rank in ranks]
    assert places == [("n1", 0, 2), ("n1", 1, 2), ("n2", 0, 2), ("n2", 1, 2)]
    for rank in ranks:
        assert rank["argv"] == ["-m", "ulysft", "train", *argv, "train.lr=1"]
        expected = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(20000 + int(job)),
            "GLOO_SOCKET_IFNAME": "lo",
            "SLURM_DISTRIBUTION": "block:block",
            "TORCH_EXTENSIONS_DIR": f"{folder}/c/torch_extensions",
        }
        assert expected.items() <= rank["environment"].items()
    # The job has half an hour: time for a step of a minute, and not for one of an hour.
    assert ranks[0]["reasons"] == [None, "SLURM's time limit is near"]


def test_one_ranks_crash_ends_the_job_for_good(slurm, tmp_path):
    script = write_script(tmp_path, stand_in(tmp_path), "--gpus-per-node=2", "--setup=export PLAN=crash", *RUN)
    shown = slurm.wait_for_end(slurm.submit(script, cwd=tmp_path))
    assert (shown["JobState"], shown["Restarts"]) == ("FAILED", "0")
    assert "task 1: Exited with exit code 3" in logs(tmp_path)


def test_a_cancelled_job_stops_in_good_order_and_is_not_requeued(slurm, tmp_path):
    script = write_script(tmp_path, stand_in(tmp_path), "--gpus-per-node=1", "--setup=export PLAN=wait", *RUN)
    job = slurm.submit(script, cwd=tmp_path)
    wait_for(lambda: seen_by_ranks(tmp_path), "the rank")
    slurm.run("scancel", job)
    shown = slurm.wait_for_end(job)
    assert (shown["JobState"], shown["Restarts"]) == ("CANCELLED", "0")
    assert "SIGTERM" in logs(tmp_path) and "Requeueing" not in logs(tmp_path)


@pytest.mark.parametrize(
    ("signal", "state", "restarts"), [(["--signal=USR1"], "COMPLETED", "1"), ([], "CANCELLED", "0")]
)
def test_when_squeue_fails_the_job_says_so_and_goes_by_its_signals(slurm, tmp_path, signal, state, restarts):
    setup = ["--setup=export PLAN=wait", "--setup=squeue() { return 1; }"]
    job = slurm.submit(write_script(tmp_path, stand_in(tmp_path), "--gpus-per-node=1", *setup, *RUN), cwd=tmp_path)
    wait_for(lambda: seen_by_ranks(tmp_path), "the rank")
    slurm.run("scancel", *signal, job)
    shown = slurm.wait_for_end(job)
    assert (shown["JobState"], shown["Restarts"]) == (state, restarts), logs(tmp_path)
    assert "squeue failed" in logs(tmp_path) and ("is not requeued" in logs(tmp_path)) == (state == "CANCELLED")


def test_a_lone_task_such_as_an_interactive_shell_starts_a_rank_for_each_gpu(slurm, tmp_path):
    """The two GPUs are simulated: they are counted, and the ranks then run on the CPU."""
    program = (
        "import sys, torch; from ulysft.cli import main; from ulysft.runtime import no_gpu; "
        "no_gpu.drivers = lambda: ['NVIDIA']; torch.cuda.device_count = lambda: 2; main(sys.argv[1:])"
    )
    data = write_jsonl(tmp_path / "data.jsonl", [example(30, 5, seed) for seed in range(2)])
    argv = [f"model.name={tiny_model(tmp_path / 'model')}", f"data.train={data}", f"data.cache_dir={tmp_path}/cache"]
    task = shlex.join([sys.executable, "-c", program, "train", *argv, "output_dir=run", "ds_config=zero2"])
    wrapped = f"--wrap=srun --ntasks=1 {task}"
    shown = slurm.wait_for_end(slurm.submit(*SMALL, "--output=job.log", wrapped, cwd=tmp_path), 240)
    assert shown["JobState"] == "COMPLETED" and "2 data parallel x 1 sequence" in logs(tmp_path), logs(tmp_path)


def test_a_job_is_requeued_though_one_rank_is_slow_to_exit(slurm, tmp_path):
    script = write_script(tmp_path, stand_in(tmp_path), "--gpus-per-node=2", "--setup=export PLAN=wait", *RUN)
    job = slurm.submit(script, cwd=tmp_path)
    wait_for(lambda: len(seen_by_ranks(tmp_path)) == 2, "the ranks")
    slurm.run("scancel", "--signal=USR1", job)
    shown = slurm.wait_for_end(job)
    assert (shown["JobState"], shown["Restarts"]) == ("COMPLETED", "1"), logs(tmp_path)


def test_the_single_node_template_refuses_two_nodes(slurm, tmp_path):
    template = shipped("launchers", "slurm", "single_node.sbatch")
    assert slurm.wait_for_end(slurm.submit("--nodes=2", template, cwd=tmp_path))["ExitCode"] == "2:0"
    assert "Use multi_node.sbatch" in logs(tmp_path)


def steps_in(run: Path) -> list[tuple]:
    file = run / "metrics.jsonl"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []  # the last may be half written
    return [(line["step"], line["loss"], line["grad_norm"], line["lr"]) for line in map(json.loads, lines)]


def test_the_shipped_template_saves_requeues_itself_and_ends_like_an_unbroken_run(slurm, tmp_path):
    steps = 20
    settings = {
        "model": {"name": tiny_model(tmp_path / "model")},
        "data": {
            "train": write_jsonl(tmp_path / "data.jsonl", [example(30 + seed, 5, seed) for seed in range(13)]),
            "cache_dir": str(tmp_path / "cache"),
        },
        "train": {"max_steps": steps, "sequence_parallel": 2, "lr": 0.003, "warmup_ratio": 0.5, "timeout": "2m"},
    }
    (tmp_path / "run.yaml").write_text(json.dumps(settings))

    def submit(name: str) -> str:
        template = shipped("launchers", "slurm", "multi_node.sbatch")
        options = [*SMALL, "--gpus-per-node=1", "--ntasks-per-node=1", f"--output={name}.log"]
        return slurm.submit(*options, template, "--config", "run.yaml", f"output_dir={name}", cwd=tmp_path)

    job = submit("broken")
    wait_for(lambda: len(steps_in(tmp_path / "broken")) >= 2 or slurm.has_ended(job), "two steps", 300)
    assert not slurm.has_ended(job), logs(tmp_path)
    slurm.run("scancel", "--signal=USR1", job)
    wait_for(lambda: slurm.show(job)["Restarts"] == "1" or slurm.has_ended(job), "the requeue", 120)
    before = (tmp_path / "broken/metrics.jsonl").read_text()
    saved = before.count("\n")
    assert 2 <= saved < steps, logs(tmp_path)
    assert (tmp_path / f"broken/checkpoints/step-{saved}").is_dir()

    unbroken = submit("unbroken")
    for number, restarts in ((job, "1"), (unbroken, "0")):
        shown = slurm.wait_for_end(number, 240)
        assert (shown["JobState"], shown["Restarts"]) == ("COMPLETED", restarts), logs(tmp_path)
        assert shown["NodeList"] == "n[1-2]"
    # The lines hold each step's seconds, so these steps were not done again.
    assert (tmp_path / "broken/metrics.jsonl").read_text().startswith(before)
    assert [step for step, *_ in steps_in(tmp_path / "broken")] == list(range(1, steps + 1))
    assert steps_in(tmp_path / "broken") == steps_in(tmp_path / "unbroken")
    weights = [(tmp_path / name / "final/model.safetensors").read_bytes() for name in ("broken", "unbroken")]
    assert weights[0] == weights[1]


def test_the_doctor_finds_two_healthy_nodes(slurm, tmp_path):
    script = write_script(tmp_path, "--nodes=2", "--gpus-per-node=1", "--run=doctor", "--sbatch=error=errors.txt")
    shown = slurm.wait_for_end(slurm.submit(script, "--json", cwd=tmp_path), 400)
    assert shown["JobState"] == "COMPLETED", logs(tmp_path) + (tmp_path / "errors.txt").read_text()
    findings = json.loads(logs(tmp_path))["findings"]
    passed = {(finding["check"], finding["node"]) for finding in findings if finding["level"] == "ok"}
    assert passed >= {(check, node) for check in ("compiler", "cpu_adam", "attention") for node in ("n1", "n2")}
    assert passed >= {(check, None) for check in ("output_dir", "all-reduce", "all-to-all", "training")}
