"""Under task=dpo, only the answers' tokens are scored, after one and the same prompt."""

import pytest

from tests.data.support import EOS, PROSE, stock_template, ulysft
from ulysft.batch import IGNORE

ASKED = [
    {"role": "user", "content": "Lit?"},
    {"role": "assistant", "content": "Which?"},
    {"role": "user", "content": "It."},
]
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": {}}}]}


def said(text, **more):
    return [{"role": "assistant", "content": text, **more}]


def scored(desk, record, **settings):
    examples = desk.examples([record], task="dpo", **settings)
    prompts = {tuple(ids[: next(at for at, one in enumerate(labels) if one != IGNORE)]) for ids, labels in examples}
    assert len(prompts) == 1
    return [desk.runs(labels) for _, labels in examples]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": ASKED, "chosen": said("No."), "rejected": said("Yes.")},
        {"messages": ASKED, "chosen": "No.", "rejected": "Yes."},
        {"chosen": ASKED + said("No."), "rejected": ASKED + said("Yes.")},
        {"prompt": "Lit?", "chosen": ASKED + said("No."), "rejected": said("Yes.")},
        {"context": PROSE * 20, "question": "Lit?", "history": [["A?", "B."]], "chosen": "No.", "rejected": "Yes."},
    ],
)
def test_earlier_answers_of_a_conversation_are_not_scored(desk, record):
    desk.use_model(template=stock_template("qwen2_5"))
    longer = {"rope_type": "yarn", "factor": 4}
    assert scored(desk, record, model__rope=longer) == [["No.<|im_end|>"], ["Yes.<|im_end|>"]]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "Lit?", "chosen": " No.</s>", "rejected": [" Y.", " X."]}, [" No.</s>", " Y.</s>", " X.</s>"]),
        ({"question": "Lit?", "chosen": "No.", "rejected": "Y."}, [" No.</s>", " Y.</s>"]),
        # ":7" is one token, so the other answer is scored from the colon too.
        ({"prompt": "Q:", "chosen": "7", "rejected": "8"}, [":7</s>", ":8</s>"]),
        ({"chosen": "Q? X1", "rejected": "Q? X22"}, ["1</s>", "22</s>"]),
        ({"chosen": "Q? X", "rejected": "Q? X2"}, ["</s>", "2</s>"]),
    ],
)
def test_text_without_a_template(desk, record, expected):
    desk.use_model()
    assert scored(desk, record) == [[one] for one in expected]


def test_token_ids(desk):
    records = [{"prompt": [5, 6], "chosen": [7, EOS], "rejected": [7, 8]}, {"chosen": [5, 6, 7], "rejected": [5, 8, 9]}]
    labels = [labels for _, labels in desk.examples(records, task="dpo")]
    assert labels == [[IGNORE, IGNORE, 7, EOS], [IGNORE, IGNORE, 7, 8], [IGNORE, 6, 7], [IGNORE, 8, 9]]


def test_a_tools_result_within_an_answer_is_not_scored(desk):
    desk.use_model(template=stock_template("qwen2_5"))
    chosen = [CALL, {"role": "tool", "content": "dark"}, *said("No.")]
    (call, answer), rejected = scored(desk, {"prompt": ASKED, "chosen": chosen, "rejected": said("Yes.")})
    assert "look" in call and "dark" not in call and (answer, rejected) == ("No.<|im_end|>", ["Yes.<|im_end|>"])


def test_thinking_is_turned_on_for_both_answers_if_one_has_some(desk):
    opening = "{% if enable_thinking %}Think. {% endif %}"
    template = stock_template("qwen3").replace(
        "enable_thinking is defined and enable_thinking is false", "not enable_thinking"
    )
    desk.use_model(template=opening + template)
    record = {"prompt": ASKED[:1], "chosen": said("No.", reasoning_content="Hm."), "rejected": said("Yes.")}
    assert scored(desk, record) == [
        ["<think>\nHm.\n</think>\n\nNo.<|im_end|>"],
        ["<think>\n\n</think>\n\nYes.<|im_end|>"],
    ]


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        ({"chosen": ASKED + said("No."), "rejected": ASKED[2:] + said("Yes.")}, "first differ at turn 1"),
        (
            {
                "chosen": ASKED + said("No."),
                "rejected": [{"role": "user", "content": "Lit? "}, *ASKED[1:], *said("Y.")],
            },
            "prompts of chosen and rejected differ",
        ),
        (
            {
                "prompt": ASKED[:1],
                "chosen": said("A.", reasoning_content="Hm.") + ASKED[2:] + said("B."),
                "rejected": "C.",
            },
            "data.turns=whole",
        ),
        ({"prompt": "Lit?", "chosen": " No.</s> Yes.", "rejected": " Y."}, "so generation would end"),
        ({"chosen": [5], "rejected": [6]}, "No token after the first"),
    ],
)
def test_what_would_be_scored_wrongly_is_refused(desk, record, problem):
    desk.use_model(template=stock_template("qwen3"))
    refusal = desk.refusal([record], task="dpo")
    assert problem in refusal and ".jsonl:1" in refusal


def test_trimming_cuts_the_prompt_alone(desk):
    record = {"prompt": list(range(10, 40)), "chosen": [3, 4], "rejected": [5, 6, 7]}
    examples = desk.examples([record], task="dpo", seq_len=10, overlong="trim_context")
    assert [ids for ids, _ in examples] == [[36, 37, 38, 39, 3, 4], [36, 37, 38, 39, 5, 6, 7]]
    assert [labels[3:] for _, labels in examples] == [[IGNORE, 3, 4], [IGNORE, 5, 6, 7]]


def test_the_settings_belong_to_the_task(desk):
    record = {"prompt": [2], "chosen": [3], "rejected": [4]}
    assert "task=dpo or task=reward" in desk.refusal([record])
    assert "dpo.beta is set, but the task is reward" in desk.refusal([record], task="reward", dpo__beta=0.5)
    assert "Expected true or false, or 'auto' or 'tree'" in desk.refusal([record], share_context="trees")
    assert "dpo.reference=./nope" in ulysft("steps", *desk.argv([record], task="dpo", dpo__reference="./nope")).err
    rates = [desk.config([record], task="dpo", lora__r=r).schedule(1).peak for r in (0, 8)]
    assert rates == pytest.approx([1e-6, 1e-5])
