"""Run records for tests that need one without training."""

from dataclasses import replace

from ulysft.checkpoint.records import RunIdentity, RunRecord

IDENTITY = {
    "data": {"content": "abc", "data.streaming": False, "data.turns": "auto"},
    "model": {"weights": "w", "load_in_4bit": False, "adapter": None, "freeze": None, "added_tokens": []},
    "lora": {"r": 0},
    "schedule": {"peak": 1e-3, "max_steps": 8, "warmup_steps": 1, "decay": "cosine", "rows_per_step": 2},
    "optimizer": {"weight_decay": 0.0, "router_aux_loss": 0.0},
}


def identity(**changed_sections):
    return RunIdentity(**{name: values | changed_sections.get(name, {}) for name, values in IDENTITY.items()})


def run_record(**changes):
    values = {
        "identity": identity(),
        "first_format": 2,
        "batch_settings": (None, None),
        "warmup_ratio": 0.03,
        "resume": "auto",
        "layout": (1, 1),
        "template_options": [],
        "base": "/model",
        "base_revision": None,
        "base_vocab_size": None,
        "dtype": "float32",
        "extends_rope": False,
        "changes_config": False,
        "exports_base_keys": True,
    }
    return RunRecord(**values | changes)


def with_changed_run(checkpoint, **changes):
    run = checkpoint.run.model_copy(update=changes)
    return replace(checkpoint, manifest=checkpoint.manifest.model_copy(update={"run": run}))
