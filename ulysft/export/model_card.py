"""Writes an export's README.md, which says how the model was trained, and how to load and serve it.

A model card may be published, so it names no data source.
"""

import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ulysft import __version__
from ulysft.checkpoint.format import Checkpoint
from ulysft.checkpoint.records import RunIdentity
from ulysft.export.transformers4 import has_score_head
from ulysft.pretrained.adapter import ADAPTER_CONFIG_FILE
from ulysft.remote import hub
from ulysft.tasks import BUILT_IN_TASKS
from ulysft.tasks.base import ScoreHead
from ulysft.units import format_count

_THIS_FOLDER = "path/to/this/folder"
_VLLM_MAX_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # The values that its --max-lora-rank accepts.


def write_model_card(folder: Path, checkpoint: Checkpoint, base: str, *, has_linked_base: bool) -> None:
    """Write README.md in `folder`, which must have all the export's other files.

    `base` is the pretrained model, with its commit if it has one.
    """
    card = _ModelCard(
        checkpoint=checkpoint,
        base=base,
        has_linked_base=has_linked_base,
        has_config_file=(folder / "config.json").is_file(),
        adapter_config=json.loads((folder / ADAPTER_CONFIG_FILE).read_bytes())
        if (folder / ADAPTER_CONFIG_FILE).is_file()
        else None,
        config_json=json.loads((checkpoint.path / "model/config.json").read_bytes()),
    )
    sections = [card.header(), card.training_section(), card.loading_section(), card.serving_section()]
    (folder / "README.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8", errors="backslashreplace")


