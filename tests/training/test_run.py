"""Whole runs: what they count, what they leave, and how they refuse."""

import copy
import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ulysft as package
from tests.support import reference
from tests.support.ranks import Job, command, metrics, signal_in_step, ulysft
from tests.support.tiny import example, tiny_config, tiny_model, tiny_tokenizer, varied_examples, words, write_jsonl
from ulysft.checkpoint.format import Checkpoint, list_checkpoints
from ulysft.export import exporter
from ulysft.topology import free_port
from ulysft.training.callbacks import loggers

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=True, eos_token_id=2)
    tiny_tokenizer(folder)
    return folder


def settings(folder, model, records=None):
    data = write_jsonl(folder / "data.jsonl", records or varied_examples())
    return [f"model.name={model}", f"data.train={data}", f"data.cache_dir={folder}/cache", f"output_dir={folder}/run"]


def observed(argv):
    """With one more logger, which also notes what DeepSpeed was given."""
    import deepspeed

    seen, initialize = [], deepspeed.initialize

    def noting(**given):
        seen.append(copy.deepcopy(given["config"]))
        return initialize(**given)

    class Extra(loggers.Logger):
        def log(self, record):
            seen.append(record)

        def close(self, finished):
            (self.folder / "seen.json").write_text(json.dumps(seen))

    deepspeed.initialize = noting
    loggers.LOGGERS.append(Extra)
    command(argv)


def test_the_calculator_and_the_run_agree_with_nothing_set(tmp_path, model):
    given = settings(tmp_path, model, [example(12, 2, n) for n in range(7)])
    counted = json.loads(ulysft(1, "steps", "--world-size", 2, "--json", *given).expect(0).stdout)
    ended = Job(2, observed, ["train", *given]).wait().expect(0)
    lines = metrics(tmp_path / "run")
    assert [line["step"] for line in lines] == list(range(1, counted["max_steps"] + 1)) == [1, 2, 3, 4]
    assert [line["examples"] for line in lines] == [2, 2, 2, 1]
    assert all(line["seconds"] > 0 and line["peak_memory"] > 2**20 for line in lines)
    said = ended.stderr.rpartition("=====\n")[2]  # where there are GPUs, the run begins by saying that they are hidden
    assert ended.stdout == "" and said.count("step 1/4") == 1 and "warning" not in said.lower()
    assert package.load_config(tmp_path / "run/config.resolved.yaml").train.max_steps == 4
    ds_config, *logged = json.loads((tmp_path / "run/seen.json").read_text())
    assert ds_config == json.loads((tmp_path / "run/ds_config.json").read_text()) and ds_config["train_batch_size"] == 2
    assert logged == lines


def test_pretraining_on_a_stream_is_one_run_on_any_ranks(tmp_path, model):
    """From random weights, with each token once. The last of them is stopped and resumes."""
    records = [{"text": words(5 + 7 * n % 40, n)} for n in range(30)]
    total = sum(len(record["text"].split()) + 2 for record in records)
    given = [*settings(tmp_path, model, records), "task=pretrain", "model.init=random", "data.streaming=true"]
    given += ["data.seq_len=32", "train.global_batch_size=4", f"train.token_budget={total}", "train.lr=1e-2"]
    runs = []
    for ranks, sp in ((1, 1), (2, 1), (4, 2)):
        own = [*given, f"train.sequence_parallel={sp}", f"output_dir={tmp_path}/{ranks}"]
        counted = json.loads(ulysft(1, "steps", "--world-size", ranks, "--json", *own).expect(0).stdout)
        if ranks == 4:
            Job(2, signal_in_step, ["train", *own], 2, signal.SIGTERM).wait().expect(75)
        ulysft(ranks, "train", *own).expect(0)
        runs.append(metrics(tmp_path / str(ranks)))
        assert len(runs[-1]) == counted["max_steps"]
        assert sum(line["tokens"] for line in runs[-1]) == total
    longer = ulysft(1, "train", *given, f"output_dir={tmp_path}/1", "train.max_steps=99").expect(2).stderr
    assert f"model.name={tmp_path}/1/final and model.init=pretrained" in longer
    for other in runs[1:]:
        assert [line["loss"] for line in other] == pytest.approx([line["loss"] for line in runs[0]], rel=1e-4)


def test_a_stream_that_ends_early_ends_the_run_on_all_ranks(tmp_path, model):
    given = [*settings(tmp_path, model), "data.streaming=true", "data.seq_len=64", "train.max_steps=50"]
    assert "The stream ended after" in ulysft(2, "train", *given, "train.save_every=null").expect(0).stderr
    assert sum(line["examples"] for line in metrics(tmp_path / "run")) == len(varied_examples())
    assert (tmp_path / "run/final/model.safetensors").exists() and not list_checkpoints(tmp_path / "run/checkpoints")


