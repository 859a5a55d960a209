"""The prompts of online training: how records are read, and what `steps` and `plan` make of them."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data import templates
from tests.data.support import BOS, Desk, answered, ulysft
from tests.support.published import save_config
from ulysft.data.chat.adapters.messages import without_final_answer

ONLINE = {"task": "grpo", "grpo__reward": "rewards.py:reward", "sampling__max_new_tokens": 20}
SYSTEM, QUESTION = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Is it lit?"}
ANSWER = {"role": "assistant", "content": "No."}


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


def prompt_ids(desk, data, **settings):
    return [ids[:-1] for ids, _ in desk.examples(data, **ONLINE | settings)]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3", "gemma3", "gptoss", "deepseekv3"])
def test_a_chats_prompt_is_what_the_template_gives_for_generation(desk, name):
    templates.use_any_template(desk)
    history = [QUESTION, ANSWER, {"role": "user", "content": "Why?"}]
    cases = [
        ({"prompt": [QUESTION], "answer": "No."}, [QUESTION]),
        ({"prompt": history}, history),
        ({"messages": [SYSTEM, QUESTION, ANSWER]}, [SYSTEM, QUESTION]),
        ({"system": "Be brief.", "question": "Is it lit?", "answer": "No."}, [SYSTEM, QUESTION]),
        ({"context": "It is dark.", "question": "Why?"}, [{"role": "user", "content": "It is dark.\n\nWhy?"}]),
    ]
    found = prompt_ids(desk, [record for record, _ in cases], **templates.template(name))
    rendered = [templates.render(desk, name, messages, prompt=True) for _, messages in cases]
    assert found == [desk.tokenizer.encode(text, add_special_tokens=False) for text in rendered]


def test_tools_and_template_options_reach_the_prompt_and_the_turns_end_stops_sampling(desk):
    templates.use_any_template(desk)
    record = {"prompt": [QUESTION], "tools": templates.TOOLS, "chat_template_kwargs": {"enable_thinking": False}}
    expected = templates.render(desk, "qwen3", [QUESTION], prompt=True, tools=templates.TOOLS, enable_thinking=False)
    assert desk.tokenizer.decode(prompt_ids(desk, [record], **templates.template("qwen3"))[0]) == expected
    stop_ids = desk.corpus([record], **ONLINE, **templates.template("qwen3")).stop_token_ids
    assert desk.tokenizer.decode(stop_ids) == "<|im_end|>"


def test_text_and_token_ids_are_used_as_they_are(desk):
    desk.use_model()
    records = [{"prompt": "The keeper ro"}, {"input_ids": [5, 6, 7]}, answered([8, 9], [10, 11])]
    text_ids = desk.tokenizer.encode("The keeper ro")
    assert prompt_ids(desk, records) == [text_ids, [5, 6, 7], [8, 9]] and text_ids[0] == BOS


def test_every_field_is_kept_for_the_reward_function_and_none_is_called_unused(desk):
    desk.use_model()
    record = {"prompt": "The lamp", "answer": "7", "tests": ["x" * 500, "y"], "meta": {"level": 2}}
    pq.write_table(pa.Table.from_pylist([record]), table := desk.folder / "prompts.parquet")
    for data in ([record], str(table)):
        assert desk.corpus(data, **ONLINE).training.cache.records.fields_of(0) == record
        assert "warning" not in ulysft("inspect", *desk.argv(data, **ONLINE)).err
    fingerprints = [desk.corpus([record | {"answer": answer}], **ONLINE).fingerprint for answer in "78"]
    assert fingerprints[0]["content"] != fingerprints[1]["content"]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": ""}, "The prompt is empty"),
        ({"prompt": [SYSTEM]}, "The prompt is empty"),
        ({"prompt": [QUESTION, ANSWER]}, "ends with the assistant's turn"),
        ({"question": "Which?", "choices": ["red", "green"]}, "the model would not see them"),
        ({"prompt": "What is this?", "image": "a.png"}, "holds media"),
        ({"problem": "1 + 1", "solution": "2"}, "data.columns.question=problem"),
    ],
)
def test_a_record_that_gives_no_usable_prompt_is_refused(desk, record, expected):
    templates.use_any_template(desk)
    assert expected in desk.refusal([record], **ONLINE, **templates.template("qwen2_5"))


def test_the_reward_function_does_not_get_a_conversations_answer_as_part_of_its_prompt():
    assert without_final_answer([QUESTION, ANSWER, QUESTION, ANSWER]) == [QUESTION, ANSWER, QUESTION]
    assert without_final_answer([{"from": "human"}, {"from": "gpt"}]) == [{"from": "human"}]


def test_a_prompt_must_leave_room_for_the_sampled_tokens(desk):
    records = [{"input_ids": [5] * 30}, {"input_ids": [6] * 31}]
    refusal = desk.refusal(records, **ONLINE, seq_len=50)
    assert ":2: The example has 51 tokens" in refusal and "includes sampling.max_new_tokens=20" in refusal
    assert [len(ids) for ids in prompt_ids(desk, records, seq_len=50, overlong="drop")] == [30]
    assert [len(ids) for ids in prompt_ids(desk, records, seq_len=50, overlong="trim_context")] == [30, 30]
    assert "more than the model supports" in desk.refusal([{"input_ids": [5] * 493}], **ONLINE)


def test_a_step_is_counted_in_prompts_and_a_row_holds_a_whole_group(desk):
    records = [{"input_ids": [5 + number] * (10 + number)} for number in range(10)]
    counted = json.loads(ulysft("steps", "--json", *desk.argv(records, **ONLINE, train__global_batch_size=4)).out)
    assert (counted["rows"], counted["max_steps"], counted["seq_len"]) == (10, 3, 18 + 8 * 21)


def test_the_plan_counts_the_sampler_the_starting_weights_and_the_files(desk):
    desk.model = desk.folder / "llama"
    save_config("meta-llama/Llama-3.1-8B-Instruct", desk.model)
    records = [{"input_ids": [5 + number] * 2000} for number in range(16)]

    def plan(**settings):
        argv = desk.argv(records, **ONLINE, memory__keep_activations=False, **settings)
        outcome = ulysft("plan", "--json", "--gpus-per-node=8", "ds_config=zero3_no_offload", *argv)
        assert outcome.status == 0, outcome.err
        return json.loads(outcome.out)

    in_job, on_server = plan(), plan(sampling__server="http://localhost:1", grpo__beta=0.1)
    parameters = in_job["parameters"]
    assert 2 * parameters < in_job["device"]["sampler"] < 3 * parameters and "sampler" not in on_server["device"]
    assert on_server["host"]["starting weights"] == 4 * parameters and "starting weights" not in in_job["host"]
    assert 0 < on_server["step"]["the reference model"] < on_server["step_seconds"] / 2
    assert in_job["task_disk_bytes"]["the published policies"] == (2 * 2 + 4) * parameters
    assert in_job["task_disk_bytes"]["the saved rollouts"] == pytest.approx(16 * 8 * 2000 * 8, rel=0.1)
