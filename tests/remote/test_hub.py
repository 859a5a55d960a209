"""Models and data on a simulated hub."""

import json
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.hub import Hub
from tests.support.ranks import metrics, signal_in_step
from tests.support.tiny import example, tiny_model, tiny_tokenizer, words
from ulysft import UserError

pytestmark = pytest.mark.slow


def lines(*numbers):
    return "".join(json.dumps(example(12, 2, n)) + "\n" for n in numbers).encode()


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = [Path(tiny_model(tmp_path_factory.mktemp("model"), initializer_range=scale)) for scale in (0.02, 0.1)]
    for folder in folders:
        tiny_tokenizer(folder)
    return folders


@pytest.fixture
def hub(models):
    with Hub() as hub:
        hub.first = hub.push("org/model", models[0])
        yield hub


def prepared(hub, home, *settings, **options):
    ended = hub.run(home, 1, "prepare", "--json", "model.name=org/model", *settings, **options)
    return json.loads(ended.expect(0).stdout)


def test_a_job_lists_a_set_once_whatever_its_files_and_ranks(hub, tmp_path):
    hub.push("datasets/org/set", {f"data/{n}/train-{n}.jsonl": lines(n) for n in range(100)})
    given = ["train", "model.name=org/model", "data.train=org/set", "data.streaming=true", "data.seq_len=600"]
    calls = []
    for ranks in (1, 3):
        hub.requests.clear()
        hub.run(tmp_path / f"home-{ranks}", ranks, *given, f"output_dir={tmp_path}/{ranks}").expect(0)
        assert sum(line["examples"] for line in metrics(tmp_path / str(ranks))) == 100
        calls.append(hub.api_calls())
    assert sorted(calls[0]) == sorted(calls[1]) and len(calls[0]) <= 12, calls


@pytest.mark.parametrize("source", ["org/set", "hf://datasets/org/set/data/*.jsonl"])
def test_a_store_outlasts_commits_that_leave_its_files_and_serves_offline(hub, tmp_path, source):
    text = json.dumps({"prompt": words(5, 1), "completion": words(2, 2)}).encode()
    hub.push("datasets/org/set", {"data/train.jsonl": lines(1, 2), "data/test.jsonl": text})
    data = f"data.train={source}"
    first = prepared(hub, tmp_path, data)
    assert (first["train"]["examples"], first["eval"]["examples"]) == (2, 1)
    hub.push("datasets/org/set", {"README.md": b"A card."})
    hub.requests.clear()
    assert prepared(hub, tmp_path, data) == first and not [one for one in hub.requests if ".jsonl" in one[1]]

    commit = hub.push("datasets/org/set", {"data/train.jsonl": lines(2, 1)})  # the same size
    second = prepared(hub, tmp_path, data)
    assert second["stores"] != first["stores"]
    hub.push("datasets/org/set", {"data/train.jsonl": lines(3)})
    hub.run(tmp_path, 1, "slurm", "model.name=org/model", data).expect(0)  # which lists it, and prepares nothing
    hub.requests.clear()
    assert prepared(hub, tmp_path, data, offline=True) == second and not hub.requests
    assert prepared(hub, tmp_path, data.replace("org/set", f"org/set@{commit}"), offline=True) == second


def test_offline_nodes_are_told_what_to_fetch_and_then_train(hub, tmp_path):
    hub.push("datasets/org/set", {"train.jsonl": lines(1, 2)})
    given = ["train", "model.name=org/model", "data.train=org/set", f"output_dir={tmp_path}/run"]

    def refusal(*more):
        said = hub.run(tmp_path, 1, *given, *more, offline=True).expect(2).stderr
        assert "from scratch" not in said and "Traceback" not in said
        return said

    assert "`hf download org/model`" in refusal()
    prepared(hub, tmp_path, "data.train=org/set")  # which fetches the config, and no weights
    assert "Download the model first, with `hf download org/model" in refusal()
    assert "run `ulysft prepare`" in refusal("data.train=org/other")
    assert "run `ulysft prepare`" in refusal("data.share_context=true")
    hub.run(tmp_path, 1, "org/model", main=download).expect(0)
    hub.requests.clear()
    hub.run(tmp_path, 2, *given, offline=True).expect(0)
    assert sum(line["examples"] for line in metrics(tmp_path / "run")) == 2 and not hub.requests


def download(argv):
    from huggingface_hub import snapshot_download

    snapshot_download(*argv)


