"""What rules a job out, found before it waits in a queue. No data is read, and no weights are fetched."""

from collections.abc import Iterator
from pathlib import Path

from ulysft.config import Config
from ulysft.data.sources.find import find_files
from ulysft.data.tokenization.vocabulary import Vocabulary
from ulysft.errors import UserError
from ulysft.model.hf.frozen_model import frozen_model, saved_reference
from ulysft.model.hf.loading import check_model
from ulysft.planning import advice
from ulysft.planning.gpu_specs import LARGEST_MEMORY
from ulysft.planning.memory import Hardware
from ulysft.planning.plan import memory_model, planned_dtype
from ulysft.planning.work import supervised_share
from ulysft.pretrained.model_config import Pretrained
from ulysft.pretrained.weights import weight_files

# Where the data decides the row length, what does not fit with rows of this length will not with any.
_SHORT_ROW = 256


def objections(config: Config, hardware: Hardware, *, trains: bool) -> Iterator[str]:
    pretrained = None
    try:
        if trains:
            config = (pretrained := Pretrained.read(config.model)).settings(config)
        else:
            config, pretrained = frozen_model(config)
        check_model(config, pretrained, planned_dtype(config, hardware))
        Vocabulary(config.model, pretrained).tokens()
        if config.dpo.reference:
            saved_reference(config)
        if trains and config.memory.check:
            yield from _lack_of_memory(config, pretrained, hardware)
        if config.model.init == "pretrained" and Path(pretrained.name).is_dir():
            weight_files(pretrained.name)
    except UserError as error:
        yield str(error)
    for key in ("train", "eval") if trains or not config.data.eval else ("eval",):
        try:
            if getattr(config.data, key) and (pretrained or "mock:" not in str(getattr(config.data, key))):
                find_files(config, pretrained, key)  # type: ignore[arg-type]
        except UserError as error:
            yield str(error)
    if trains and config.train.resume not in ("auto", "never") and not Path(config.train.resume).exists():
        yield f"train.resume={config.train.resume} does not exist. Give auto, never, or a checkpoint's path."


def _lack_of_memory(config: Config, pretrained: Pretrained, hardware: Hardware) -> Iterator[str]:
    seq_len = config.data.seq_len or _SHORT_ROW
    model = memory_model(config, pretrained, hardware, seq_len, supervised_share(config, None, None))
    if not (footprint := model.footprint()).fits:
        hint = "That is with the largest GPU on sale, as --gpu-type names none that is known"
        hint = hint if hardware.device_memory == LARGEST_MEMORY else advice.hint_to_fit(model)
        yield f"With rows of {seq_len:,} tokens, it needs {footprint.describe()}. {hint}; see `ulysft plan`."
