from tests.data.support import desk
from tests.support.s3 import bucket

__all__ = ["bucket", "desk"]
