"""`ulysft slurm --server-gpus`: the script, the supervisor, and jobs of a real SLURM with the simulation of vLLM."""

# ruff: noqa: F811 (The tests take the imported fixtures as arguments.)

import json
import os
import re
import shlex
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import peft
import psutil
import pytest
import transformers

from tests.cluster.private_slurm import wait_for
from tests.cluster.test_slurm_jobs import SMALL, cluster, logs, slurm  # noqa: F401
from tests.support.tiny import tiny_model
from ulysft.cli import main
from ulysft.topology import free_port

TOP = Path(__file__).parents[2]
STAND_IN = Path(__file__).with_name("sampling_stand_in.py")
SIMULATION = [sys.executable, str(TOP / "tests/support/simulated_vllm.py")]
RUN = ["task=grpo", "grpo.reward=rewards.py:reward", "model.name=model", "data.train=prompts.jsonl"]


@pytest.fixture
def write_script(capsys, monkeypatch, tmp_path):
    """Return the script, or else the error message."""
    monkeypatch.chdir(tmp_path)
    tiny_model(tmp_path / "model")

    def write(*argv: str) -> str:
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(["slurm", "--no-check", *SMALL, *RUN, *argv])
        script, message = capsys.readouterr()
        (tmp_path / "job.sbatch").write_text(script)
        return message if stop.value.code else script

    return write


def array(script: str, name: str) -> list[str]:
    """Return the words of an array in the script, as bash reads them."""
    assignment = re.search(rf"^{name}=\((\n.*?\n|[^\n]*)\)", script, re.MULTILINE | re.DOTALL)[0]
    program = f'{assignment}; printf "%s\\0" "${{{name}[@]}}"'
    return subprocess.run(["bash", "-c", program], capture_output=True, text=True, check=True).stdout.split("\0")[:-1]


def test_the_servers_flags_follow_the_settings(write_script, tmp_path):
    adapter = array(write_script("--server-gpus=2", "lora.r=24", "sampling.top_p=0.9"), "SERVER_COMMAND")
    assert adapter == [
        *("env", "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1", "VLLM_HOST_IP=127.0.0.1", "vllm", "serve", f"{tmp_path}/model"),
        *("--tensor-parallel-size=2", "--max-model-len=auto", "--logprobs-mode=raw_logprobs"),
        *("--enable-lora", "--max-lora-rank=32"),
    ]
    full = array(write_script("--server-gpus=2", "model.rope={rope_type: yarn, factor: 4}"), "SERVER_COMMAND")
    assert "VLLM_SERVER_DEV_MODE=1" in full and "--enable-lora" not in full
    overrides = json.loads(full[-1].removeprefix("--hf-overrides="))
    assert overrides.keys() == {"rope_parameters", "max_position_embeddings"}
    assert overrides["rope_parameters"]["factor"] == 4


def test_the_users_text_stays_text(write_script, tmp_path):
    argument = "--x=$(touch made) `touch made` 'a\" \\1\nsrun \nPYTHON=x\n# The ranks handle these signals"
    script = write_script("--server-gpus=1", "--server-command='my env/vllm' $HOME ;", f"--server-arg={argument}")
    command = array(script, "SERVER_COMMAND")
    assert command[3:7] == ["my env/vllm", "$HOME", ";", "serve"] and command[-1] == argument
    assert not (tmp_path / "made").exists()
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)


@pytest.mark.parametrize(
    ("option", "server_gpus", "trainer_gpus"),
    [
        ("--gpu-type=a100", "--gpus-per-node=a100:2", "--gpus-per-node=a100:6"),
        ("--sbatch=gres=gpu:8", "--gres=gpu:2", "--gres=gpu:6"),
    ],
)
def test_the_steps_ask_for_gpus_in_the_form_that_the_job_does(write_script, option, server_gpus, trainer_gpus):
    script = write_script("--server-gpus=2", option)
    assert server_gpus in array(script, "SERVER_RESOURCES")
    assert {trainer_gpus, "--ntasks=6"} <= set(array(script, "TRAINER_RESOURCES"))


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--server-gpus=8", "below --gpus-per-node"),
        ("--server-gpus=0", "above zero"),
        ("--server-gpus=2 --nodes=2", "Pass --server-gpus 8"),
        ("--server-command=vllm", "without --server-gpus"),
        ("--server-gpus=2 --server-command='", "cannot be split"),
        ("--server-gpus=2 grpo.reward=null", "samples no rollouts"),
        ("--server-gpus=2 sampling.server=http://localhost:8000", "Remove one of the two"),
        ("--server-gpus=2 lora.r=8 lora.modules_to_save=lm_head", "vLLM cannot load"),
        ("--server-gpus=2 train.sequence_parallel=4", "world size, which is 6"),
    ],
)
def test_a_job_that_cannot_work_is_refused(write_script, argv, message):
    printed = write_script(*argv.split())
    assert message in printed and "#SBATCH" not in printed


def server_processes(folder: Path) -> list[psutil.Process]:
    """Return the simulated servers that serve the model in this test's folder."""
    command = [*SIMULATION, "serve", str(folder / "model")]
    return [process for process in psutil.process_iter(["cmdline"]) if (process.info["cmdline"] or [])[:4] == command]


