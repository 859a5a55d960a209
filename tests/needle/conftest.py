import pytest

from tests.needle.support import INSTRUCT, save_stand_in


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny model with SmolLM2's tokenizer and chat template."""
    return save_stand_in(tmp_path_factory.mktemp("tiny") / "tiny", INSTRUCT)
