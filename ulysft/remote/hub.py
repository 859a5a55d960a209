"""Reads repositories on the Hugging Face Hub, each pinned to one commit for the whole run.

A model's name is a local folder, `org/name`, or `org/name@revision`, where a revision is a branch, a tag or a commit.
"""

import re
from pathlib import Path
from typing import Any

from ulysft.errors import UserError, describe_error, missing_path_error
from ulysft.log import waiting_for
from ulysft.remote.error_types import http_response, is_transient
from ulysft.remote.retry import READ_TIMEOUT, call_with_retries

# The commit of each repository that a run has asked for, by `org/name@revision` or `datasets/org/name@revision`.
Commits = dict[str, str]

_COMMIT_HASH = re.compile(r"[0-9a-f]{40}")


class HubUnavailable(UserError):
    """The Hub has answered with a server error or a rate limit each time that its client tried."""


def is_offline() -> bool:
    from huggingface_hub import is_offline_mode

    return is_offline_mode()


def is_commit(revision: str | None) -> bool:
    return bool(_COMMIT_HASH.fullmatch(revision or ""))


def is_folder(name: str) -> bool:
    """Whether `name` stands for a local path rather than a Hub id. That path need not exist."""
    return name.startswith(("/", ".")) or Path(name).exists()


def is_mistyped_path(name: str) -> bool:
    """Whether `name` looks more like a path than like a Hub id, although nothing exists at that path."""
    repository = name.partition("@")[0]
    first_component = name.partition("/")[0]
    looks_like_path = name.startswith(("/", ".")) or repository.count("/") > 1 or Path(first_component).is_dir()
    return looks_like_path and not Path(name).exists()


def split_revision(name: str) -> tuple[str, str | None]:
    """Split a model's name into its folder or id, and its revision. A folder has no revision."""
    if is_folder(name):
        return name, None
    repository, _, revision = name.partition("@")
    return repository, revision or None


def pin_model(name: str, commits: Commits, probe: str = "config.json") -> str:
    """Return `name` as `org/name@commit`, and add that commit to `commits` if it is not there yet.

    The commit is found by fetching the file `probe`. The name of a model that cannot be reached is returned as it is,
    so that its loader can say why.
    """
    repository, revision = split_revision(name)
    if is_folder(name) or is_commit(revision):
        return name
    key = f"{repository}@{revision or 'main'}"
    if key not in commits:
        # This also records the branch's commit in the Hub's cache, where offline nodes look for it.
        probe_path = optional_file(name, probe)
        if probe_path is None:
            return name
        commits[key] = probe_path.parent.name  # The cache names each snapshot's folder after its commit.
    return f"{repository}@{commits[key]}"


def model_file(name: str, file: str, *, cached_only: bool = False) -> Path | None:
    """Return the local path of a model's file, and download it first unless `cached_only` is set.

    The result is None if the model has no such file. If that cannot be known, this raises a `UserError`.
    """
    from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError

    if is_folder(name):
        path = Path(name, file)
        return path if path.is_file() else None
    repository, revision = split_revision(name)
    try:
        if cached_only or is_offline() or is_commit(revision):
            cached = try_to_load_from_cache(repository, file, revision=revision)
            if cached is _CACHED_NO_EXIST or (cached is None and cached_only):
                return None
            if cached is not None:
                return Path(str(cached))
        with waiting_for(f"{file} of {repository} from the Hub"):  # The Hub's client waits out a 429 by itself.
            return Path(hf_hub_download(repository, file, revision=revision))
    except RemoteEntryNotFoundError:
        return None
    except Exception as error:  # The errors of the Hub, the network and the disk share no base class.
        raise _fetch_error(name, file, error) from None


def optional_file(name: str, file: str, *, cached_only: bool = False) -> Path | None:
    """Like `model_file`, but also return None if the Hub will not say, as for a gated model used from the cache.

    An outage of the Hub is still an error, so that it cannot change which files a run uses.
    """
    try:
        return model_file(name, file, cached_only=cached_only)
    except HubUnavailable:
        raise
    except UserError:
        return None


def load_pretrained(auto_class: Any, source: str, key: str, **options: Any) -> Any:
    """Load the config or the tokenizer of the model `source`. `key` is the setting that names it, for the messages."""
    name, revision = split_revision(source)
    try:
        with waiting_for(f"the files of {name}"):
            return auto_class.from_pretrained(name, revision=revision, trust_remote_code=False, **options)
    except Exception as error:  # The Hub, JSON parsing and config validation each raise their own classes.
        if is_mistyped_path(source) and not is_commit(revision):
            expected = "a local folder, or to a Hugging Face Hub id such as org/model"
            raise missing_path_error(key, name, expected) from None
        component = auto_class.__name__.removeprefix("Auto").lower()
        hint = "Check the files in that folder." if is_folder(name) else download_hint(source)
        raise UserError(f"Cannot load the {component} of {key}={name}: {describe_error(error)}", hint) from None


def download_hint(name: str) -> str:
    """Return the advice for a model that could not be fetched."""
    repository, revision = split_revision(name)
    revision_flag = f" --revision {revision}" if revision else ""
    command = f"`hf download {repository}{revision_flag}`"
    if is_offline():
        return f"Download the model first, with {command} on a machine that has a network and shares this HF_HOME."
    if "/" not in repository:
        return "Check the name. A Hub id usually has the form org/model."
    return (
        "Check the name and the revision. A gated or private model needs `hf auth login`. Without a network, first "
        f"run {command} elsewhere, with the same HF_HOME."
    )


def dataset_commit(repository: str, kind: str, revision: str | None) -> str:
    """Ask the Hub which commit `revision` stands for. `kind` is the repository's type, such as "dataset"."""
    from huggingface_hub import HfApi

    def request_commit() -> Any:
        return HfApi().repo_info(repository, repo_type=kind, revision=revision, timeout=READ_TIMEOUT).sha

    name = f"{repository}@{revision}" if revision else repository
    return call_with_retries(request_commit, f"{name} on the Hub", first_contact=True)


def _fetch_error(name: str, file: str, error: Exception) -> UserError:
    repository, _ = split_revision(name)
    response = http_response(error)
    if response and is_transient(error):
        problem = f"Cannot download {file} of {repository}: the Hub answered with HTTP status {response.status}."
        return HubUnavailable(problem, "Run the same command again later.")
    reason = (
        "it is not in the Hugging Face cache, and HF_HUB_OFFLINE is set." if is_offline() else describe_error(error)
    )
    return UserError(f"Cannot download {file} of {repository}: {reason}", download_hint(name))