def test_evaluation_equals_plain_transformers_and_leaves_training_alone(tmp_path, model):
    """Three rows on two groups. They are trained on as well, so that some answers come to match exactly."""
    records = [example(20, 2, 1), example(33, 1, 2), example(9, 6, 3)]
    given = [*settings(tmp_path, model, records), "data.packing=false", "train.max_steps=4", "train.lr=4e-3"]
    held_out = f"data.eval={tmp_path}/data.jsonl"
    ulysft(4, "train", *given, held_out, "train.eval_every=2", "train.sequence_parallel=2").expect(0)
    ulysft(2, "train", *given, f"output_dir={tmp_path}/plain").expect(0)
    with_eval, without = ([line["loss"] for line in metrics(tmp_path / name)] for name in ("run", "plain"))
    assert with_eval == pytest.approx(without, rel=1e-4)

    final = reference.load(tmp_path / "run/final")
    expected = [reference.token_losses(final, record) for record in records]
    results = [json.loads(line) for line in (tmp_path / "run/eval/step-4.jsonl").read_text().splitlines()]
    assert [result["loss"] for result in results] == pytest.approx([x.mean().item() for x, _ in expected], rel=1e-4)
    assert [result["token_accuracy"] for result in results] == pytest.approx(
        [x.float().mean().item() for _, x in expected]
    )
    decode = transformers.AutoTokenizer.from_pretrained(model).decode
    for result, record in zip(results, records, strict=True):
        count = result["supervised_tokens"]
        written = final.generate(torch.tensor([record["input_ids"][:-count]]), max_new_tokens=count, do_sample=False)
        assert result["exact_match"] == (written[0].tolist() == record["input_ids"])
        ids = torch.tensor([record["input_ids"]])
        choices = final(ids).logits[0, -count - 1 : -1].argmax(-1)
        assert [result["expected"], result["predicted"]] == [*map(decode, (ids[0, -count:], choices))]
    assert {result["exact_match"] for result in results} == {True, False}

    lines = metrics(tmp_path / "run", "eval_loss")
    scored = (f"model.name={tmp_path}/run/final", "model.config={attention_dropout: 0.5}")  # which only training has
    alone = ulysft(1, "eval", *given, held_out, *scored, "--ds_config=zero2", "--json")
    figures = json.loads(alone.expect(0).stdout)
    assert [line["step"] for line in lines] == [2, 4] and figures["loss"] == pytest.approx(
        lines[1]["eval_loss"], rel=1e-4
    )
    assert [(some["up_to"], some["examples"]) for some in figures["by_length"]] == [(16, 1), (32, 1), (64, 1)]


