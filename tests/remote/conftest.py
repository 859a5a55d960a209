from tests.data.support import desk

__all__ = ["desk"]