def test_revisions_are_taken_and_a_resumed_run_keeps_its_commits(hub, models, tmp_path):
    hub.push("org/model", models[1])
    commit = hub.push("org/model", models[0], "stable")
    hub.push("datasets/org/set", {"train.jsonl": lines(9)})
    hub.push("datasets/org/set", {"train.jsonl": lines(1, 2, 3, 4)}, "refs/pr/1")
    (tmp_path / "local.jsonl").write_bytes(lines(1, 2, 3, 4))
    common = ["train", "lora.r=2", "data.packing=false", "train.global_batch_size=2", "train.lr=1e-2"]
    local = [f"model.name={models[0]}", f"data.train={tmp_path}/local.jsonl", f"output_dir={tmp_path}/local"]
    hub.run(tmp_path, 2, *common, *local).expect(0)

    run = tmp_path / "run"
    given = [*common, "model.name=org/model", "model.revision=stable", "data.train=org/set@refs/pr/1"]
    given.append(f"output_dir={run}")
    hub.run(tmp_path, 2, *given, main=signal_in_step, more=(1, signal.SIGUSR1)).expect(75)
    hub.push("org/model", models[1], "stable")
    hub.push("datasets/org/set", {"train.jsonl": lines(5, 6, 7, 8)}, "refs/pr/1")
    assert "step 1/2" not in hub.run(tmp_path / "another node", 2, *given).expect(0).stderr
    found, expected = (load_file(one / "final/adapter_model.safetensors") for one in (run, tmp_path / "local"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)

    adapter = json.loads((run / "final/adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("org/model", commit)
    hub.run(tmp_path, 1, "export", run, tmp_path / "merged", "--merge").expect(0)  # refused on any other weights
    scoring = ["eval", "--json", f"data.eval={tmp_path}/local.jsonl", f"output_dir={tmp_path}/scores"]
    scores = [
        json.loads(hub.run(tmp_path, 1, *scoring, f"model.name={name}").expect(0).stdout)["loss"]
        for name in (run / "final", tmp_path / "merged")
    ]
    assert scores[0] == pytest.approx(scores[1], rel=1e-5)


def weights_without_pauses(argv):
    from ulysft.pretrained.weights import weight_files

    time.sleep = lambda seconds: None
    with pytest.raises(UserError, match=r"model\.safetensors of org/model: the Hub answered with HTTP status 503"):
        weight_files(*argv)


def test_an_outage_does_not_choose_other_weights(hub, tmp_path):
    hub.push("org/model", {"pytorch_model.bin": b"older weights"})
    hub.faults += [("model.safetensors$", 503, {})] * 50
    hub.run(tmp_path, 1, "org/model", main=weights_without_pauses).expect(0)


def test_what_the_hub_lacks_is_named(hub, tmp_path):
    hub.push("datasets/org/set", {"train.jsonl": lines(1)})
    for change, message in (
        ("model.revision=v9", "Check the name and the revision"),
        ("model.name=model", "A Hub id usually has the form org/model"),
        ("data.train=org/set@v9", "Cannot read org/set@v9 on the Hub"),
        ("data.train=org/sett", "data.train=org/sett is not a local file"),
    ):
        said = hub.run(tmp_path, 1, "prepare", "model.name=org/model", "data.train=org/set", change).expect(2).stderr
        assert message in said and "Traceback" not in said


def test_a_rate_limit_is_waited_out_for_as_long_as_it_says(hub, tmp_path):
    hub.push("datasets/org/set", {"train.jsonl": lines(1)})
    limit = {"RateLimit": '"api";r=0;t=1'}
    hub.faults += [("api/datasets/org/set$", 429, limit), ("datasets/org/set/revision", 429, limit)]
    hub.faults += [("train.jsonl", 429, {"Retry-After": 2}), ("train.jsonl", 503, {})]
    hub.faults += [("config.json", 429, limit)] * 2  # the hub's client asks again at once, the first time
    began = time.monotonic()
    assert prepared(hub, tmp_path, "data.train=org/set")["train"]["examples"] == 1
    assert not hub.faults and time.monotonic() - began >= 8

    shutil.rmtree(tmp_path / "ulysft")
    hub.faults.append(("api/datasets/org/set$", 429, {"Retry-After": 86400}))
    said = hub.run(tmp_path, 1, "prepare", "model.name=org/model", "data.train=org/set").expect(2).stderr
    assert "asks to wait 24h00m" in said


def test_an_adapter_on_the_hub_brings_its_base_at_its_commit_and_works_offline(hub, models, tmp_path):
    (data := tmp_path / "data.jsonl").write_bytes(lines(1))
    given = ["train", f"data.train={data}"]
    hub.run(tmp_path, 1, *given, "model.name=org/model", "lora.r=2", f"output_dir={tmp_path}/first").expect(0)
    adapter = hub.push("org/adapter", tmp_path / "first/final")
    hub.push("org/model", models[1])
    for name, offline in (("second", False), ("third", True)):
        own = ["model.adapter=org/adapter", f"output_dir={tmp_path}/{name}"]
        hub.run(tmp_path, 1, *given, *own, offline=offline).expect(0)
        assert json.loads((tmp_path / name / "run.json").read_text())["commits"] == {"org/adapter@main": adapter}
        assert json.loads((tmp_path / name / "final/adapter_config.json").read_text())["revision"] == hub.first
