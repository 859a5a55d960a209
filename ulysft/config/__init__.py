"""A run's settings: their schema, loading and validation, and the DeepSpeed JSON. Read `schema` first.

Nothing here imports torch, so that settings are checked and steps are counted quickly.
"""

from ulysft.config.loading import load_config, to_yaml
from ulysft.config.schema import Config

__all__ = ["Config", "load_config", "to_yaml"]
