"""The secret of a URL reaches no name, message, tracker, export or file that others can read."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.data.support import answered, ulysft
from tests.support.hub import Website
from tests.support.ranks import Job, command
from ulysft import UserError

SECRET = "s3cr3t"


@pytest.fixture
def site():
    with Website() as site:
        site.files["/logs.jsonl"] = "".join(json.dumps(answered([n, 4], [9])) + "\n" for n in range(3, 7)).encode()
        yield site


def with_secret(site, form, secret=SECRET, name="logs.jsonl"):
    if form == "signature":
        return f"{site.address}/{name}?X-Amz-Expires=60&X-Amz-Signature={secret}"
    return f"{site.address}/{name}".replace("://", f"://{secret}@" if form == "token" else f"://me:{secret}@")


def readable_files_with_secret(folder):
    readable = (path for path in folder.rglob("*") if path.is_file() and path.stat().st_mode & 0o044)
    return [path for path in readable if SECRET in str(path) or SECRET.encode() in path.read_bytes()]


def in_folder(folder, argv):
    os.chdir(folder)
    command(argv)


@pytest.mark.parametrize("form", ["signature", "token"])
def test_a_run_keeps_its_secret_and_resumes_with_a_renewed_one(shop, site, form):
    trackers = {f"WANDB_{kind}_DIR": shop.folder / "home" for kind in ("CONFIG", "CACHE", "DATA")}
    trackers |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_BASE_URL": "http://127.0.0.1:1"}
    trackers |= {"MLFLOW_TRACKING_URI": f"sqlite:///{shop.folder}/mlflow.db", "MLFLOW_DISABLE_TELEMETRY": "true"}
    report_to = "[tensorboard,wandb,mlflow]" if form == "signature" else "none"

    def train(secret, steps):
        url = with_secret(site, form, secret)
        settings = [f"model.name={shop.base}", f"data.train={url}", f"data.eval={url}", "data.cache_dir=cache"]
        settings += ["ds_config=zero2", "train.lr_schedule=constant", f"train.max_steps={steps}"]
        settings += [f"train.report_to={report_to if steps == 2 else 'none'}"]
        return Job(1, in_folder, shop.folder, ["train", *settings], env=trackers).wait().expect(0).stderr

    first, second = train(SECRET, 2), train(f"{SECRET}-renewed", 3)
    assert SECRET not in first + second and "Resuming from runs/logs/checkpoints/step-2" in second
    assert readable_files_with_secret(shop.folder) == []
    assert SECRET in (shop.folder / "runs/logs/config.yaml").read_text()  # So it still serves every command.


@pytest.mark.parametrize("form", ["signature", "token", "password"])
def test_messages_leave_the_secret_out(desk, site, form):
    missing = with_secret(site, form, name="no such file.jsonl")
    url = with_secret(site, form)
    for arguments in (desk.argv(missing), [*desk.argv(url), url], [f"--data={url}"], desk.argv(url, seq_len=url)):
        status, out, err = ulysft("inspect", *arguments)
        assert status == 2 and SECRET not in out + err


def test_an_sbatch_script_reads_its_secret_from_a_private_file(desk, site, monkeypatch):
    monkeypatch.chdir(desk.folder)
    url = with_secret(site, "signature", f"{SECRET}'$(false)")
    status, script, err = ulysft("slurm", "--no-check", *desk.argv(url))
    assert status == 0 and SECRET not in script + err and "#SBATCH --job-name=logs" in script
    assert readable_files_with_secret(Path()) == []
    array = script[script.index("COMMAND=(") :].partition("\n)")[0]
    arguments = subprocess.check_output(["bash", "-c", f'{array}\n)\nprintf "%s\\n" "${{COMMAND[@]}}"'], text=True)
    assert f"data.train={url}" in arguments.splitlines()


def test_a_password_may_hold_a_slash_and_a_path_an_at_sign():
    assert str(UserError("Cannot read s3://key:s3c/r3t@bucket/a.")) == "Cannot read s3://bucket/a."
    for url in ("http://127.0.0.1:80/a@b", "http://[::1]:80/a@b", "hf://datasets/org/name@v1/a:b"):
        assert str(UserError(url)) == url
