"""The options of a run: which stages it executes, where, and with how many attempts."""

from collections.abc import Awaitable, Callable, Sequence
from operator import attrgetter
from typing import Literal

from msgspec import Struct

from actors.retry import call_with_retries
from transports.errors import Failure
from vally.engine.plan import TrialOrder
from vally.engine.session import Session
from vally.errors import unwrap_exception_group
from vally.records.results import Verdict

_MAX_BACKOFF_SECONDS = 60


class RetryPolicy(Struct, frozen=True, kw_only=True):
    """When an agent is started again after a `Failure`."""

    max_retries: int = 2
    #: The first backoff, which doubles with each retry.
    initial_backoff_seconds: float = 10.0
    should_retry: Callable[[Failure], bool] = attrgetter("is_retryable")


class ResumeOptions(Struct, frozen=True, kw_only=True):
    """Which trials and stages one invocation of a run executes."""

    #: Graded trials with this verdict are executed again.
    rerun_verdict: Verdict | None = None
    #: Whether the run resumes although a fixture, a grader or the judge has changed.
    allow_changed: bool = False
    #: The only stage to execute. A later invocation executes the remaining stage.
    stage: Literal["execute", "grade"] | None = None
    #: Whether `stage` is repeated for trials that have completed it.
    repeats_stage: bool = False
    #: The trials to execute, or None for all.
    test_ids: frozenset[str] | None = None


class ClusterOptions(Struct, frozen=True):
    """The Ray cluster on which agents run."""

    #: `local`, or the head's `HOST:PORT`.
    address: str
    #: The names of the driver's environment variables that trials receive.
    variables: Sequence[str] = ()


class RunOptions(Struct, frozen=True, kw_only=True):
    """The options of `run_plans`."""

    grade: bool = True
    in_place: bool = False
    order: TrialOrder = "id"
    #: The cap on trials that are graded at once. The default is the session's `workers`.
    grader_count: int | None = None
    #: False if the trajectories' tokens were not spent by this run.
    counts_agent_usage: bool = True
    #: False if only graders' errors count for `--max-errors`.
    counts_execution_errors: bool = True
    retry: RetryPolicy = RetryPolicy()
    resume: ResumeOptions = ResumeOptions()
    #: None runs agents on this machine.
    cluster: ClusterOptions | None = None

    @property
    def should_execute_agents(self) -> bool:
        """Whether this invocation runs the execute stage."""
        return self.resume.stage != "grade"

    @property
    def should_run_graders(self) -> bool:
        """Whether this invocation runs the grade stage."""
        return self.grade and self.resume.stage != "execute"


async def retry_agent[T](
    attempt: Callable[[], Awaitable[T]],
    title: str,
    session: Session,
    policy: RetryPolicy,
    on_retry: Callable[[], object] | None = None,
) -> T:
    """Await `attempt` until it succeeds or `policy` allows no retry. Call `on_retry` before each backoff."""

    def report_retry(error: Exception, backoff_seconds: float) -> None:
        if on_retry:
            on_retry()
        session.warn(
            "stimulus-retry", f"{title} runs again in {backoff_seconds:.0f}s: {unwrap_exception_group(error)}"
        )

    return await call_with_retries(
        attempt,
        is_retryable=lambda error: (
            isinstance(cause := unwrap_exception_group(error), Failure) and policy.should_retry(cause)
        ),
        max_attempts=1 + policy.max_retries,
        first_backoff_seconds=policy.initial_backoff_seconds,
        max_backoff_seconds=_MAX_BACKOFF_SECONDS,
        on_retry=report_retry,
        stop_event=session.shutdown.draining,
    )
