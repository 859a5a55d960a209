"""A process that follows a run's metrics.jsonl, and sends a tracker the lines that it lacks.

The trackers' clients wait minutes for a server that is down, at exit too, and they take over signals and output. In a
process of their own they can do none of that to training. The run says that it has ended by closing this process's
standard input, and writes `FINISHED` there first if it is complete.
"""

import contextlib
import json
import os
import signal
import sys
import threading
import time
import uuid
from pathlib import Path
from typing import Any

import yaml

from ulysft.config.data_settings import SOURCE_SETTINGS
from ulysft.config.loading import map_paths
from ulysft.errors import UserError, describe_error
from ulysft.log import logger
from ulysft.redaction import public_url
from ulysft.runtime import checksummed_json, disk, locks
from ulysft.tracking.clients import BEFORE_FIRST_LINE, CLIENTS, MetricsLine, position_of
from ulysft.tracking.scalars import as_scalars

# The file in which each tracker's progress is kept. The star stands for the tracker's name.
TRACKER_STATE_GLOB = "tracked-*.json"
RESOLVED_SETTINGS = "config.resolved.yaml"
FINISHED = b"finished"
# The seconds for which sending may continue after the run has ended, by whether the run has finished.
GRACE_SECONDS = {True: 60.0, False: 20.0}

_STATE_FORMAT = 1
_POLL_SECONDS = 1.0
_FIRST_RETRY_SECONDS = 2.0
_MAX_RETRY_SECONDS = 300.0


def read_state(folder: Path, tracker: str) -> dict[str, Any]:
    """Return how far a tracker has got with the run in `folder`, or a new state if that is not known.

    `id` names the tracked run, `sent` is the position of the last line that was sent, and `finished` says that the run
    is complete and the tracker has all of it.
    """
    path = _state_path(folder, tracker)
    try:
        return checksummed_json.read(path, _STATE_FORMAT)
    except FileNotFoundError:
        pass
    except (checksummed_json.Damaged, UserError):
        logger.warning(f"{path} cannot be read, so this run's metrics are sent to {tracker} again from the first step.")
    run_id = os.environ.get(f"{tracker.upper()}_RUN_ID") or uuid.uuid4().hex
    return {"format": _STATE_FORMAT, "id": run_id, "sent": BEFORE_FIRST_LINE, "finished": False}


class _MetricsFollower:
    """Reads metrics.jsonl as it grows."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        self._lines: list[MetricsLine] = []
        self._incomplete_line = b""

    def lines_after(self, position: int) -> list[MetricsLine]:
        """Return the complete lines that come after `position`. A line that is not valid JSON is skipped."""
        unread = self._incomplete_line + self._file.read()
        *complete_lines, self._incomplete_line = unread.split(b"\n")
        for text in complete_lines:
            with contextlib.suppress(ValueError):
                self._lines.append(as_scalars(json.loads(text)))
        return [line for line in self._lines if position_of(line) > position]


class Sender:
    """Sends the metrics of the run in `folder` to one tracker."""

    def __init__(self, tracker: str, folder: Path, metrics_path: Path) -> None:
        self._tracker = tracker
        self._folder = folder
        self._metrics = _MetricsFollower(metrics_path)
        self._run_ended = threading.Event()
        self._run_finished = False  # The run has ended because it is complete.
        self._is_done = False  # Everything is sent, or the user has been told that it is not.

    def run(self) -> None:
        """Send until the run has ended, and everything is sent or a last try has failed."""
        threading.Thread(target=self._exit_after_grace, daemon=True).start()
        self._send_with_retries()
        self._is_done = True

    def _exit_after_grace(self) -> None:
        """Wait for the run to end. After the grace period, kill this process and its children, even if they hang."""
        self._run_finished = os.read(sys.stdin.fileno(), len(FINISHED)) == FINISHED
        self._run_ended.set()
        time.sleep(GRACE_SECONDS[self._run_finished])
        if not self._is_done:  # A client may also hang at exit, after everything is sent.
            self._warn_of_missing_metrics("The tracker did not answer in time.")
        os.killpg(os.getpid(), signal.SIGKILL)

    def _send_with_retries(self) -> None:
        pause = _FIRST_RETRY_SECONDS
        is_first_try = True
        while True:
            is_last_try = self._run_ended.is_set()
            try:
                # The sender of a job that was killed may still be at work.
                with locks.locked(self._folder / f".{self._tracker}.lock", waiting=""):
                    self._send_until_run_ends()
                return
            except Exception as error:  # Each client, its network and its database have their own error types.
                reason = describe_error(error)
            if is_last_try:
                self._warn_of_missing_metrics(reason)
                return
            if is_first_try and not self._run_ended.is_set():
                logger.warning(
                    f"Cannot send metrics to {self._tracker}: {reason} "
                    "Training continues, and the metrics will be sent when the tracker is available."
                )
            is_first_try = False
            self._run_ended.wait(pause)
            pause = min(2 * pause, _MAX_RETRY_SECONDS)

    def _send_until_run_ends(self) -> None:
        state = read_state(self._folder, self._tracker)
        self._update_state(state, finished=False)  # This also saves a new id before the tracker learns of it.
        client = CLIENTS[self._tracker](state["id"], self._folder, _read_public_settings(self._folder))
        sent_position = client.last_position(state["sent"])
        is_last_pass = False
        while not is_last_pass:
            is_last_pass = self._run_ended.is_set()  # This is checked before reading, so that no line is missed.
            if new_lines := self._metrics.lines_after(sent_position):
                client.send(new_lines)
                sent_position = position_of(new_lines[-1])
                self._update_state(state, sent=sent_position)
            self._run_ended.wait(_POLL_SECONDS)
        client.close(self._run_finished)
        self._update_state(state, finished=self._run_finished)

    def _update_state(self, state: dict[str, Any], **changes: Any) -> None:
        state.update(changes)
        disk.write_text(_state_path(self._folder, self._tracker), checksummed_json.dumps(state))

    def _warn_of_missing_metrics(self, reason: str) -> None:
        logger.warning(
            f"Some of this run's metrics were not sent to {self._tracker}. {reason} "
            "Run the same command again to send them."
        )


def _state_path(folder: Path, tracker: str) -> Path:
    return folder / TRACKER_STATE_GLOB.replace("*", tracker)


def _read_public_settings(folder: Path) -> dict[str, Any]:
    """Return the run's settings by their dotted keys, without the secrets in its URLs."""
    settings: dict[str, Any] = {}
    for name, section in yaml.safe_load(_settings_path(folder).read_bytes()).items():
        if isinstance(section, dict):
            settings |= {f"{name}.{key}": value for key, value in section.items()}
        else:
            settings[name] = section
    for key in SOURCE_SETTINGS:
        settings[key] = map_paths(settings[key], public_url)
    return settings


def _settings_path(folder: Path) -> Path:
    """Return the file of the run's resolved settings. Release 0.1.0 kept them in config.yaml, secrets included."""
    path = folder / RESOLVED_SETTINGS
    return path if path.exists() else folder / "config.yaml"


def main(tracker: str, folder: str, metrics_path: str) -> None:
    # SLURM's signals are meant for the run, which saves first and then ends this process.
    for signal_number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    Sender(tracker, Path(folder), Path(metrics_path)).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