@pytest.mark.parametrize("saved", ["[]", "[embed_tokens]", "[embed_tokens,lm_head]"])
def test_a_merged_adapter_gives_the_adapters_logits(tmp_path, model, monkeypatch, saved):
    given = [*settings(tmp_path, model), "lora.r=4", f"lora.modules_to_save={saved}", "train.lr=1e-2"]
    ulysft(1, "train", *given).expect(0)
    monkeypatch.setattr(exporter, "SHARD_BYTES", 40_000)
    exporter.export(Checkpoint.read(list_checkpoints(tmp_path / "run/checkpoints")[0]), tmp_path / "merged", merge=True)
    assert len(list((tmp_path / "merged").glob("model-*.safetensors"))) > 2
    ids = torch.tensor([varied_examples()[0]["input_ids"]])
    adapter = reference.load(tmp_path / "run/final", base=model)(ids).logits
    torch.testing.assert_close(reference.load(tmp_path / "merged")(ids).logits, adapter, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(adapter, reference.load(model)(ids).logits, atol=1e-2)
    if saved == "[]":
        torch.testing.assert_close(
            transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/final")(ids).logits, adapter
        )
        assert "exists and is not empty" in ulysft(1, "export", tmp_path / "run", tmp_path / "merged").expect(2).stderr


def test_the_real_launcher_and_a_result_that_loads_without_deepspeed(tmp_path, model):
    given = [*settings(tmp_path, model), f"data.eval={tmp_path}/data.jsonl", "train.sequence_parallel=2"]
    launcher = [os.path.join(os.path.dirname(sys.executable), "deepspeed"), "--num_accelerators", "2"]
    script = ["launchers/train.py", "--ds_config", "ds_configs/zero3_ulysses.json"]
    port = ["--master_port", str(free_port())]
    launched = subprocess.run([*launcher, *port, *script, *given], capture_output=True, text=True, timeout=300)
    assert launched.returncode == 0, launched.stderr
    fresh = (
        "import json, sys; sys.modules['deepspeed'] = None\n"
        "from tests.support import reference, tiny\n"
        "print(reference.answer_loss(reference.load(sys.argv[1]), tiny.varied_examples()).item())"
    )
    loss = subprocess.check_output([sys.executable, "-c", fresh, tmp_path / "run/final"], text=True, timeout=300)
    assert float(loss) == pytest.approx(metrics(tmp_path / "run", "eval_loss")[0]["eval_loss"], rel=1e-5)


def failing_evaluation(argv):
    from ulysft.training import trainer

    trainer.evaluate_run = lambda run: os._exit(9)
    command(argv)


def test_an_evaluation_that_dies_loses_no_step(tmp_path, model):
    given = [
        "train",
        *settings(tmp_path, model),
        f"data.eval={tmp_path}/data.jsonl",
        "train.max_steps=3",
        "train.eval_every=2",
    ]
    Job(1, failing_evaluation, given).wait().expect(9)
    assert "step 2/3" not in ulysft(1, *given).expect(0).stderr
    assert [line["step"] for line in metrics(tmp_path / "run", "eval_loss")] == [2, 3]


def train_twice(given, folder):
    for name in ("first", "second"):
        outcome = package.train(package.load_config(None, [*given, f"output_dir={folder}/{name}"]))
        assert outcome.final == folder / name / "final"


def test_two_runs_from_python_in_one_process(tmp_path, model):
    Job(2, train_twice, [*settings(tmp_path, model), "train.sequence_parallel=2"], tmp_path).wait().expect(0)
    assert [line["loss"] for line in metrics(tmp_path / "first")] == [
        line["loss"] for line in metrics(tmp_path / "second")
    ]


def rotary_in_bf16(given):
    from ulysft.training.run import Run

    with Run(package.load_config(None, given)) as run:
        rotary = run.engine.model.submodules.decoder.rotary_emb
        cos, _ = rotary(torch.empty(0, dtype=torch.bfloat16), torch.tensor([[100_000]]))
    angles = 100_000 * 10_000.0 ** -(torch.arange(0, 8, 2, dtype=torch.float64) / 8)
    torch.testing.assert_close(cos[0, 0, :4].double(), angles.cos(), atol=0.01, rtol=0)


@pytest.mark.parametrize("zero", ["zero2", "zero3_ulysses"])
def test_rotary_frequencies_stay_fp32(tmp_path, model, zero):
    Job(1, rotary_in_bf16, [*settings(tmp_path, model), "train.precision=bf16", f"ds_config={zero}"]).wait().expect(0)


def spoiled(argv, what):
    """On the last rank, in the second step."""
    from ulysft.zero.engine import Engine

    backward, update, updates = Engine.backward, Engine.update, []

    def spoil(self, loss):
        hit = len(updates) == 1 and os.environ["RANK"] == "1"
        if hit and what == "memory":
            torch.empty(2**60, dtype=torch.uint8)
        if hit and what == "crash":
            raise ZeroDivisionError("the cause")
        backward(self, loss * (torch.inf if hit else 1))

    def checked(self, lr):
        before = [fragment.tensors["weight"].clone() for fragment in self.param_shards()]
        updates.append(update(self, lr))
        same = all(
            torch.equal(old, new.tensors["weight"]) for old, new in zip(before, self.param_shards(), strict=True)
        )
        assert same == (len(updates) == 2)
        return updates[-1]

    Engine.backward, Engine.update = spoil, checked
    command(argv)


@pytest.mark.parametrize(
    ("what", "more", "message"),
    [
        ("gradient", [], "The gradient of step 2 is not finite"),
        ("gradient", ["ds_config=zero2"], "The gradient of step 2 is not finite"),
        ("gradient", ["ds_config=zero2", "train.precision=bf16"], "The gradient of step 2 is not finite"),
        (
            "memory",
            [],
            "Out of host memory. Try these settings, in this order: memory.keep_activations=false, memory.head_groups=",
        ),
        ("crash", [], "ZeroDivisionError: the cause"),
    ],
)
def test_one_ranks_trouble_stops_all_with_the_cause(tmp_path, model, what, more, message):
    given = ["train", *settings(tmp_path, model), "train.sequence_parallel=2", *more]
    said = Job(2, spoiled, given, what).wait().expect(1).stderr
    assert said.count(message) == 1 and said.count("Traceback") == (what == "crash")
    assert len(metrics(tmp_path / "run")) == 1 and not (tmp_path / "run/final").exists()


def test_a_loss_that_is_not_finite_stops_the_run(tmp_path):
    model = tiny_model(tmp_path / "model")
    weights = load_file(f"{model}/model.safetensors")
    weights["model.norm.weight"][0] = torch.nan
    save_file(weights, f"{model}/model.safetensors")
    assert "The loss of step 1 is not finite" in ulysft(1, "train", *settings(tmp_path, model)).expect(1).stderr


def slow_tokenizing(argv):
    from ulysft.planning import preflight

    opener = preflight.open_corpus

    def slow(*args, **options):
        time.sleep(7 if os.environ["RANK"] == "0" else 0)
        return opener(*args, **options)

    preflight.open_corpus = slow
    command(argv)


def test_tokenizing_may_outlast_the_collective_time_out(tmp_path, model):
    Job(2, slow_tokenizing, ["train", *settings(tmp_path, model), "train.timeout=6s"]).wait().expect(0)
    assert (tmp_path / "run/final").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("data.train=missing.jsonl", "missing.jsonl"),
        ("data.seq_len=30", "data.jsonl:2"),
        ("train.sequence_paralel=2", "Did you mean train.sequence_parallel?"),
        ("train.sequence_parallel=3", "does not divide the world size"),
        ("train.global_batch_size=3 train.grad_accum=2", "contradicts"),
        ("model.name={gpt2}", "model.config={attn_pdrop: 0.0}"),
        ("model.name={short}", "model.rope={rope_type: yarn, factor: 4}"),
        ("model.name={dynamic}", "dynamic RoPE depends on the length of the input"),
        ("model.name={scaled} model.rope.rope_type=yarn model.rope.factor=2", "would shorten the model from 4,096"),
        ("model.name={cut}", "missing or truncated"),
        ("model.name={huge} model.init=random", "does not fit in memory"),
        ("lora.r=4 lora.target_modules=[q_prj]", "Did you mean q_proj?"),
    ],
)
def test_mistakes_get_one_message_before_the_weights_load(tmp_path, model, change, message):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    configs = {
        "gpt2": transformers.GPT2Config(),
        "short": tiny_config(max_position_embeddings=16),
        "dynamic": tiny_config(max_position_embeddings=16, rope_parameters=rope),
        "scaled": tiny_config(rope_parameters=rope | {"rope_type": "linear"}),
        "cut": tiny_config(),
        "huge": tiny_config(hidden_size=9 * 2**14, intermediate_size=2**20),
    }
    for name, config in configs.items():
        config.save_pretrained(tmp_path / name)
    (tmp_path / "cut/model.safetensors").write_bytes(b"\xff\0\0\0\0\0\0\0{")
    change = change.format(**{name: tmp_path / name for name in configs})
    said = ulysft(2, "train", *settings(tmp_path, model), *change.split()).expect(2).stderr
    assert message in said and said.count("error:") == 1 and "Traceback" not in said and "Parallelism:" not in said


