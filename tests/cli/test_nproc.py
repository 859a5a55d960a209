"""`--nproc`, which starts the ranks itself."""

import json
import signal
import subprocess
import sys

import pytest

from tests.support.ranks import metrics
from tests.support.tiny import example, tiny_model, write_jsonl

pytestmark = pytest.mark.slow


def test_it_passes_a_signal_on_and_waits_for_the_ranks_to_save(tmp_path):
    data = write_jsonl(tmp_path / "data.jsonl", [example(30, 5, seed) for seed in range(4)])
    given = [f"model.name={tiny_model(tmp_path / 'model')}", f"data.train={data}", f"data.cache_dir={tmp_path}/cache"]
    given += [f"output_dir={tmp_path}/run", "ds_config=zero2", "train.max_steps=100000"]
    command = [sys.executable, "-m", "ulysft", "train", "--nproc", "2", *given]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            assert any(line.startswith("step") for line in launcher.stderr)
            launcher.send_signal(signal.SIGTERM)
            said = launcher.communicate(timeout=120)[1]
        finally:
            launcher.kill()
    assert launcher.returncode == 75 and said.count("(SIGTERM)") == 1, said
    saved = json.loads(
        (tmp_path / f"run/checkpoints/step-{len(metrics(tmp_path / 'run'))}/checkpoint.json").read_text()
    )
    assert saved["run"]["layout"] == [2, 1]
