"""No wait is silent or endless. The limits are scaled down, and time is real."""

import json
import os
import re
import socketserver
import threading
import time

import pytest

from tests.data.support import answered, ulysft
from tests.support.ranks import Job, command
from ulysft import log
from ulysft.distributed import heartbeat, stop_requests
from ulysft.remote import retry

pytestmark = pytest.mark.slow

CONTENT = "".join(json.dumps(answered([5] * 50, [9])) + "\n" for _ in range(200)).encode()


class Stalling(socketserver.StreamRequestHandler):
    """It answers as a web server and as S3 do, and then sends only the first 20 KB."""

    def handle(self):
        request = self.rfile.readline()
        while self.rfile.readline().strip():
            pass
        headers = f'Content-Length: {len(CONTENT)}\r\nETag: "1"\r\nConnection: close'
        self.wfile.write(f"HTTP/1.1 200 OK\r\n{headers}\r\n\r\n".encode())
        if request.startswith(b"GET"):
            self.wfile.write(CONTENT[:20_000])
            self.server.released.wait()


@pytest.fixture
def stalling_server():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Stalling) as server:
        server.released = threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_address[1]}"
        server.released.set()
        server.shutdown()


@pytest.mark.timeout(60)
@pytest.mark.parametrize("scheme", ["http", "s3"])
@pytest.mark.usefixtures("bucket")  # For its credentials.
def test_a_stalled_server_gets_a_line_for_each_retry_and_then_an_error(desk, stalling_server, monkeypatch, scheme):
    monkeypatch.setattr(retry, "READ_TIMEOUT", 1.0)
    monkeypatch.setattr(retry, "OUTAGE_SECONDS", 3.5)
    monkeypatch.setenv("AWS_ENDPOINT_URL", stalling_server)
    url = f"{stalling_server}/a.jsonl" if scheme == "http" else "s3://bucket/a.jsonl"
    status, _, said = ulysft("inspect", *desk.argv(url))
    *retries, error = said.splitlines()
    assert status == 2 and error.startswith(f"error: Cannot read {url}: the server sent nothing for 1s.")
    assert 1 <= len(retries) <= 3 and all("Retrying for" in line for line in retries)


def hanging(argv, rank, place, fifo):
    """`rank` blocks for ever in opening a file, either as it saves or as it loads the model."""
    from ulysft.checkpoint import format as checkpoints
    from ulysft.training import run

    def hang(*arguments, **options):
        os.write(2, b"hanging\n")
        os.close(os.open(fifo, os.O_RDONLY))

    if os.environ["RANK"] == str(rank):
        setattr(*{"save": (checkpoints, "save_file"), "load": (run, "load_model")}[place], hang)
    heartbeat.SECONDS_AFTER_SIGTERM = stop_requests.PREPARING_GRACE_SECONDS = 3.0
    heartbeat.REMINDER_SECONDS = 1.0
    command(argv)


def start_hanging(shop, ranks, rank, place, *settings):
    os.mkfifo(fifo := shop.folder / "fifo")
    argv = ["train", f"model.name={shop.base}", f"data.train={shop.questions}", f"output_dir={shop.folder}/run"]
    argv += [f"data.cache_dir={shop.folder}/cache", "ds_config=zero2", "train.save_every=1", *settings]
    job = Job(ranks, hanging, argv, rank, place, fifo)
    job.wait_until(lambda: "hanging" in job.said())
    return job


@pytest.mark.parametrize(("ranks", "victim"), [(2, 1), (2, 0), (1, 0)])
def test_sigterm_ends_a_job_whose_rank_hangs_in_file_io(shop, ranks, victim):
    job = start_hanging(shop, ranks, victim, "save")
    job.processes[ranks - 1 - victim].terminate()
    said = job.wait(60).expect(1).stderr
    assert said.count("error:") == 1
    assert re.search(f"error: Rank {victim} on .* blocked in hang .* the job was told to stop", said)


def test_the_wait_for_such_a_rank_is_reported_and_ends_without_a_signal(shop):
    said = start_hanging(shop, 2, 1, "save", "train.timeout=8s").wait(60).expect(1).stderr
    assert re.search("Rank 1 on .* has kept the job waiting for", said)
    assert re.search(r"error: Rank 1 on .* blocked in hang .* for train.timeout=8s", said)


def test_sigterm_ends_a_job_that_hangs_before_its_first_step(shop):
    job = start_hanging(shop, 1, 0, "load")
    job.processes[0].terminate()
    assert "Stopped before the first step" in job.wait(60).expect(75).stderr


def test_a_long_wait_is_reported_while_it_lasts(monkeypatch, capsys):
    monkeypatch.setattr(log, "REMINDER_SECONDS", 0.01)
    said = ""
    with log.waiting_for("the hub"):
        while said.count("Still waiting for the hub") < 2:
            time.sleep(0.01)
            said += capsys.readouterr().err