def test_weights_that_do_not_match_the_config_are_refused(tmp_path):
    model = tiny_model(tmp_path / "model")
    weights = load_file(f"{model}/model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, f"{model}/model.safetensors")
    said = ulysft(2, "train", *settings(tmp_path, model)).expect(2).stderr
    assert said.count("has no weights for model.layers.1.mlp.up_proj.weight") == 1


def test_a_port_in_use(tmp_path, model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        env = {"MASTER_PORT": taken.getsockname()[1], "WORLD_SIZE": 2}
        assert "is in use" in ulysft(1, "train", *settings(tmp_path, model), env=env).expect(2).stderr


def test_files_of_the_users_own_are_not_overwritten(tmp_path, model):
    (tmp_path / "run/checkpoints/step-100").mkdir(parents=True)  # another tool's
    (tmp_path / "run/config.yaml").write_text("mine")
    assert "is not from a ulysft run" in ulysft(1, "train", *settings(tmp_path, model)).expect(2).stderr
    assert (tmp_path / "run/config.yaml").read_text() == "mine"


def test_lora_on_a_base_model_with_a_chat_template_trains_its_stop_token(tmp_path):
    model = tiny_model(tmp_path / "model", eos_token_id=1)
    tiny_tokenizer(model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = (
        "{% for m in messages %} {{ 'w4' if m.role == 'user' else 'w5' }} {{ m.content }} </s>{% endfor %}"
        "{% if add_generation_prompt %} w5 {% endif %}"
    )
    tokenizer.save_pretrained(model)
    turns = [{"role": "user", "content": "w7 w8"}, {"role": "assistant", "content": "w9"}]
    said = ulysft(1, "train", *settings(tmp_path, model, [{"messages": turns}]), "lora.r=2").expect(0).stderr
    assert "Stop token: </s> (id 2) is new to the model" in " ".join(said.split())
    assert json.loads((tmp_path / "run/final/generation_config.json").read_text())["eos_token_id"] == [1, 2]
