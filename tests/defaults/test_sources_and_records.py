"""Every record of a source is learned as it was meant, or it is refused or counted."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.data.support import PROSE, answered, ulysft, write_megatron
from tests.data.templates import NAMES, case, chat, template, use_any_template
from tests.defaults.support import refusal


def firsts(desk, source, **settings):
    return [ids[0] for ids, _ in desk.examples(source, **settings)]


@pytest.mark.parametrize("source", ["contracts/*.jsonl", "contracts"])
def test_a_data_file_is_never_skipped_for_its_name(desk, source):
    for number, name in enumerate(("__old", "lease", "license", "readme"), 2):
        desk.write([answered([number], [9])], f"contracts/{name}.jsonl")
    for name in ("README.md", "LICENSE", "_SUCCESS", "._lease.jsonl", "__pycache__/a.pyc"):
        desk.write("Not data.", f"contracts/{name}")
    assert firsts(desk, f"{desk.folder}/{source}") == [2, 3, 4, 5]


def test_a_licence_among_contracts_is_a_document(desk):
    desk.use_model()
    for name in ("lease.txt", "license.txt", "README.md"):
        desk.write(name, f"contracts/{name}")
    learned = desk.learned(f"{desk.folder}/contracts", marker=None)
    assert learned == [["lease.txt</s>"], ["license.txt</s>"]]


def test_an_edit_that_keeps_the_size_and_the_mtime_is_seen(desk):
    path = desk.write([answered([2], [9])], "a.jsonl")
    before = os.stat(path)
    assert firsts(desk, path) == [2]
    desk.write([answered([3], [9])], "a.jsonl")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert firsts(desk, path) == [3]


def test_tokens_that_are_read_in_place_may_not_change_during_the_run(desk):
    prefix = write_megatron(desk.folder / "corpus", [[[5, 6, 7]]])
    store = desk.corpus(prefix).training.cache
    write_megatron(prefix, [[[5, 8, 7]]])
    store._last_checked.clear()  # It looks once a second.
    with pytest.raises(ValueError, match="was modified during the run"):
        store.ids(0)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["data", "data/**/*.jsonl"])
def test_a_run_inside_its_data_folder_resumes(shop, source):
    (data := shop.folder / "data").mkdir()
    Path(shop.questions).rename(data / "questions.jsonl")
    settings = [f"data.train={shop.folder}/{source}", "train.lr_schedule=constant", f"data.cache_dir={data}/cache"]
    shop.train("data/run", *settings)
    assert "Resuming" in shop.try_training("data/run", *settings, "train.max_steps=3").expect(0).stderr
    assert "Set output_dir to a separate folder" in refusal(shop.try_training("data", *settings))


def test_the_key_that_the_aws_console_makes_for_a_folder_is_no_file(desk, bucket):
    for key, content in {"all/": "", "all/2026/": "", "all/2026/a.jsonl": json.dumps(answered([2], [9]))}.items():
        bucket.put_object(Bucket="logs", Key=key, Body=content.encode())
    for source in ("", "all", "all/", "all/*", "all/**"):
        assert firsts(desk, f"s3://logs/{source}") == [2]


PEAK_GROWTH = """
import resource, sys
from ulysft import RowStream, load_config
peaks = []
for path in sys.argv[1:3]:
    RowStream(load_config(None, [*sys.argv[3:], f"data.train={path}"]))
    peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
