"""Describes a run for its folder and its checkpoints."""

import json
from dataclasses import asdict
from typing import Any

from ulysft.checkpoint.format import Checkpoint
from ulysft.checkpoint.records import FORMAT, EvaluationData, ModelIdentity, RunIdentity, RunRecord
from ulysft.config import Config
from ulysft.data import report
from ulysft.export.model_files import export_run_fields
from ulysft.pretrained.model_config import layer_configs
from ulysft.training.run import Run
from ulysft.training.setup import RunSpec

# These are named one by one, because a newer Transformers adds keys, and an older checkpoint must still match.
_ARCHITECTURE_KEYS = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "max_position_embeddings", "tie_word_embeddings", "sliding_window", "rms_norm_eps"),
    "rope_parameters",
)
_OPTIMIZER_SETTINGS = {"adam_betas", "adam_eps", "weight_decay", "max_grad_norm"}


def run_record(run: Run, resumed_from: Checkpoint | None) -> RunRecord:
    """Return the content of run.json."""
    config, spec = run.config, run.spec
    return RunRecord(
        identity=run_identity(spec),
        first_format=1 if config.began_in_format_1 else FORMAT,
        batch_settings=batch_settings(config),
        warmup_ratio=config.train.warmup_ratio,
        resume=config.train.resume,
        commits=spec.commits,
        streamed_files=spec.streamed_file_versions,
        limits=early_end_settings(config),
        evaluation=_evaluation_data(spec, resumed_from),
        layout=(run.plan.data_parallel, run.plan.sequence_parallel),
        template_options=report.template_options(spec.corpus),
        **export_run_fields(config, spec.pretrained, run.setup.dtype),
    )


def run_identity(spec: RunSpec) -> RunIdentity:
    """Collect everything that decides the result of a run. It holds no path, so that files may move."""
    config, task = spec.config, spec.task
    task_name = config.task.rpartition(":")[2]  # For a task of the user's, this is its class without its file.
    sections: dict[str, Any] = {
        "data": {"data.weights": None} | spec.corpus.fingerprint | {"task": task_name},
        "model": model_identity(spec),
        "lora": config.lora.model_dump(mode="json") if config.lora.r else {"r": 0},
        "schedule": asdict(spec.schedule) | {"rows_per_step": spec.plan.rows_per_step},
        "optimizer": config.train.model_dump(mode="json", include=_OPTIMIZER_SETTINGS)
        | {"router_aux_loss": spec.router_aux_loss},
    }
    sections |= task.settings_for_identity(config)
    if task.settings_section and task.reference_setting:  # The reference model counts by its weights, not by its name.
        sections[task.settings_section][task.reference_setting.rpartition(".")[2]] = spec.reference_weights_digest
    if config.began_in_format_1:
        sections["full_digests"] = spec.full_digests
    return RunIdentity(**sections)


def model_identity(spec: RunSpec) -> ModelIdentity:
    settings = spec.config.model
    first_layer = layer_configs(spec.pretrained.text_config)[0]
    values = {
        "weights": spec.base_weights_digest,
        "load_in_4bit": settings.load_in_4bit,
        "config": json.dumps(settings.config, sort_keys=True),
        "adapter": spec.adapter_weights_digest,
        "freeze": settings.freeze,
        "added_tokens": spec.pretrained.added_token_ids,
    }
    if settings.load_in_4bit:
        values["quantize_experts"] = settings.quantize_experts
    return ModelIdentity.model_validate(values | {key: getattr(first_layer, key, None) for key in _ARCHITECTURE_KEYS})


def batch_settings(config: Config) -> tuple[int | None, int | None]:
    return config.train.grad_accum, config.train.global_batch_size


def early_end_settings(config: Config) -> list[Any]:
    """Return the settings that can end a run before its last step: its patience, and its passes over a stream."""
    train = config.train
    watched_metric = train.keep_best if train.patience else None
    stream_epochs = train.epochs if config.data.streaming else False
    return [train.patience, watched_metric, stream_epochs]


def _evaluation_data(spec: RunSpec, resumed_from: Checkpoint | None) -> EvaluationData:
    before = resumed_from.run.evaluation if resumed_from else None

    def entry(digest: str | None, earlier: EvaluationData | None) -> dict[str, Any]:
        if resumed_from is None or before is None:
            return {"data": digest, "since": 0}
        is_unchanged = earlier is not None and earlier.data == digest
        return {"data": digest, "since": earlier.since if earlier and is_unchanged else resumed_from.step + 1}

    values = entry(spec.eval_data_digest, before)
    sets = spec.corpus.evaluation_sets
    if sets and sets.names:
        values["sets"] = {
            name: entry(sets.digest(name), before.sets.get(name) if before else None) for name in sets.names
        }
    return EvaluationData.model_validate(values)
