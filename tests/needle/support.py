"""Builds the documents of a grid without launching a rank."""

from transformers import AutoTokenizer

from tests.support.tiny import tiny_model
from ulysft import load_config
from ulysft.data.tokenization.vocabulary import Vocabulary
from ulysft.needle.documents import DocumentBuilder
from ulysft.needle.grid import parse_grid
from ulysft.pretrained.model_config import Pretrained

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def save_stand_in(folder, tokenizer_name, **changes):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    tokenizer.save_pretrained(folder)
    return tiny_model(folder, vocab_size=len(tokenizer), **changes)


def make_grid(**options):
    defaults = {"lengths": "1024", "depths": "5", "kinds": "single", "repeats": 1, "seed": 0, "haystack": None}
    return parse_grid(**defaults | options)


def build(model, *settings, **options):
    """Return the documents of the grid's longest length, and the model's vocabulary."""
    config = load_config(None, [f"model.name={model}", *settings])
    vocabulary = Vocabulary(config.model, Pretrained.read(config.model))
    grid = make_grid(**options)
    return DocumentBuilder(grid, config, vocabulary).build(grid.lengths[-1]), vocabulary


def prompt_ids(document, question):
    return [*document.shared_ids.tolist(), *question.branch_ids]


def document_text(document, vocabulary):
    """Cut the document out of a prompt in SmolLM2's chat template."""
    text = vocabulary.decode(prompt_ids(document, document.questions[0]))
    return text.partition("<|im_start|>user\n")[2].rpartition("\n\n")[0]
