"""The judge actor: the concurrency cap, the limiters and the retry loop for requests to one model."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import anyio
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from actors.rate_limiter import RateLimiter
from actors.retry import call_with_retries
from actors.token_limiter import TokenLimiter, TokenQuota

#: How long a request is retried. For rate-limit errors, each reply to another request restarts the timeout.
RETRY_TIMEOUT_SECONDS = 600.0
_MAX_ERROR_COUNT = 10
# An endpoint that has never replied is more likely misconfigured than overloaded.
_MAX_ERROR_COUNT_BEFORE_FIRST_REPLY = 6
_FIRST_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 30.0

#: Sends one request to the model.
type Attempt[Reply] = Callable[[], Awaitable[Reply]]
#: Runs an attempt under the rate limiter, and repeats it after each transient error.
type AttemptSender[Reply] = Callable[[Attempt[Reply]], Awaitable[Reply]]


@dataclass(frozen=True, slots=True)
class JudgeRequest[Payload, Reply]:
    """A request to the judge actor. It carries its own reply channel, so replies need no routing."""

    payload: Payload
    #: Has capacity for the one reply, so the actor never blocks on a caller.
    replies: MemoryObjectSendStream[Reply | Exception]
    #: Cancelled when the caller stops waiting, which aborts the request and frees its slot.
    cancel_scope: anyio.CancelScope


@dataclass(frozen=True, slots=True)
class RequestLimits:
    """The limits on requests to one model."""

    max_concurrency: int
    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None


@dataclass(frozen=True, slots=True)
class RetryHint:
    """The properties of a transient error that determine when to retry it."""

    is_rate_limit: bool
    retry_after_seconds: float | None = None
    quotas: Sequence[TokenQuota] = ()


class JudgeClient[Payload, Reply](Protocol):
    """The model-specific operations that the judge actor calls."""

    #: Set when no request can succeed. It ends all backoff and rate-limit waits.
    stopped: anyio.Event

    async def complete(self, payload: Payload, send_with_retries: AttemptSender[Reply]) -> Reply:
        """Return the reply to `payload`, calling `send_with_retries` once more for each fallback."""

    def get_retry_hint(self, error: BaseException) -> RetryHint | None:
        """Return the `RetryHint` for `error`, or `None` if it is not retryable."""

    def get_pause_seconds(self, reply: Reply) -> float:
        """Return the delay that `reply` requires before the next request."""

    def estimate_tokens(self, payload: Payload) -> int:
        """Return a positive estimate of the tokens of `payload`."""

    def get_token_usage(self, reply: Reply) -> tuple[int, Sequence[TokenQuota]]:
        """Return the tokens that `reply` used, or 0 if unknown, and the quotas that it reports."""


@dataclass(slots=True)
class _RetryBudget:
    """The time and the errors that one request has consumed, across all its fallbacks."""

    start_time: float
    #: Excludes rate-limit errors.
    error_count: int = 0
    first_error_time: float = math.inf

    def record_error(self) -> None:
        self.error_count += 1
        self.first_error_time = min(self.first_error_time, anyio.current_time())

    def can_retry(self, hint: RetryHint, last_reply_time: float | None) -> bool:
        max_error_count = _MAX_ERROR_COUNT_BEFORE_FIRST_REPLY if last_reply_time is None else _MAX_ERROR_COUNT
        if hint.is_rate_limit:
            timeout_start = max(self.start_time, last_reply_time or self.start_time)
        elif self.error_count < max_error_count:
            timeout_start = self.first_error_time
        else:
            return False
        return anyio.current_time() + (hint.retry_after_seconds or 0) - timeout_start < RETRY_TIMEOUT_SECONDS


async def run_judge[Payload, Reply](
    client: JudgeClient[Payload, Reply],
    requests: ObjectReceiveStream[JudgeRequest[Payload, Reply]],
    limits: RequestLimits,
) -> None:
    """Serve `requests` within `limits`, until the channel closes.

    A request holds its concurrency slot through all its retries and fallbacks.
    """
    slots = anyio.Semaphore(limits.max_concurrency, fast_acquire=True)
    rate_limiter = RateLimiter((limits.requests_per_minute or math.inf) / 60, disabled=client.stopped)
    token_limiter = TokenLimiter(limits.tokens_per_minute)
    # Requests pass both limiters in order, so that small ones cannot starve a large one.
    start_lock = anyio.Lock(fast_acquire=True)
    last_reply_time: float | None = None

    async def serve_request(request: JudgeRequest[Payload, Reply]) -> None:
        outcome: Reply | Exception
        with request.replies, request.cancel_scope:
            budget = _RetryBudget(anyio.current_time())
            try:
                send = partial(send_request_with_retries, budget, client.estimate_tokens(request.payload))
                outcome = await client.complete(request.payload, send)
            except Exception as error:
                # The caller receives the error, and the other requests continue.
                outcome = error
            if not request.cancel_scope.cancel_called:
                request.replies.send_nowait(outcome)
        slots.release()

    async def send_request_with_retries(
        budget: _RetryBudget, token_estimate: int, attempt: Attempt[Reply]
    ) -> Reply:
        def is_retryable(error: Exception) -> bool:
            hint = client.get_retry_hint(error)
            return bool(hint and not client.stopped.is_set() and budget.can_retry(hint, last_reply_time))

        return await call_with_retries(
            partial(send_rate_limited_request, budget, token_estimate, attempt),
            is_retryable=is_retryable,
            max_attempts=math.inf,
            first_backoff_seconds=_FIRST_BACKOFF_SECONDS,
            max_backoff_seconds=_MAX_BACKOFF_SECONDS,
            wake_event=client.stopped,
        )

    async def send_rate_limited_request(
        budget: _RetryBudget, token_estimate: int, attempt: Attempt[Reply]
    ) -> Reply:
        nonlocal last_reply_time
        async with start_lock:
            await token_limiter.wait_for_tokens(token_estimate, client.stopped)
            rate_window = await rate_limiter.acquire()
            reservation = token_limiter.reserve_tokens(token_estimate)
        try:
            reply = await attempt()
        except Exception as error:
            hint = client.get_retry_hint(error)
            if not (hint and hint.is_rate_limit):
                budget.record_error()
            elif token_limiter.record_rejection(reservation, hint.quotas):
                # The rejection is no evidence of a limit on requests.
                rate_limiter.pause(hint.retry_after_seconds or 0)
            else:
                rate_limiter.record_rejection(rate_window, hint.retry_after_seconds)
            raise
        last_reply_time = anyio.current_time()
        rate_limiter.pause(client.get_pause_seconds(reply))
        token_limiter.record_reply(reservation, *client.get_token_usage(reply))
        return reply

    async with requests, anyio.create_task_group() as tasks:
        async for request in requests:
            await slots.acquire()
            tasks.start_soon(serve_request, request)


async def request_reply[Payload, Reply](
    judge: ObjectSendStream[JudgeRequest[Payload, Reply]], payload: Payload
) -> Reply:
    """Send `payload` to the judge actor, and return its reply or raise its error."""
    # A subscript would build a generic alias for each request.
    reply_sender: MemoryObjectSendStream[Reply | Exception]
    reply_receiver: MemoryObjectReceiveStream[Reply | Exception]
    reply_sender, reply_receiver = anyio.create_memory_object_stream(1)
    request: JudgeRequest[Payload, Reply] = JudgeRequest(payload, reply_sender, anyio.CancelScope())
    with reply_sender, reply_receiver:
        try:
            await judge.send(request)
            outcome = await reply_receiver.receive()
        except BaseException:
            request.cancel_scope.cancel()
            raise
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
