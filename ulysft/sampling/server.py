"""Samples on a stock vLLM server, and continues when that server restarts.

`vllm_policies` loads a policy and proves that the server still has it. `vllm_completions` asks for completions.
"""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type

from ulysft.config.task_settings import SamplingSettings
from ulysft.errors import Failure, UserError
from ulysft.log import ANY_RANK, REMINDER_SECONDS, logger
from ulysft.remote.retry import FIRST_PAUSE_SECONDS
from ulysft.sampling.base import Completion, Policy, Request
from ulysft.sampling.vllm_completions import CompletionsApi
from ulysft.sampling.vllm_http import Interrupted, VllmClient
from ulysft.sampling.vllm_policies import ServedAdapter, ServedModel, ServedPolicy, ServedWeights
from ulysft.units import format_duration

# While the server works, it is asked this often whether it is still there.
POLL_SECONDS = 10.0
_MAX_PAUSE_SECONDS = 5.0
# Each request holds a socket, and a process may often open only 1,024 files.
_MAX_CONCURRENT_REQUESTS = 512
# Sampling may be interrupted this many times in a row without any result. By then, the requests are the likely cause.
_MAX_FRUITLESS_ATTEMPTS = 5
_UNLOAD_SECONDS = 5.0


@dataclass
class _Group:
    """Requests that differ only in their seeds, and so go to the server as one."""

    request: Request  # The first of them.
    indexes: list[int] = field(default_factory=list)
    completions: list[Completion] = field(default_factory=list)  # This is empty until all of them are confirmed.


