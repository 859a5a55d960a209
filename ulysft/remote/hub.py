"""Repositories on the Hugging Face hub, each held at one commit. `org/name@revision` names a branch, tag or commit."""

import re
from pathlib import Path
from typing import Any

from ulysft.errors import UserError, brief
from ulysft.log import waiting_for
from ulysft.remote.retry import READ_TIMEOUT, may_pass, retried, status_of

# The commit of each repository that a run has asked for, by `org/name@revision` or `datasets/org/name@revision`.
Commits = dict[str, str]

_COMMIT = re.compile(r"[0-9a-f]{40}")


class HubAway(UserError):
    """It has answered with a server's error or a rate limit, each time that its client tried."""


def is_offline() -> bool:
    from huggingface_hub import is_offline_mode

    return is_offline_mode()


def is_commit(revision: str | None) -> bool:
    return bool(_COMMIT.fullmatch(revision or ""))


def is_folder(name: str) -> bool:
    return name.startswith(("/", ".")) or Path(name).exists()


def is_mistyped_path(name: str) -> bool:
    """Nothing is there, and it looks more like a path than like an id."""
    repository = name.partition("@")[0]
    looks = name.startswith(("/", ".")) or repository.count("/") > 1 or Path(name.partition("/")[0]).is_dir()
    return looks and not Path(name).exists()


def split(name: str) -> tuple[str, str | None]:
    """A model's folder or id, and its revision."""
    repository, _, revision = (name, "", "") if is_folder(name) else name.partition("@")
    return repository, revision or None


def pin_model(name: str, commits: Commits, probe: str = "config.json") -> str:
    """`name` at its commit. One that cannot be reached stays as it is, for the loader to say why."""
    repository, revision = split(name)
    if is_folder(name) or is_commit(revision):
        return name
    if (key := f"{repository}@{revision or 'main'}") not in commits:
        # This also notes the branch's commit in the hub's cache, where offline nodes look for it.
        found = optional_file(name, probe)
        if found is None:
            return name
        commits[key] = found.parent.name
    return f"{repository}@{commits[key]}"


def model_file(name: str, file: str, *, cached_only: bool = False) -> Path | None:
    """Downloads it if need be. None if the model has no such file, and an error if that cannot be known."""
    from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError

    if is_folder(name):
        return path if (path := Path(name, file)).is_file() else None
    repository, revision = split(name)
    try:
        if cached_only or is_offline() or is_commit(revision):
            cached = try_to_load_from_cache(repository, file, revision=revision)
            if cached is not None or cached_only:
                return None if cached in (None, _CACHED_NO_EXIST) else Path(str(cached))
        with waiting_for(f"{file} of {repository} from the hub"):  # Its client waits out a 429 by itself.
            return Path(hf_hub_download(repository, file, revision=revision))
    except RemoteEntryNotFoundError:
        return None
    except Exception as error:  # the hub's, the network's and the disk's errors share no class
        if (status := status_of(error)) and may_pass(error):
            problem = f"Cannot fetch {file} of {repository}: the hub answers {status}."
            raise HubAway(problem, "Run again later.") from None
        reason = "it is not in the cache, and HF_HUB_OFFLINE is set." if is_offline() else brief(error)
        raise UserError(f"Cannot fetch {file} of {repository}: {reason}", download_hint(name)) from None


def optional_file(name: str, file: str, *, cached_only: bool = False) -> Path | None:
    """Like `model_file`, but None also if the hub does not answer, as for a gated model that is used from the cache."""
    try:
        return model_file(name, file, cached_only=cached_only)
    except HubAway:
        raise
    except UserError:
        return None


def load_from(auto_class: Any, source: str, key: str, **options: Any) -> Any:
    """A config or a tokenizer, of the model that the setting `key` names."""
    name, revision = split(source)
    try:
        with waiting_for(f"the files of {name}"):
            return auto_class.from_pretrained(name, revision=revision, trust_remote_code=False, **options)
    except Exception as error:  # the hub, JSON and config validation each raise classes of their own
        if is_mistyped_path(source) and not is_commit(revision):
            hint = "Give a folder, or a Hugging Face id such as org/model."
            raise UserError(f"{key}={name} does not exist.", hint) from None
        what = auto_class.__name__.removeprefix("Auto").lower()
        hint = "Check that folder's files." if is_folder(name) else download_hint(source)
        raise UserError(f"Cannot load {what} of {key}={name}: {brief(error)}", hint) from None


def download_hint(name: str) -> str:
    repository, revision = split(name)
    command = f"`hf download {repository}{f' --revision {revision}' if revision else ''}`"
    if is_offline():
        return f"Download the model first, with {command} on a machine that has a network and shares this HF_HOME."
    return (
        f"Check the name and the revision; for a gated model run `hf auth login`. Without a network, first {command}."
    )


def dataset_commit(repository: str, kind: str, revision: str | None) -> str:
    from huggingface_hub import HfApi

    def ask() -> Any:
        return HfApi().repo_info(repository, repo_type=kind, revision=revision, timeout=READ_TIMEOUT).sha

    return retried(ask, f"{repository}{f'@{revision}' if revision else ''} on the hub", first_contact=True)
