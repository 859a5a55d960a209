"""What is needed only to open the runs, checkpoints and exports of release 0.1.0, which are in format 1.

Format 1 identified a model by samples of its weights. A run that began in it keeps those digests in its identity, so
that its earlier checkpoints and exports still count as its own. From its next start on it has the full digests too, in
the identity's section `FULL_DIGESTS`. It also keeps reading its data as it did: see `Config.began_in_format_1`.
"""

import hashlib
from pathlib import Path
from typing import Any

from ulysft.config import Config
from ulysft.pretrained.weights import weights_digest

FULL_DIGESTS = "full_digests"
_SAMPLED_DIGEST_LENGTH = 16


def began_in_format_1(run: dict[str, Any]) -> bool:
    return run.get("first_format", 1) == 1


def digest_for_identity(files: list[Path], config: Config) -> str:
    return _sampled_digest(files) if config.began_in_format_1 else weights_digest(files)


def have_digest(files: list[Path], recorded: str) -> bool:
    """Whether these are the weights for which a digest of either format was recorded."""
    is_sampled = len(recorded) == _SAMPLED_DIGEST_LENGTH
    return recorded == (_sampled_digest(files) if is_sampled else weights_digest(files))


def base_digest(identity: dict[str, Any]) -> str | None:
    """Return the best digest that a run has of the weights that it began with. Random weights have none."""
    return identity.get(FULL_DIGESTS, {}).get("base") or identity["model"]["weights"]


def _sampled_digest(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(65536, size // 64)):
                file.seek(start)
                digest.update(file.read(65536))
    return digest.hexdigest()[:_SAMPLED_DIGEST_LENGTH]
