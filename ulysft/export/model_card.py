"""Writes an export's README.md: how the model was trained, and how to load and serve it.

A card may be published, so it names no data source.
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
from ulysft.pretrained.adapter import CONFIG
from ulysft.remote import hub
from ulysft.tasks import BUILT_IN_TASKS

_HERE = "path/to/this/folder"
_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # what its --max-lora-rank takes


def write_model_card(folder: Path, checkpoint: Checkpoint, base: str, *, has_linked_base: bool) -> None:
    """`folder` has all the export's other files. `base` is the pretrained model, with its commit if it has one."""
    adapter = json.loads((folder / CONFIG).read_bytes()) if (folder / CONFIG).is_file() else None
    config = json.loads((checkpoint.path / "model/config.json").read_bytes())
    card = _Card(checkpoint, base, has_linked_base, (folder / "config.json").is_file(), adapter, config)
    sections = [card.front_matter(), card.training(), card.loading(), card.serving()]
    (folder / "README.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8", errors="backslashreplace")


@dataclass(frozen=True)
class _Card:
    checkpoint: Checkpoint
    base: str
    has_linked_base: bool
    has_own_config: bool
    adapter: dict[str, Any] | None  # Its adapter_config.json, unless the export is a whole model.
    config: dict[str, Any]

    @property
    def has_score_head(self) -> bool:
        return self.config["architectures"][0].endswith("ForSequenceClassification")

    @property
    def identity(self) -> dict[str, Any]:
        return self.checkpoint.run["identity"]

    def front_matter(self) -> str:
        metadata: dict[str, Any] = {
            "library_name": "peft" if self.adapter else "transformers",
            "pipeline_tag": "text-classification" if self.has_score_head else "text-generation",
            "tags": ["ulysft"],
        }
        if self.identity["model"]["weights"] and not hub.is_folder(self.base):  # The hub refuses a path here.
            metadata["base_model"] = hub.split(self.base)[0]
        kind = "reward model" if self.has_score_head else "language model"
        title = f"A LoRA adapter for a {kind}" if self.adapter else f"A fine-tuned {kind}"
        return f"---\n{yaml.safe_dump(metadata)}---\n\n# {title}"

    def training(self) -> str:
        run, model, lora = self.checkpoint.run, self.identity["model"], self.identity["lora"]
        data, schedule = self.identity.get("data", {}), self.identity.get("schedule")
        task = data.get("task")
        start = "random weights, with the config of " if model["weights"] is None else ""
        facts = {
            "Started from": start + _code(self.base) + (", with an earlier adapter" if model.get("adapter") else ""),
            "Task": BUILT_IN_TASKS[task].title if task in BUILT_IN_TASKS else task,
            "Method": f"LoRA of rank {lora['r']}" if lora["r"] else "full tuning",
            "Training examples": data.get("examples"),
            "Steps": self.checkpoint.step,
            "Precision": run["dtype"] + (", with the base in 4 bits" if model.get("load_in_4bit") else ""),
        }
        if schedule:
            facts["Steps"] = f"{self.checkpoint.step:,} of {schedule['max_steps']:,}"
            facts["Rows in a step"] = schedule["rows_per_step"]
            facts["Learning rate"] = (
                f"{schedule['peak']:g}, {schedule['decay']}, {schedule['warmup_steps']} warm-up steps"
            )
        if run["extends_rope"]:
            facts["RoPE"] = _code(json.dumps(model.get("rope_parameters")))
        facts["Trainer"] = f"ulysft {__version__}"
        lines = [f"- {name}: {value}" for name, value in facts.items() if value is not None]
        return "## Training\n\n" + "\n".join(lines)

    def loading(self) -> str:
        auto_class = "AutoModelForSequenceClassification" if self.has_score_head else "AutoModelForCausalLM"
        if "text_config" in self.config and not self.has_score_head:
            auto_class = "AutoModelForImageTextToText"
        steps = [f"model = {auto_class}.from_pretrained(folder)"]
        if self.adapter:
            steps = self._loading_an_adapter(auto_class)
        steps.insert(0, "tokenizer = AutoTokenizer.from_pretrained(folder)")
        candidates = ("AutoConfig", auto_class, "AutoTokenizer", "GenerationConfig")
        classes = [name for name in candidates if any(f"{name}.from_pretrained" in step for step in steps)]
        lines = ["from peft import PeftModel"] if self.adapter else []
        lines += [f"from transformers import {', '.join(classes)}", "", f"folder = {_HERE!r}", *steps]
        return "\n\n".join(["## Loading", _block("python", lines), *self._notes_on_loading()])

    def _loading_an_adapter(self, auto_class: str) -> list[str]:
        """This code needs no linked base, so it also works where only the adapter's folder has been copied to."""
        name, revision = hub.split(self.base)
        arguments = [repr(name), *([f"revision={revision!r}"] if revision else [])]
        if self.has_own_config:
            arguments.append("config=AutoConfig.from_pretrained(folder)")
        elif self.has_score_head:
            arguments.append("num_labels=1")
        lines = [f"base = {auto_class}.from_pretrained({', '.join(arguments)})"]
        if self.has_score_head:
            lines.append("base.config.get_text_config().pad_token_id = tokenizer.pad_token_id")
        elif self.has_linked_base:
            lines.append("base.generation_config = GenerationConfig.from_pretrained(folder)")
        if self.checkpoint.run.get("base_vocab_size"):
            lines.append("base.resize_token_embeddings(len(tokenizer))")
        return [*lines, "model = PeftModel.from_pretrained(base, folder)"]

    def _notes_on_loading(self) -> list[str]:
        notes = []
        if self.has_linked_base:
            notes.append(
                "This adapter needs its own config, stop tokens or pad token, which the code above applies. PEFT's "
                "auto classes get them from the folder that `adapter_config.json` names as the base. That folder "
                "is only in the place where the adapter was exported, so elsewhere those classes raise an error."
            )
        if self.identity["model"].get("load_in_4bit"):
            notes.append("The base's weights were in 4-bit NF4 during training, so unquantized ones differ slightly.")
        for option in self.checkpoint.run.get("template_options", ()):
            notes.append(f"It was trained to think with `{option}=True`. Pass that to `apply_chat_template` too.")
        return notes

    def serving(self) -> str:
        paragraphs = self._serving_whole(_HERE)
        if self.adapter:
            if reason := self._why_vllm_needs_a_merge(self.adapter):
                paragraphs = [f"vLLM needs a merge first, because {reason}:"]
            else:
                command = _block("bash", [self._vllm_with_adapter(self.adapter)])
                paragraphs = ["vLLM can serve this adapter without a merge:", command, "Or make a whole model of it:"]
            merge = f"ulysft export path/to/run/checkpoints/step-{self.checkpoint.step} merged --merge"
            paragraphs += [_block("bash", [merge]), *self._serving_whole("merged")]
        return "\n\n".join(["## Serving", *paragraphs])

    def _why_vllm_needs_a_merge(self, adapter: dict[str, Any]) -> str | None:
        if self.has_score_head:
            return "the adapter has a score head"
        if adapter.get("modules_to_save"):
            return "the adapter holds whole modules"
        if adapter.get("trainable_token_indices"):
            return "the adapter holds the trained rows of some tokens"
        if adapter.get("target_parameters"):
            return "the adapter is on routed experts too"
        if self.has_linked_base:
            return "the adapter has its own config or stop tokens"
        return "the adapter's rank is too high" if adapter["r"] > _VLLM_RANKS[-1] else None

    def _vllm_with_adapter(self, adapter: dict[str, Any]) -> str:
        name, revision = hub.split(self.base)
        rank = next(size for size in _VLLM_RANKS if size >= adapter["r"])
        command = ["vllm", "serve", name, *(["--revision", revision] if revision else []), "--tokenizer", _HERE]
        return shlex.join([*command, "--enable-lora", f"--max-lora-rank={rank}", "--lora-modules", f"tuned={_HERE}"])

    def _serving_whole(self, folder: str) -> list[str]:
        if self.has_score_head:
            return ["Serve it with vLLM:", _block("bash", [f"vllm serve {folder} --runner pooling"])]
        convert = f"python convert_hf_to_gguf.py {folder} --outfile model.gguf"
        llama_cpp = [convert, "llama-server --model model.gguf --jinja"]
        with_vllm = ["Serve it with vLLM:", _block("bash", [f"vllm serve {folder}"])]
        return [*with_vllm, "Or with llama.cpp, if that has this type of model:", _block("bash", llama_cpp)]


def _code(text: str) -> str:
    """Markdown shows a name as text, whatever characters it has, between more backticks than it holds."""
    text = text if text.isprintable() else ascii(text)
    return f"{_fence(text, 1)} {text} {_fence(text, 1)}" if "`" in text else f"`{text}`"


def _block(language: str, lines: list[str]) -> str:
    text = "\n".join(lines)
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"


def _fence(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])