class ServerSampler:
    """A `Sampler` that uses the server at `sampling.server`. It makes no call until it is first asked to sample.

    `timeout_seconds` is how long the server may be unreachable. `sample` runs its own event loop, so it cannot be
    called from a thread that is running one.
    """

    def __init__(self, settings: SamplingSettings, stop_token_ids: Sequence[int], timeout_seconds: float) -> None:
        assert settings.server is not None
        self._client = VllmClient(settings.server)
        self._api = CompletionsApi(self._client, settings, stop_token_ids)
        self._timeout_seconds = timeout_seconds
        self._loaded: ServedPolicy | None = None
        self._loaded_identity: object = None  # This is None whenever the server must be given the policy again.
        self._sampling = threading.Lock()  # It is held for the whole of `sample`.
        self._closed = threading.Event()

    def sample(self, policy: Policy, requests: Sequence[Request]) -> list[Completion]:
        """Return a completion for each request, in their order. All of them come from `policy`, and from no other."""
        groups = _group_requests(requests)
        with self._sampling:
            self._raise_if_closed()
            if groups:
                asyncio.run(self._sample_until_closed(policy, groups))
        completions: dict[int, Completion] = {}
        for group in groups:
            completions.update(zip(group.indexes, group.completions, strict=True))
        return [completions[index] for index in range(len(requests))]

    def release(self) -> None:
        """This process holds no model, so there is nothing to free."""

    def close(self) -> None:
        """Abort a `sample` in another thread, and unload the adapter if the server answers soon."""
        self._closed.set()
        with self._sampling:
            loaded, self._loaded = self._loaded, None
            if loaded is not None:
                # The calling thread may be running an event loop of its own, as a notebook's is.
                thread = threading.Thread(target=asyncio.run, args=[self._try_to_unload(loaded)], name="unload")
                thread.start()
                thread.join()

    async def _try_to_unload(self, loaded: ServedPolicy) -> None:
        with contextlib.suppress(Interrupted, Failure, TimeoutError):
            async with self._client, asyncio.timeout(_UNLOAD_SECONDS):
                await loaded.unload()

    async def _sample_until_closed(self, policy: Policy, groups: list[_Group]) -> None:
        async with self._client:
            await _run_watched([self._sample_with_retries(policy, groups)], self._watch_for_close)

    async def _watch_for_close(self) -> None:
        while True:
            self._raise_if_closed()
            await asyncio.sleep(0.1)

    def _raise_if_closed(self) -> None:
        if self._closed.is_set():
            raise Failure("The sampler has been closed.")

    async def _sample_with_retries(self, policy: Policy, groups: list[_Group]) -> None:
        outage = _Outage(self._client.name, self._timeout_seconds)
        retrying = AsyncRetrying(retry=retry_if_exception_type(Interrupted), wait=outage.next_pause)
        await retrying(self._attempt, policy, groups, outage)

    async def _attempt(self, policy: Policy, groups: list[_Group], outage: "_Outage") -> None:
        """Load the policy if need be, and sample the groups that earlier attempts have not finished."""
        identity = _identity(policy)
        if identity != self._loaded_identity:
            self._loaded_identity = None
            await _run_watched([self._load(policy)], lambda: self._poll(self._client.check_health))
        loaded = self._loaded
        assert loaded is not None
        outage.server_is_ready()

        self._loaded_identity = None  # After any error below, the next attempt or call loads the policy again.
        slots = asyncio.Semaphore(_MAX_CONCURRENT_REQUESTS)

        async def sample_group(group: _Group) -> None:
            async with slots:
                group.completions = await self._api.complete(loaded, group.request, len(group.indexes))
            outage.made_progress()

        unfinished = [group for group in groups if not group.completions]
        self._api.require_room(loaded, [group.request for group in unfinished])
        await _run_watched(map(sample_group, unfinished), lambda: self._poll(loaded.confirm))
        self._loaded_identity = identity

    async def _load(self, policy: Policy) -> None:
        served = await ServedModel.fetch(self._client)
        policy_class = ServedAdapter if policy.is_adapter else ServedWeights
        self._loaded = policy_class(self._client, policy, served)
        await self._loaded.load()
        # Every restart leads to a load, so a server that has come back with other flags is checked here too.
        await self._api.require_right_log_probs(self._loaded)

    async def _poll(self, check: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Repeat `check` until it raises. A server that freezes or loses power never closes our other connections."""
        last_answer = time.monotonic()
        while True:
            await asyncio.sleep(min(POLL_SECONDS, self._timeout_seconds / 4))
            silent_seconds = time.monotonic() - last_answer
            if silent_seconds > self._timeout_seconds:
                problem = f"{self._client.name} has not answered for {format_duration(silent_seconds)}."
                raise Failure(problem, "Restart the server, and run the same command again to resume.")
            # A server that is only busy must be left to finish, so a slow answer interrupts nothing.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(REMINDER_SECONDS, self._timeout_seconds)):
                    await check()
                last_answer = time.monotonic()


class _Outage:
    """Keeps account of the interruptions of one call to `sample`, and decides when to give up."""

    def __init__(self, server_name: str, timeout_seconds: float) -> None:
        self._server_name = server_name
        self._timeout_seconds = timeout_seconds
        self._started_at: float | None = None  # This is None while the server works.
        self._logged_at = 0.0
        self._pause = FIRST_PAUSE_SECONDS
        self._fruitless_attempts = 0

    def server_is_ready(self) -> None:
        """Note that the server has the policy, and that an attempt to sample begins."""
        if self._started_at is not None:
            logger.info(f"{self._server_name} has the current policy, and sampling continues.", extra=ANY_RANK)
        self._started_at = None
        self._fruitless_attempts += 1

    def made_progress(self) -> None:
        self._fruitless_attempts = 0

    def next_pause(self, state: RetryCallState) -> float:
        """Return the seconds to pause after an interruption, or raise an error if it is time to give up."""
        reason = state.outcome.exception() if state.outcome else None
        if self._fruitless_attempts >= _MAX_FRUITLESS_ATTEMPTS:
            raise Failure(
                f"{self._server_name} was interrupted {self._fruitless_attempts} times in a row before it finished "
                f"any request. {reason}",
                "Read the server's log. If it runs out of memory, lower its --gpu-memory-utilization.",
            )
        now = time.monotonic()
        is_new = self._started_at is None
        if self._started_at is None:
            self._started_at = now
            self._pause = FIRST_PAUSE_SECONDS
        seconds_left = self._started_at + self._timeout_seconds - now
        if seconds_left <= 0:
            raise UserError(
                f"{self._server_name} has been unavailable for {format_duration(self._timeout_seconds)}. {reason}",
                "Check that it is running and that sampling.server is its URL. To wait longer, raise train.timeout.",
            )
        if is_new or now - self._logged_at >= REMINDER_SECONDS:
            self._logged_at = now
            message = f"{self._server_name} is not ready. {reason} Retrying for up to {format_duration(seconds_left)}."
            logger.info(message, extra=ANY_RANK)
        pause = min(self._pause, seconds_left)
        self._pause = min(2 * self._pause, _MAX_PAUSE_SECONDS)
        return pause


def _group_requests(requests: Sequence[Request]) -> list[_Group]:
    groups: dict[tuple[tuple[int, ...], int], _Group] = {}
    for index, request in enumerate(requests):
        key = (tuple(request.prompt_ids), request.max_new_tokens)
        groups.setdefault(key, _Group(request)).indexes.append(index)
    return list(groups.values())


def _identity(policy: Policy) -> object:
    """Return a value that differs between two policies, even if one was published under the name of the other."""
    files = {path.name: path.stat() for path in policy.folder.iterdir()}
    return policy, {name: (stat.st_ino, stat.st_mtime_ns, stat.st_size) for name, stat in files.items()}


async def _run_watched(
    jobs: Iterable[Coroutine[Any, Any, None]], watch: Callable[[], Coroutine[Any, Any, None]]
) -> None:
    """Run the jobs concurrently, and `watch` for as long as they take. The first exception cancels all the others."""
    try:
        async with asyncio.TaskGroup() as tasks:
            watcher = tasks.create_task(watch())
            await asyncio.wait([tasks.create_task(job) for job in jobs])
            watcher.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
