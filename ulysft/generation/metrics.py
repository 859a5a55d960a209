"""How near a generated answer is to the expected one."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from ulysft.tasks.base import Result

# Chinese, Japanese and Thai put no spaces between words, so there each character counts as one.
_UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]")


def exact_match(generated: str, expected: str) -> bool:
    return generated.strip() == expected.strip()


def token_f1(generated: str, expected: str) -> float:
    """Return the F1 score of the words, ignoring their case, their order and the punctuation around them."""
    generated_words, expected_words = _words(generated), _words(expected)
    if not generated_words or not expected_words:
        return float(exact_match(generated, expected))
    return 2 * (generated_words & expected_words).total() / (generated_words.total() + expected_words.total())


def summarize(results: Sequence[Result]) -> dict[str, float]:
    return {key: fmean(result[key] for result in results) for key in ("exact_match", "token_f1")}


def _words(text: str) -> Counter[str]:
    punctuation = "".join({char for char in text if unicodedata.category(char).startswith("P")})
    words = (word.strip(punctuation) for word in _UNSPACED.sub(r" \g<0> ", text.casefold()).split())
    return Counter(filter(None, words))
