"""Files on a web server that signs its URLs, gives no ETag, or is away for a while."""

import json
import time
from email.utils import formatdate

import pytest
import tenacity

from tests.data.support import answered
from tests.support.hub import Website
from ulysft.topology import free_port


def content(number):
    return json.dumps(answered([number], [9])).encode()


@pytest.fixture
def site():
    with Website() as site:
        site.files["/a.jsonl"], site.url = content(2), f"{site.address}/a.jsonl"
        yield site


@pytest.fixture
def pauses(monkeypatch):
    """Simulated time: the pauses are noted, and not made."""
    made = []
    monkeypatch.setattr(tenacity.nap, "time", type("Clock", (), {"sleep": made.append}))
    return made


@pytest.mark.parametrize("etags", [True, False])
def test_the_store_follows_the_content_and_not_the_signature(desk, site, etags):
    site.etags = etags
    store = desk.corpus(f"{site.url}?v=1&X-Amz-Date=1&X-Amz-Signature=aa").training.folder
    for query in ("X-Amz-Date=2&v=1&X-Amz-Signature=bb", "v=1&Expires=3&Signature=c&Key-Pair-Id=d", "v=1&se=4&sig=e"):
        assert desk.corpus(f"{site.url}?{query}").training.folder == store
    assert desk.corpus(f"{site.url}?v=2&sig=e").training.folder != store
    site.files["/a.jsonl"] = content(3)
    assert desk.examples(f"{site.url}?v=1")[0][0] == [3, 9]


def test_an_outage_at_any_request_is_sat_out(desk, site, pauses):
    expected, count = desk.examples(site.url, streaming=True, seq_len=9), len(site.requests)
    for before in range(count):
        answer, seen = site.answer, []

        def away_for_a_while(path, query, answer=answer, seen=seen, before=before):
            seen.append(path)
            return (503, {}, b"") if before < len(seen) <= before + 8 else answer(path, query)

        site.answer = away_for_a_while
        assert desk.examples(site.url, streaming=True, seq_len=9) == expected and len(seen) > before + 8
        site.answer = answer


def test_a_lasting_outage_gets_two_minutes_and_a_refusal_none(desk, site, pauses):
    site.faults += [("", 503, {})] * 100
    assert "503" in desk.refusal(f"{site.url}?sig=secret") and 120 <= sum(pauses) < 130
    pauses.clear()
    site.faults[:] = [("", 403, {})] * 100
    message = desk.refusal(f"{site.url}?sig=secret")
    assert "403" in message and "secret" not in message and not pauses
    assert "Cannot read" in desk.refusal(f"http://127.0.0.1:{free_port()}/a.jsonl") and 0 < sum(pauses) < 1


def test_a_429_is_waited_out_however_often_it_comes(desk, site, pauses):
    site.faults += [("GET", 429, {"Retry-After": 200})] * 12
    assert desk.examples(site.url) and pauses == [200] * 12
    site.faults.append(("GET", 429, {"Retry-After": formatdate(time.time() + 900, usegmt=True)}))
    assert desk.examples(site.url, streaming=True, seq_len=9) and pauses[-1] == pytest.approx(900, abs=30)
