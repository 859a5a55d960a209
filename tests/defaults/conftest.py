import pytest

from tests.data.support import desk
from tests.defaults.support import Workshop
from tests.support.s3 import bucket

__all__ = ["bucket", "desk"]


@pytest.fixture
def shop(tmp_path):
    return Workshop(tmp_path)