print(peaks[1] - peaks[0])
"""


@pytest.mark.slow
def test_memory_does_not_follow_a_documents_length(desk):
    """Tokenized whole, a document takes over 60 bytes for each of its own."""
    desk.model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    size, short = 12_000_000, desk.write(PROSE * 15_000, "short.txt")
    long = desk.write(PROSE * (size // len(PROSE)), "long.txt")
    command = [sys.executable, "-c", PEAK_GROWTH, short, long, *desk.argv(short, task="pretrain", seq_len=512)]
    assert int(subprocess.check_output(command, timeout=300)) < 15 * size


@pytest.mark.parametrize(("name", "line"), [("a.csv", 3), ("a.jsonl", 2), ("a.txt", 3)])
def test_a_file_in_a_code_page_is_refused_with_its_line(desk, name, line):
    desk.use_model()
    content = {
        "a.csv": "prompt,completion\nq,a\nq,Łódź\n",
        "a.jsonl": '{"prompt": "q", "completion": "a"}\n{"prompt": "q", "completion": "Łódź"}\n',
        "a.txt": "a\nb\nc ### Answer:Łódź\n",
    }[name]
    path = desk.write(content.encode("cp1250"), name)
    message = desk.refusal(path)
    assert f"{name}:{line}: The text is not valid utf-8" in message and "data.encoding=" in message
    assert "bad_records" not in message
    assert desk.learned(path, encoding="cp1250")[-1] == ["Łódź</s>"]


def test_utf_8_is_not_read_as_a_code_page_however_late_its_first_accent_comes(desk):
    desk.use_model()
    path = desk.write(("prompt,completion\n" + "q,a\n" * 50_000 + "q,église\n").encode(), "late.csv")
    assert "is valid UTF-8" in desk.refusal(path, encoding="cp1252")


def test_two_markers_need_a_prompt_marker(desk):
    desk.use_model()
    for settings in ({}, {"prompt_marker": "### Quest1on:"}):
        assert "Set data.prompt_marker" in desk.refusal(case("two_markers"), **settings)
    assert len(desk.learned(case("two_markers"), prompt_marker="### Question:")[0]) == 2


def test_a_weight_that_cannot_be_applied_is_refused(desk):
    use_any_template(desk)
    qwen = template("qwen2_5")
    assert ":2: The field 'messages.weight' is -1.0" in desk.refusal(case("negative_weight"), **qwen)
    halved = chat(1)
    halved["messages"][1]["loss_weight"] = 0.5
    assert "'messages.loss_weight' is 0.5" in desk.refusal([halved], **qwen)
    assert "'weight' is 0" in desk.refusal([chat(1) | {"weight": 0}], **qwen)
    assert len(desk.learned(case("negative_weight"), bad_records="skip", **qwen)) == 1
    assert len(desk.learned(case("negative_weight"), ignore_fields="weight", **qwen)) == 2


def test_the_label_of_a_choice_is_not_learned_without_the_choices(desk):
    desk.use_model()
    listed = {"question": "Colour?", "choices": ["red", "blue"], "answer": "B"}
    apart = {"question": "Colour?", "opa": "red", "opb": "blue", "answer": "B"}
    for record in (listed, apart):
        ((ids, _),) = desk.examples([record])
        assert "Colour?\nA. red\nB. blue" in desk.tokenizer.decode(ids)
    # A prompt that is given whole has no place for the choices.
    whole_prompt = {"prompt": "Colour? Answer:", "completion": "B", "choices": ["red", "blue"]}
    assert "Put the choices into the question" in desk.refusal([whole_prompt])
    assert desk.learned([listed | {"answer": "blue"}]) == [[" blue</s>"]]
    for choices in (["red", "blue"], ["A) red", "B) blue"], {"label": ["A", "B"], "text": ["red", "blue"]}):
        assert desk.learned([listed | {"question": "Colour? A. red B. blue", "choices": choices}]) == [[" B</s>"]]


@pytest.mark.parametrize("task", ["dpo", "reward"])
def test_a_pair_of_identical_answers_is_left_out_and_counted(desk, task):
    use_any_template(desk)
    others = desk.write([{"prompt": "Lit?", "chosen": " No.", "rejected": [" No.", " Yes."]}])
    arguments = desk.argv(f"[{case('identical_pair')},{others}]", task=task, **template("qwen2_5"))
    found = json.loads(ulysft("prepare", "--json", *arguments).out)
    assert found["left_out"] == {"identical pair": 2} and found["train"]["examples"] == 2


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("gemma4") and "training" not in name])
def test_each_gemma_4_turn_ends_at_its_stop_token(desk, name):
    use_any_template(desk)
    usual = chat(1, calls=1)
    asked, call, _, answer = usual["messages"]
    results = {"tool_responses": [{"name": "tide", "response": "Result1"}]}
    for turns in ([asked, call | results, answer], [asked, call | results | answer], [asked, call, answer]):
        learned = [run for runs in desk.learned([usual | {"messages": turns}], **template(name)) for run in runs]
        assert len(learned) == 2 and "Result1" not in "".join(learned)
        assert "Reply3" not in learned[0] and learned[1].endswith("Reply3.<turn|>")