@dataclass(frozen=True)
class _ModelCard:
    """What is known about an export. Each public method returns one part of its model card, in Markdown."""

    checkpoint: Checkpoint
    base: str
    has_linked_base: bool
    has_config_file: bool  # An adapter has a config.json only if its run changed the base's config.
    adapter_config: dict[str, Any] | None  # This is None if the export is a full model.
    config_json: dict[str, Any]

    @property
    def _has_score_head(self) -> bool:
        return has_score_head(self.config_json)

    @property
    def _identity(self) -> RunIdentity:
        return self.checkpoint.run.identity

    def header(self) -> str:
        """Return the YAML metadata that the hub reads, and the title."""
        metadata: dict[str, Any] = {
            "library_name": "peft" if self.adapter_config else "transformers",
            "pipeline_tag": "text-classification" if self._has_score_head else "text-generation",
            "tags": ["ulysft"],
        }
        if self._identity.model.weights and not hub.is_folder(self.base):  # The hub refuses a path here.
            metadata["base_model"] = hub.split_revision(self.base)[0]
        kind = "a language model"
        if self._has_score_head:
            labels = tuple(self.config_json.get("id2label", {}).values())
            kind = ScoreHead(labels, self.config_json.get("problem_type")).description
        title = f"A LoRA adapter for {kind}" if self.adapter_config else f"A fine-tuned {kind.removeprefix('a ')}"
        return f"---\n{yaml.safe_dump(metadata)}---\n\n# {title}"

    def training_section(self) -> str:
        run, identity = self.checkpoint.run, self._identity
        schedule = identity.schedule
        warmup = format_count(schedule.warmup_steps, "warm-up step")
        facts = {
            "Started from": self._describe_starting_model(),
            "Task": _task_title(identity.data.get("task")),
            "Method": f"LoRA of rank {identity.lora.r}" if identity.lora.r else "full fine-tuning",
            "Training examples": self._describe_examples(),
            "Steps": f"{self.checkpoint.step:,} of {schedule.max_steps:,}",
            "Precision": f"{run.dtype}, with a 4-bit base model" if identity.model.load_in_4bit else run.dtype,
            "Global batch size": format_count(schedule.rows_per_step, "row"),
            "Learning rate": f"{schedule.peak:g}, on a {schedule.decay} schedule with {warmup}",
        }
        if run.extends_rope:
            facts["RoPE"] = _inline_code(json.dumps(identity.model.rope_parameters))
        facts["Trainer"] = f"ulysft {__version__}"
        lines = [f"- {name}: {value}" for name, value in facts.items() if value is not None]
        return "## Training\n\n" + "\n".join(lines)

    def _describe_examples(self) -> str | None:
        """Return the number of training examples, which a run on a stream does not know."""
        data = self._identity.data
        if data.get("examples") is None:
            return None
        task = BUILT_IN_TASKS.get(data.get("task", ""))
        is_paired = task is not None and task.paired
        return f"{data['examples']:,}" + (", counting each chosen and each rejected answer" if is_paired else "")

    def _describe_starting_model(self) -> str:
        model = self._identity.model
        description = _inline_code(self.base)
        if model.weights is None:
            description = f"random weights, with the config of {description}"
        if model.adapter:
            description += ", with a LoRA adapter from an earlier run"
        return description

    def loading_section(self) -> str:
        auto_class = self._auto_class()
        statements = ["tokenizer = AutoTokenizer.from_pretrained(folder)"]
        if self.adapter_config:
            statements += self._adapter_loading_statements(auto_class)
        else:
            statements.append(f"model = {auto_class}.from_pretrained(folder)")

        code = "\n".join(statements)
        known_classes = ("AutoConfig", auto_class, "AutoTokenizer", "GenerationConfig")
        used_classes = [name for name in known_classes if f"{name}.from_pretrained" in code]
        imports = ["from peft import PeftModel"] if self.adapter_config else []
        imports.append(f"from transformers import {', '.join(used_classes)}")
        example = _code_block("python", [*imports, "", f"folder = {_THIS_FOLDER!r}", code])
        return "\n\n".join(["## Loading", example, *self._loading_notes()])

    def _auto_class(self) -> str:
        if self._has_score_head:
            return "AutoModelForSequenceClassification"
        if "text_config" in self.config_json:
            return "AutoModelForImageTextToText"
        return "AutoModelForCausalLM"

    def _adapter_loading_statements(self, auto_class: str) -> list[str]:
        """Return code that needs no linked base, so that it works where only the adapter's folder was copied."""
        base_name, revision = hub.split_revision(self.base)
        arguments = [repr(base_name)]
        if revision:
            arguments.append(f"revision={revision!r}")
        if self.has_config_file:
            arguments.append("config=AutoConfig.from_pretrained(folder)")
        elif self._has_score_head and len(id2label := self.config_json.get("id2label", {})) > 1:
            arguments.append(f"id2label={ {int(index): label for index, label in id2label.items()} }")
        elif self._has_score_head:
            arguments.append("num_labels=1")

        statements = [f"base = {auto_class}.from_pretrained({', '.join(arguments)})"]
        if self._has_score_head:
            statements.append("base.config.get_text_config().pad_token_id = tokenizer.pad_token_id")
        elif self.has_linked_base:
            statements.append("base.generation_config = GenerationConfig.from_pretrained(folder)")
        if self.checkpoint.run.base_vocab_size:
            statements.append("base.resize_token_embeddings(len(tokenizer))")
        return [*statements, "model = PeftModel.from_pretrained(base, folder)"]

    def _loading_notes(self) -> list[str]:
        notes = []
        if self.has_linked_base:
            notes.append(
                "This adapter needs a different config, stop tokens or pad token than its base model has, and the "
                "code above applies them. PEFT's `AutoPeftModel` classes read them from the folder that "
                "`adapter_config.json` names as the base model. That folder exists only where the adapter was "
                "exported. Anywhere else those classes raise an error, so use the code above."
            )
        if self._identity.model.load_in_4bit:
            notes.append(
                "The base model was quantized to 4-bit NF4 during training. "
                "With an unquantized base model, the outputs differ slightly."
            )
        for option in self.checkpoint.run.template_options:
            notes.append(
                f"The model was trained to think, with the chat template's option `{option}=True`. "
                "Pass the same option to `apply_chat_template`."
            )
        return notes

    def serving_section(self) -> str:
        if self.adapter_config:
            paragraphs = self._adapter_serving_paragraphs(self.adapter_config)
        else:
            paragraphs = self._full_model_serving_paragraphs(_THIS_FOLDER)
        return "\n\n".join(["## Serving", *paragraphs])

    def _adapter_serving_paragraphs(self, adapter_config: dict[str, Any]) -> list[str]:
        if reason := self._why_vllm_needs_a_merge(adapter_config):
            paragraphs = [
                f"vLLM cannot serve this adapter directly, because {reason}. Merge it into the base model first:"
            ]
        else:
            command = _code_block("bash", [self._vllm_adapter_command(adapter_config)])
            paragraphs = [
                "vLLM can serve this adapter directly:",
                command,
                "Alternatively, merge the adapter into the base model:",
            ]
        merge_command = f"ulysft export path/to/run/checkpoints/step-{self.checkpoint.step} merged --merge"
        return [*paragraphs, _code_block("bash", [merge_command]), *self._full_model_serving_paragraphs("merged")]

    def _why_vllm_needs_a_merge(self, adapter_config: dict[str, Any]) -> str | None:
        if self._has_score_head:
            return "the adapter has a score head"
        if adapter_config.get("modules_to_save"):
            return "the adapter includes fully trained modules"
        if adapter_config.get("trainable_token_indices"):
            return "the adapter includes trained token embeddings"
        if adapter_config.get("target_parameters"):
            return "the adapter also covers the routed experts"
        if self.has_linked_base:
            return "the adapter changes the config or the stop tokens"
        if adapter_config["r"] > max(_VLLM_MAX_LORA_RANKS):
            return "the adapter's rank is too high"
        return None

    def _vllm_adapter_command(self, adapter_config: dict[str, Any]) -> str:
        base_name, revision = hub.split_revision(self.base)
        max_rank = min(rank for rank in _VLLM_MAX_LORA_RANKS if rank >= adapter_config["r"])
        command = ["vllm", "serve", base_name]
        if revision:
            command += ["--revision", revision]
        command += ["--tokenizer", _THIS_FOLDER]
        command += ["--enable-lora", f"--max-lora-rank={max_rank}", "--lora-modules", f"tuned={_THIS_FOLDER}"]
        return shlex.join(command)

    def _full_model_serving_paragraphs(self, folder: str) -> list[str]:
        if self._has_score_head:
            return ["Serve the model with vLLM:", _code_block("bash", [f"vllm serve {folder} --runner pooling"])]
        llama_cpp_commands = [
            f"python convert_hf_to_gguf.py {folder} --outfile model.gguf --outtype f32",
            "llama-server --model model.gguf --jinja",
        ]
        return [
            "Serve the model with vLLM:",
            _code_block("bash", [f"vllm serve {folder}"]),
            "If llama.cpp supports this architecture, you can also convert the model to GGUF and serve it there:",
            _code_block("bash", llama_cpp_commands),
        ]


def _task_title(stored_name: str | None) -> str | None:
    """Describe the task that a checkpoint names. A user's task is shown by name, as importing it would run its code."""
    if stored_name is None:
        return None
    if stored_name in BUILT_IN_TASKS:
        return BUILT_IN_TASKS[stored_name].title
    return _inline_code(stored_name)


def _inline_code(text: str) -> str:
    """Return Markdown that shows `text` literally, whatever characters it has."""
    if not text.isprintable():
        text = ascii(text)
    if "`" not in text:
        return f"`{text}`"
    fence = _backtick_fence(text, min_length=1)
    return f"{fence} {text} {fence}"


def _code_block(language: str, lines: list[str]) -> str:
    text = "\n".join(lines)
    fence = _backtick_fence(text, min_length=3)
    return f"{fence}{language}\n{text}\n{fence}"


def _backtick_fence(text: str, min_length: int) -> str:
    """Return more backticks than `text` has in a row, so that nothing in it can close the fence."""
    longest_in_text = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(min_length, longest_in_text + 1)
