"""Sends a run's metrics to W&B and MLflow, each from a process of its own. Read `sender` first."""
