"""Which answers count as right. A simulated model writes given tokens, since no real one can be made to."""

import pytest

from tests.needle.support import build
from ulysft.needle.scoring import answer_questions


@pytest.fixture(scope="module")
def asked_for_lisbon(tiny):
    (document,), vocabulary = build(tiny, depths="0.5")
    (question,) = document.questions
    value_ids = [vocabulary.backend.token_to_id(token) for token in ("L", "is", "bon")]
    question = question._replace(needle=question.needle._replace(value="Lisbon"), value_ids=value_ids)
    return document._replace(questions=[question]), vocabulary


@pytest.mark.parametrize(
    ("tokens", "predicted", "correct", "passes"),
    [
        (["L", "is", "bon", '".'], 'Lisbon".', True, 1),
        (["L", "is", "bon", "<|im_end|>"], "Lisbon<|im_end|>", True, 1),
        (["L", "is", "bon", "2"], "Lisbon2", False, 1),
        (["L", "is", "bon", "ne"], "Lisbonne", False, 1),
        (["L", "is", '".'], 'Lis".', False, 1),
        (["Paris"], "Paris", False, 1),
        (["Li", "s", "bon", '".'], 'Lisbon".', True, 2),
        (["L", "is", "b", "o", "n", '".'], 'Lisbon".', True, 3),
        (["l", "is", "bon", '"'], 'lisbon"', True, 2),
        (["Li", "ma"], "Lima", False, 2),
        (["\u0120**", "L", "is", "bon", "**"], "**Lisbon**", True, 2),
        (['\u0120"', "Paris"], '"Paris', False, 2),
        (["*"] * 20, "*****", False, 5),
    ],
)
def test_an_answer_is_judged_by_its_text(asked_for_lisbon, tokens, predicted, correct, passes):
    document, vocabulary = asked_for_lisbon
    written = [vocabulary.backend.token_to_id(token) for token in tokens]
    calls = []

    def predict(documents):
        """After a token that the model would not have written, its predictions are those that would mislead most."""
        given = documents[0].questions[0].value_ids
        calls.append(given)
        misleading = [*given, vocabulary.backend.token_to_id('"')]
        return [[[written[at] if given[:at] == written[:at] else token for at, token in enumerate(misleading)]]]

    (answer,) = answer_questions([document], vocabulary, predict)
    assert (answer.predicted, answer.correct, len(calls)) == (predicted, correct, passes)
