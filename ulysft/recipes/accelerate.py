"""Translates the arguments of `accelerate launch` in a TRL recipe, and the Accelerate config that the recipe names."""

import math

from pydantic import PositiveInt

from ulysft.config.yaml_file import read_plain_yaml
from ulysft.errors import UserError
from ulysft.recipes.ds_json import bundled_json, translate_ds_json
from ulysft.recipes.translation import RecipeSection, find_file

# TRL comes with these configs. Each maps to its ZeRO stage, if it has one, and its number of processes.
_TRL_CONFIGS = {
    **{f"zero{stage}": (stage, 8) for stage in (1, 2, 3)},
    **dict.fromkeys(("fsdp1", "fsdp2", "multi_gpu"), (None, 8)),
    "single_gpu": (None, 1),
}
# The GPUs of each of these groups work on the same examples, as those of one of our sequence-parallel groups do.
_GROUP_SIZES = ("sp_size", "cp_size", "tp_size")


def translate_launch(recipe: RecipeSection) -> None:
    """Translate DeepSpeed's keys, the parallelism and the number of processes. Call this after the batch sizes."""
    launch = _read_accelerate_config(recipe)
    _translate_deepspeed_plugin(launch.subsection("deepspeed_config"))
    _translate_parallelism(recipe if recipe.has("parallelism_config") else launch)
    translate_ds_json(recipe, "deepspeed")
    _translate_process_count(recipe if recipe.has("num_processes") else launch)

    # The config has dozens of other keys, which are reported together.
    for section in recipe.translation.sections:
        if section.prefix.startswith(launch.prefix):
            section.read_names.update(section.values)
    if launch.values:
        reason = (
            "Only its DeepSpeed keys, parallelism and number of processes are used. ulysft starts the ranks itself."
        )
        recipe.leave_out("accelerate_config", reason)


def _translate_parallelism(section: RecipeSection) -> None:
    parallelism = section.subsection("parallelism_config")
    names = [parallelism.spelling(name, f"parallelism_config_{name}") for name in _GROUP_SIZES]
    group_size = math.prod(parallelism.get(name, PositiveInt, 1) for name in names)
    if group_size > 1:
        section.translate("parallelism_config", "train.sequence_parallel", group_size)
    # With `auto`, long rows would be shared by several GPUs, and a step would have fewer rows than in TRL.
    section.translation.set_default("train.sequence_parallel", 1)


def _translate_process_count(section: RecipeSection) -> None:
    """Fix the rows of a step at the recipe's number, so that any number of GPUs gives the same steps."""
    settings = section.translation.settings
    process_count = section.get("num_processes", PositiveInt)
    group_size = settings["train.sequence_parallel"]
    if not process_count or "train.global_batch_size" in settings:
        section.leave_out("num_processes", "The DeepSpeed JSON sets the global batch size.")
    elif not isinstance(group_size, int) or process_count % group_size:
        reason = f"It is not a multiple of the {group_size} GPUs that share an example."
        section.refuse("num_processes", reason, "Change it, or change parallelism_config.")
    else:
        rows_per_group = settings.get("train.micro_batch_size", 1) * settings.pop("train.grad_accum", 1)
        section.translate("num_processes", "train.global_batch_size", rows_per_group * process_count // group_size)


def _read_accelerate_config(recipe: RecipeSection) -> RecipeSection:
    """Return the config that `accelerate_config` names. It is empty if there is none."""
    key = "accelerate_config"
    name = recipe.get(key, str)
    values = {}
    if name and (path := find_file(name, recipe.translation.path)):
        try:
            values = read_plain_yaml(path)
        except UserError as error:
            recipe.refuse(key, error.problem, error.hint)
    elif name in _TRL_CONFIGS:
        stage, process_count = _TRL_CONFIGS[name]
        values = {"num_processes": process_count} | ({"deepspeed_config": {"zero_stage": stage}} if stage else {})
    elif name:
        reason = f"{name} was not found, and its number of processes decides the batch size."
        recipe.refuse(key, reason, "Run the import in the folder in which the path is valid.")
    return RecipeSection(values, recipe.translation, f"{key}.")


def _translate_deepspeed_plugin(plugin: RecipeSection) -> None:
    if plugin.has("deepspeed_config_file"):
        translate_ds_json(plugin, "deepspeed_config_file")
        return
    devices = [plugin.get(name, str) for name in ("offload_optimizer_device", "offload_param_device")]
    if stage := plugin.get("zero_stage", int):
        offloads = any(device in ("cpu", "nvme") for device in devices)
        plugin.translate("zero_stage", "ds_config", bundled_json(stage, offloads=offloads))
    for name, setting in (
        ("gradient_accumulation_steps", "train.grad_accum"),
        ("gradient_clipping", "train.max_grad_norm"),
    ):
        if plugin.get(name) not in (None, "auto"):
            plugin.translation.unset(setting, f"It is overridden by {plugin.key(name)}.")
            plugin.copy(name, setting, int | float)
