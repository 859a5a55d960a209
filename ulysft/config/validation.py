"""Settings that contradict each other. What needs a file, a device or Transformers is judged where that is opened."""

from ulysft.config.schema import FIELDS, Config
from ulysft.errors import UserError, suggest


def check_settings(config: Config) -> None:
    """For every command, as the settings are loaded."""
    data, model, lora = config.data, config.model, config.lora
    _check_reading(config)
    if data.stride is not None and not config.get_task().cuts_documents:
        raise UserError("data.stride applies to task=pretrain only.", "Set that, or remove data.stride.")
    if data.stride and data.seq_len and data.stride > data.seq_len:
        problem = f"data.stride={data.stride} is more than data.seq_len={data.seq_len} and would skip tokens."
        raise UserError(problem, "Lower it.")
    if data.prompt_marker is not None and data.marker in (None, data.prompt_marker):
        problem = "data.prompt_marker ends an answer that data.marker begins."
        raise UserError(problem, "Set data.marker, to another text.")
    if data.eval is not None and data.eval_fraction > 0:
        raise UserError("Both data.eval and data.eval_fraction are set.", "Keep one of them.")
    if not config.get_task().has_reference and (changed := config.dpo.model_dump(exclude_defaults=True)):
        key = f"dpo.{next(iter(changed))}"
        raise UserError(f"{key} is set, but the task is {config.task}.", f"Set task=dpo, or remove {key}.")
    if lora.model_fields_set and "r" not in lora.model_fields_set and not model.adapter:
        problem = f"lora.{min(lora.model_fields_set)} is set, but lora.r is not, so every weight would be tuned."
        raise UserError(problem, "Set lora.r to the adapter's rank, such as 16. For full tuning, set lora.r=0.")
    if model.load_in_4bit and not (lora.r or model.adapter):
        hint = "Set lora.r (16, say), or model.load_in_4bit=false."
        raise UserError("4-bit weights cannot be trained themselves.", hint)
    if model.init == "random" and (lora.r or model.adapter):
        hint = "Remove lora.r and model.adapter, or set model.init=pretrained."
        raise UserError("An adapter for random weights could never be loaded again.", hint)
    if lora.r:
        lora.target_pattern()
    if model.freeze and (lora.r or model.adapter):
        hint = "Remove it, and choose the layers with lora.target_modules."
        raise UserError("model.freeze is for full tuning: under LoRA the model's own weights are frozen.", hint)
    if model.freeze and model.init == "random":
        raise UserError("model.freeze would keep weights at random.", "Remove it, or set model.init=pretrained.")


def require_inputs(config: Config, *, eval_only: bool = False) -> None:
    """For what reads the data, or queues a job that will. A program may have made its `Config` without loading it."""
    config.model.adapter or config.model.required_name()
    if not config.data.train and not (eval_only and config.data.eval):
        key = "data.eval" if eval_only else "data.train"
        raise UserError("No data is given.", f"Set {key} to a file, a glob, a folder, a URL or a hub id.")
    _check_reading(config)
    figures = ["loss", *config.get_task().eval_metrics]
    if not eval_only and (figure := config.train.keep_best) not in (None, *figures):
        problem = f"train.keep_best={figure} is no figure of task={config.task}.{suggest(str(figure), figures)}"
        raise UserError(problem, f"Give one of {', '.join(figures)}.")


def _check_reading(config: Config) -> None:
    data = config.data
    if data.seq_len is None and (data.streaming or config.get_task().cuts_documents):
        raise UserError("Pretraining and streaming need the row length beforehand.", "Set data.seq_len.")
    if data.weights is not None and data.streaming:
        hint = "Set data.streaming=false, or name a source in data.train once for each pass."
        raise UserError("data.weights needs each source's rows counted, and a stream's are not.", hint)
    if data.weights is not None and data.train and len(data.weights) != len(sources := data.sources("train")):
        problem = f"data.weights has {len(data.weights)} entries, and data.train has {len(sources)}."
        raise UserError(problem, "Give a weight for each entry of data.train; a glob or a folder is one.")
    if data.streaming and data.eval_fraction:
        problem = "data.eval_fraction needs a first pass, which data.streaming has not."
        raise UserError(problem, "Set data.eval instead.")
    if data.repeated_turns == "once" and (config.get_task().paired or config.get_task().cuts_documents):
        raise UserError(f"data.repeated_turns=once does not apply to task={config.task}.", "Remove it.")
    if data.repeated_turns == "once" and data.share_context != "tree":
        problem = "data.repeated_turns=once needs the records' tree to find what they repeat."
        raise UserError(problem, "Set data.share_context=tree.")
    for ours in data.columns.keys() - set(FIELDS):
        hint = f"Write data.columns.OURS=THEIRS, where OURS is one of: {', '.join(FIELDS)}."
        raise UserError(f"data.columns.{ours} is not one of our fields.{suggest(ours, FIELDS)}", hint)
