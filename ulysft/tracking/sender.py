"""Follows a run's metrics.jsonl, and sends a tracker the lines that it lacks.

The clients wait minutes for a server that is down, at exit too, and take over signals and output. In a process of their
own they can do none of that to training. The run says that it has ended by closing this one's standard input.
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

from ulysft.errors import UserError, brief
from ulysft.log import logger
from ulysft.redaction import public_url
from ulysft.runtime import checksummed_json, disk, locks
from ulysft.tracking.clients import CLIENTS, Line, place_of

FORMAT = 1
STATE = "tracked-*.json"
RESOLVED_SETTINGS = "config.resolved.yaml"
FINISHED = b"finished"
# How long it may go on sending after the run has finished, and after it has stopped.
GRACE = {True: 60.0, False: 20.0}
_POLL, _LONGEST_PAUSE = 1.0, 300.0


def state_path(folder: Path, tracker: str) -> Path:
    return folder / STATE.replace("*", tracker)


def read_state(folder: Path, tracker: str) -> dict[str, Any]:
    """The tracked run's `id`, the place of the last line that was `sent`, and whether all is there and `finished`."""
    try:
        return checksummed_json.read(path := state_path(folder, tracker), FORMAT)
    except FileNotFoundError:
        pass
    except (checksummed_json.Damaged, UserError):
        logger.warning(f"{path} cannot be read, so {tracker} gets this run anew.")
    chosen = os.environ.get(f"{tracker.upper()}_RUN_ID")
    return {"format": FORMAT, "id": chosen or uuid.uuid4().hex, "sent": 0, "finished": False}


class Sender:
    def __init__(self, tracker: str, folder: Path, metrics: Path) -> None:
        self.tracker, self.folder, self._file = tracker, folder, metrics.open("rb")
        self.ended, self.finished = threading.Event(), False
        self._lines: list[Line] = []
        self._rest = b""
        self.settled = False  # all is sent, or it has said that it is not

    def watch(self) -> None:
        """Ends the process, whatever it waits for."""
        self.finished = os.read(sys.stdin.fileno(), len(FINISHED)) == FINISHED
        self.ended.set()
        time.sleep(GRACE[self.finished])
        if not self.settled:  # a client may hang at exit too
            self._give_up("it did not answer in time.")
        os.killpg(os.getpid(), signal.SIGKILL)

    def run(self) -> None:
        pause, warned = 2 * _POLL, False
        while True:
            last = self.ended.is_set()
            try:
                # The sender of a job that was killed may still be at work.
                with locks.locked(self.folder / f".{self.tracker}.lock", waiting=""):
                    return self._follow()
            except Exception as error:  # each client, its network and its database have errors of their own
                why = brief(error)
            if last:
                return self._give_up(why)
            if not warned and not self.ended.is_set():
                logger.warning(f"{self.tracker} takes no metrics: {why} Training goes on, and they are sent later.")
            self.ended.wait(pause)
            pause, warned = min(2 * pause, _LONGEST_PAUSE), True

    def _follow(self) -> None:
        state = read_state(self.folder, self.tracker)
        self._note(state, finished=False)
        client = CLIENTS[self.tracker](state["id"], self.folder, self._settings())
        sent, last = client.last_place(state["sent"]), False
        while not last:
            last = self.ended.is_set()
            self._read()
            if new := [line for line in self._lines if place_of(line) > sent]:
                client.send(new)
                self._note(state, sent=(sent := place_of(new[-1])))
            self.ended.wait(_POLL)
        client.close(self.finished)
        self._note(state, finished=self.finished)

    def _read(self) -> None:
        *whole, self._rest = (self._rest + self._file.read()).split(b"\n")
        for text in whole:
            with contextlib.suppress(ValueError):
                self._lines.append({k: v for k, v in json.loads(text).items() if isinstance(v, int | float)})

    def _note(self, state: dict[str, Any], **changes: Any) -> None:
        state.update(changes)
        disk.write_text(state_path(self.folder, self.tracker), checksummed_json.dumps(state))

    def _settings(self) -> dict[str, Any]:
        """By their dotted keys, and without a URL's signature."""
        found: dict[str, Any] = {}
        path = self.folder / RESOLVED_SETTINGS
        if not path.exists():  # A run that release 0.1.0 finished has them in this file, secrets included.
            path = self.folder / "config.yaml"
        for name, section in yaml.safe_load(path.read_bytes()).items():
            found |= {f"{name}.{k}": v for k, v in section.items()} if isinstance(section, dict) else {name: section}
        for key in ("data.train", "data.eval"):
            names = found[key]
            found[key] = [*map(public_url, names)] if isinstance(names, list) else names and public_url(names)
        return found

    def _give_up(self, why: str) -> None:
        logger.warning(f"{self.tracker} lacks some of this run's metrics: {why} The same command sends them again.")


def main(tracker: str, folder: str, metrics: str) -> None:
    for number in (signal.SIGUSR1, signal.SIGTERM):  # SLURM's are meant for the run, which first saves
        signal.signal(number, signal.SIG_IGN)
    sender = Sender(tracker, Path(folder), Path(metrics))
    threading.Thread(target=sender.watch, daemon=True).start()
    sender.run()
    sender.settled = True


if __name__ == "__main__":
    main(*sys.argv[1:])
