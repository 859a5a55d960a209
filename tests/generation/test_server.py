"""`ulysft generate` with `sampling.server`, on a simulated vLLM server."""

import threading
from pathlib import Path

import pytest

from tests.data.support import Desk, ulysft
from tests.export.support import Trained
from tests.generation.support import arguments, generate, model_with_words, read_lines
from tests.support.simulated_vllm import SimulatedVllm
from tests.support.tiny import words
from ulysft.generation.server import key_variable_for

RECORDS = [{"id": n, "prompt": words(6, n), "completion": words(2, n)} for n in range(4)]
COMPLETIONS = "/v1/completions"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for variable in ("VLLM_API_KEY", "OPENAI_API_KEY"):
        monkeypatch.delenv(variable, raising=False)
    return model_with_words(tmp_path)


@pytest.fixture
def server(folder):
    with SimulatedVllm(folder) as server:
        yield server


def refusal(tmp_path, folder, server, *more):
    ended = ulysft(*arguments(tmp_path, folder, RECORDS, f"sampling.server={server.url}", *more))
    assert ended.status == 2, ended.err
    return ended.err


def change_answers(server, path, change):
    handle = server.handle
    server.handle = lambda method, call: change(*handle(method, call)) if call.path == path else handle(method, call)


def test_greedy_answers_equal_the_local_ones_and_need_no_weights(tmp_path, folder, server):
    local = generate(tmp_path, folder, RECORDS)[1]
    Path(folder, "model.safetensors").unlink()
    for url in (server.url, f"{server.url}/v1/"):
        assert generate(tmp_path, folder, RECORDS, f"sampling.server={url}")[1] == local


def test_samples_are_concurrent_seeded_and_free_of_the_models_top_k(tmp_path, folder, server):
    barrier = threading.Barrier(4, timeout=30)  # It lets requests pass only four at a time.
    server.before_call = lambda call: call.path == COMPLETIONS and barrier.wait()
    settings = [f"sampling.server={server.url}", "--samples=12", "--max-new-tokens=1", "--concurrency=4"]
    lines = generate(tmp_path, folder, RECORDS[:1], *settings)[1]
    assert len({line["generated"] for line in lines}) > 2
    assert generate(tmp_path, folder, RECORDS[:1], *settings)[1] == lines


def test_an_outage_is_waited_out_and_a_long_one_leaves_a_job_to_resume(tmp_path, folder, server):
    settings = [f"sampling.server={server.url}", "--samples=2", "--concurrency=1"]
    whole = generate(tmp_path, folder, RECORDS, *settings)[1]
    server.calls.clear()
    server.after_call = lambda call: (
        call.path == COMPLETIONS and len(server.bodies(COMPLETIONS)) == 3 and server.restart()
    )
    assert generate(tmp_path, folder, RECORDS, *settings)[1] == whole and len(server.bodies(COMPLETIONS)) == 9

    (tmp_path / "out.jsonl").unlink()
    server.calls.clear()
    server.after_call = lambda call: len(server.bodies(COMPLETIONS)) == 5 and server.stop()
    assert "has been unavailable" in refusal(tmp_path, folder, server, *settings, "train.timeout=2s")
    with SimulatedVllm(folder) as moved:
        assert ulysft(*arguments(tmp_path, folder, RECORDS, *settings, f"sampling.server={moved.url}")).status == 0
    assert read_lines(tmp_path / "out.jsonl") == whole and len(moved.bodies(COMPLETIONS)) == 4


@pytest.mark.parametrize("variable", ["OPENAI_API_KEY", "VLLM_API_KEY"])
def test_the_api_key_is_sent_and_never_shown(tmp_path, folder, server, monkeypatch, variable):
    server.restart(api_key="right-secret")
    assert "requires an API key" in refusal(tmp_path, folder, server)
    monkeypatch.setenv(variable, "wrong-secret")
    message = refusal(tmp_path, folder, server)
    assert variable in message and "-secret" not in message
    monkeypatch.setenv(variable, "right-secret")
    replies = iter([None, (400, {"error": "Bad request with Bearer right-secret"})])
    change_answers(server, COMPLETIONS, lambda *reply: next(replies, None) or reply)
    assert "Bad request with Bearer ***" in refusal(tmp_path, folder, server, "--concurrency=1")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert tmp_path / "out.jsonl.progress" in files and not any(b"-secret" in path.read_bytes() for path in files)


def test_the_servers_name_for_the_model_is_found_or_given(tmp_path, folder, server):
    server.restart(served_model_name="served")
    listing = [{"id": "served"}]
    change_answers(server, "/v1/models", lambda status, body: (status, {"data": listing}))
    lines = generate(tmp_path, folder, RECORDS, f"sampling.server={server.url}")[1]
    listing.insert(0, {"id": "other"})
    assert generate(tmp_path, folder, RECORDS, f"sampling.server={server.url}", "--served-model=served")[1] == lines
    (tmp_path / "out.jsonl").unlink()
    assert "has the models ['other', 'served']" in refusal(tmp_path, folder, server)
    assert "`other` does not exist" in refusal(tmp_path, folder, server, "--served-model=other")
    listing[1]["root"] = folder
    assert generate(tmp_path, folder, RECORDS, f"sampling.server={server.url}")[1] == lines


def test_a_base_model_is_not_taken_for_its_adapter(tmp_path, folder, server):
    assert "has only the base model" in refusal(tmp_path, Trained(folder, "lora.r=4").export(), server)


def test_a_server_with_another_tokenizer_is_refused(tmp_path, server):
    assert "has a different tokenizer" in refusal(tmp_path, Desk(tmp_path).use_model(), server)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda body: body | {"usage": {"prompt_tokens": 7}}, "read 7 tokens, but the prompt has 6"),
        (lambda body: body | {"choices": []}, "gave no finished completion"),
        (lambda body: body | {"choices": [{"text": "w5", "finish_reason": "abort"}]}, "gave no finished completion"),
        (lambda body: "<html>", "other than a JSON object"),
    ],
)
def test_an_answer_that_cannot_be_trusted_is_refused(tmp_path, folder, server, change, message):
    change_answers(server, COMPLETIONS, lambda status, body: (status, change(body)))
    assert message in refusal(tmp_path, folder, server) and not (tmp_path / "out.jsonl").exists()


def test_a_prompt_that_is_too_long_for_the_server_is_named(tmp_path, folder, server):
    server.restart(max_model_len=8)
    message = refusal(tmp_path, folder, server)
    assert "data.jsonl:" in message and "maximum context length is 8" in message and "room for 10 tokens" in message


def test_an_openai_key_goes_only_to_this_machine_or_to_the_server_that_it_is_for(monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    monkeypatch.setenv("OPENAI_BASE_URL", "https://ours.example/v1")
    for url in ("http://localhost:8080", "http://[::1]:8080/v1", "https://ours.example"):
        assert key_variable_for(url) == "OPENAI_API_KEY"
    for url in ("http://node7:8000", "http://ours.example", "https://localhost.example"):
        assert key_variable_for(url) == "VLLM_API_KEY"
