"""A run's settings: their schema, where they are read from, and the DeepSpeed JSON."""

from ulysft.config.loading import load_config, to_yaml
from ulysft.config.schema import Config

__all__ = ["Config", "load_config", "to_yaml"]