@pytest.mark.slow
def test_the_supervisor_asks_for_the_key_on_routes_that_vllm_leaves_open(tmp_path):
    port = free_port()

    def status(key: str | None) -> int | None:
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        request = urllib.request.Request(f"http://127.0.0.1:{port}/weight_info", headers=headers)
        try:
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=10).status
        except urllib.error.URLError as error:
            return getattr(error, "code", None)

    command = [sys.executable, "-m", "ulysft.cluster.server_supervisor", "127.0.0.1", str(port)]
    command += [*SIMULATION, "serve", tiny_model(tmp_path / "model")]
    with subprocess.Popen(command, env=os.environ | {"VLLM_API_KEY": "key", "VLLM_SERVER_DEV_MODE": "1"}) as supervisor:
        try:
            wait_for(lambda: status("key") == 200, "the server")
            assert (status(None), status("other")) == (401, 401)
            (server,) = server_processes(tmp_path)
            socket_folder = Path(server.cmdline()[-1].removeprefix("--uds=")).parent
            assert socket_folder.stat().st_mode & 0o777 == 0o700
        finally:
            supervisor.terminate()
    assert supervisor.returncode == 0 and not server.is_running() and not socket_folder.exists()


def job_options(folder: Path, server_command: list[str] = SIMULATION) -> list[str]:
    """Return the options for a job in which the supervisor is real, and the trainer is the stand-in."""
    python = folder / "python"
    trainer = shlex.quote(str(STAND_IN))
    python.write_text(f'#!/bin/bash\n[[ $2 == ulysft ]] && set -- {trainer} "$@"\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    return [f"--python={python}", f"--server-command={shlex.join(server_command)}"]


def seen_by_trainer(folder: Path, start: int = 0) -> dict | None:
    file = folder / f"seen-{start}.json"
    return json.loads(file.read_text()) if file.exists() else None


@pytest.mark.slow
def test_a_server_on_the_trainers_node_has_its_own_gpus_and_ends_with_the_job(slurm, write_script, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear")).save_pretrained(tmp_path / "policy")
    write_script(*job_options(tmp_path), "--gpus-per-node=3", "--server-gpus=2", "lora.r=4", "sampling.temperature=0.7")
    shown = slurm.wait_for_end(slurm.submit("job.sbatch", cwd=tmp_path), 180)
    assert shown["JobState"] == "COMPLETED", logs(tmp_path)
    seen = seen_by_trainer(tmp_path)
    assert seen["server"].startswith("http://127.0.0.1:") and seen["environment"]["SLURM_STEP_NUM_TASKS"] == "1"
    assert sorted(re.findall(r"TresPerNode=gres:gpu:(\d+)", seen["steps"])) == ["1", "2"], seen["steps"]
    assert seen["environment"]["VLLM_API_KEY"] not in logs(tmp_path) + (tmp_path / "job.sbatch").read_text()
    wait_for(lambda: not server_processes(tmp_path), "the server's end", 20)


@pytest.mark.slow
def test_a_server_on_its_own_node_is_restarted_and_outlives_the_signal_but_not_the_requeue(
    slurm, write_script, tmp_path
):
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model").save_pretrained(tmp_path / "policy")
    options = ["--nodes=2", "--gpus-per-node=1", "--server-gpus=1", "--setup=export PLAN=wait"]
    write_script(*job_options(tmp_path), *options)
    job = slurm.submit("job.sbatch", cwd=tmp_path)
    wait_for(lambda: seen_by_trainer(tmp_path) or slurm.has_ended(job), "the first completion", 180)
    (first,) = server_processes(tmp_path)
    assert first.environ()["SLURMD_NODENAME"] == "n2"
    assert seen_by_trainer(tmp_path)["environment"]["SLURM_STEP_NODELIST"] == "n1"

    first.kill()
    wait_for(lambda: logs(tmp_path).count("server is ready") == 2, "the restart", 120)
    (second,) = server_processes(tmp_path)
    slurm.run("scancel", "--signal=USR1", job)
    wait_for(lambda: seen_by_trainer(tmp_path, 1) or slurm.has_ended(job), "the requeued job", 180)
    assert not second.is_running()
    shown = slurm.wait_for_end(job)
    assert (shown["JobState"], shown["Restarts"]) == ("COMPLETED", "1"), logs(tmp_path)
    assert json.loads((tmp_path / "after-signal.json").read_text()) == seen_by_trainer(tmp_path)["log_probs"]
    assert logs(tmp_path).count("is started again") == 1
    wait_for(lambda: not server_processes(tmp_path), "the server's end", 20)


@pytest.mark.slow
def test_a_server_that_cannot_start_ends_the_job_at_once(slurm, write_script, tmp_path):
    (tmp_path / "policy").mkdir()
    write_script(*job_options(tmp_path, ["false"]), "--gpus-per-node=2", "--server-gpus=1", "--sbatch=gres=gpu:2")
    shown = slurm.wait_for_end(slurm.submit("job.sbatch", cwd=tmp_path))
    assert (shown["JobState"], shown["Restarts"]) == ("CANCELLED", "0")
    assert "exited 3 times before it was ready" in logs(tmp_path)
