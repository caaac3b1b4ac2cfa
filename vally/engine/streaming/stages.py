"""`grade_records`, and the pipeline stages that grade batches of records.

Verdicts are written in input order as soon as they are ready, and memory use does not grow
with the input.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing, nullcontext, suppress
from itertools import batched
from pathlib import Path
from time import monotonic
from typing import NamedTuple, Protocol

import anyio
from anyio.lowlevel import checkpoint
from msgspec.structs import replace

from actors.messages import Emit
from actors.pipeline import run_pipeline
from transports.fork_pool import ForkFailedError, ForkPool, count_usable_cores
from vally.datasets.selection import StimulusSelection
from vally.engine.grading import find_grader_error
from vally.engine.planning.grading import build_grading_cases
from vally.engine.planning.preflight import check_judge
from vally.engine.session import Session
from vally.engine.streaming.grading import FieldMatches, GradedRecord, GradeOptions, RecordGrader
from vally.engine.streaming.inputs import FileRangeJob, InputSource, RecordBatch, read_batches
from vally.errors import UserError
from vally.judges.judge import Judge
from vally.records.completion import CompletionEvidence
from vally.spec.load import SpecFile
from vally.spec.model import Stimulus
from vally.support.loop import run_without_loop
from vally.validation.registries import SpecRegistries

#: The arguments of `Budget.record_outcome` for each record of a page.
_ErrorOutcomes = list[tuple[str | None, str]]

# The maximum time for which a batch delays its first verdict and the handling of signals.
_TIME_SLICE_SECONDS = 0.05
# The grading time after which forking costs less than it saves.
_FORK_THRESHOLD_SECONDS = 0.01


def prepare_grader(
    session: Session,
    file: SpecFile,
    registries: SpecRegistries,
    options: GradeOptions,
    judge_model: str | None = None,
    judge_effort: str | None = None,
) -> RecordGrader:
    """Return a grader for the spec `file`. Raise `UserError` if the spec or `options` is invalid."""
    cases = build_grading_cases(
        session, file, registries, options.stimulus, StimulusSelection(), requires_stimuli=False
    )
    judge = Judge(session.services.models, file.spec.defaults, judge_model, judge_effort)
    if not options.is_dry_run:
        check_judge(session, judge, cases)
    for case in cases:
        if case.stimulus.golden_patch and options.stimulus in (None, case.stimulus.name):
            _warn_of_unreadable_patch(session, case.stimulus, file.path.parent)
    return RecordGrader(session, cases, file, judge, options)


def _warn_of_unreadable_patch(session: Session, stimulus: Stimulus, spec_directory: Path) -> None:
    from vally.spec.golden import read_golden_patch

    try:
        read_golden_patch(stimulus, spec_directory)
    except UserError as error:
        session.warn("golden-patch-unreadable", f"{stimulus.name}: {error}")


class RecordSink[Page](Protocol):
    """The destination of graded records."""

    def render_page(self, graded: list[GradedRecord]) -> Page:
        """Format the records in `graded` as one page.

        It must have no side effects, because it may run in a forked process.
        """

    async def write_page(self, page: Page, /) -> None:
        """Write a page that `render_page` returned."""


async def grade_records[Page](
    session: Session,
    grader: RecordGrader,
    batches: AsyncIterator[RecordBatch | FileRangeJob],
    sink: RecordSink[Page],
    core_count: int = 1,
) -> None:
    """Grade `batches`, and write the results to `sink` in input order.

    Args:
        session: Provides the budget and the number of workers.
        grader: Grades each record.
        batches: The input, read as the graders need it.
        sink: Renders and writes each graded batch.
        core_count: If above 1, a large input is graded in up to this many forked processes.
    """
    # One worker more than the cores, so that a fork's next batch is ready when the fork is.
    workers = session.workers if grader.needs_event_loop else core_count + (core_count > 1)
    window = max(8 * workers, 32) if grader.needs_event_loop else workers
    stages = StreamingStages(session, grader, sink, core_count)
    async with AsyncExitStack() as stack:
        stack.enter_context(stages.forks)
        if "workspace" in grader.required_evidence:
            grader.workspaces = await stack.enter_async_context(session.open_workspaces())
        if session.services.models.options.use_batches and not grader.options.is_dry_run:
            from vally.engine.batching.connection import open_batch_judging
            from vally.engine.batching.records import BatchStreamingStages

            judged_cases = [(grader.judge, list(grader.cases.values()))]
            hint = "To collect them, repeat the command with the same input."
            if scheduler := await stack.enter_async_context(open_batch_judging(session, judged_cases, hint)):
                batch_stages = BatchStreamingStages(stages, grader, scheduler)
                async with scheduler.schedule_jobs(batches) as jobs:
                    await run_pipeline(jobs, batch_stages, session.shutdown, workers=workers)
                await batch_stages.write_spooled_outputs()
                grader.report_unmatched_fields()
                return
        await run_pipeline(batches, stages, session.shutdown, workers=workers, window=window)
        grader.report_unmatched_fields()


class _ForkResult[Page](NamedTuple):
    """The pages of a job that a fork graded, and the state that its parent must merge."""

    pages: list[Page]
    outcomes: _ErrorOutcomes
    warnings: set[tuple[str, str]]
    completion: CompletionEvidence
    field_matches: FieldMatches


class StreamingStages[Page]:
    """The pipeline stages for batches of records. There is no agent to execute, and no journal."""

    def __init__(
        self, session: Session, grader: RecordGrader, sink: RecordSink[Page], core_count: int
    ) -> None:
        self.forks = ForkPool(self._grade_in_fork, core_count)
        self._session = session
        self._grader = grader
        self._sink = sink
        self._core_count = core_count
        self._grading_seconds = 0.0

    @asynccontextmanager
    async def execute(self, job: RecordBatch | FileRangeJob) -> AsyncIterator[RecordBatch | FileRangeJob]:
        """Keep the file of `job` open until it is graded."""
        with closing(job.file_range) if isinstance(job, FileRangeJob) else nullcontext():
            yield job

    async def grade(self, job: RecordBatch | FileRangeJob, emit: Emit[list[Page]]) -> None:
        """Grade `job` and pass its pages to `emit`, using a forked process for large input."""
        if isinstance(job, FileRangeJob) or (
            self._grading_seconds > _FORK_THRESHOLD_SECONDS and self._can_fork(job)
        ):
            with suppress(ForkFailedError):
                pages, outcomes, warnings, completion, field_matches = await self.forks.call(job)
                self._grader.completion.merge(completion)
                self._grader.field_matches |= field_matches
                for warning in warnings:
                    self._session.warn(*warning)
                self._record_outcomes(outcomes)
                await emit(pages)
                return
        for batch in job.iterate_batches():
            if not await self._grade_in_process(batch, emit):
                break

    async def write(self, pages: list[Page]) -> None:
        """Write each rendered batch in `pages` to the sink."""
        for page in pages:
            await self._sink.write_page(page)

    def _can_fork(self, batch: RecordBatch) -> bool:
        return self._core_count > 1 and self._grader.is_pure(batch)

    async def _grade_in_process(self, batch: RecordBatch, emit: Emit[list[Page]]) -> bool:
        """Grade `batch`, and pass its pages to `emit`. After one time slice, forks may grade the remainder.

        Return False if a shutdown interrupted the batch.
        """
        records: list[GradedRecord] = []
        values, slice_start_seconds = batch.record_values, monotonic()
        for graded_count, value in enumerate(values, 1):
            if record := await self._grader.grade_frame(batch, value):
                records.append(record)
            if (elapsed_seconds := monotonic() - slice_start_seconds) > _TIME_SLICE_SECONDS:
                self._grading_seconds += elapsed_seconds
                await self.emit_page(records, emit)
                # `emit` yields only if the writer is behind, and signals need a turn of the event loop.
                await checkpoint()
                if self._session.shutdown.reason:
                    return False
                if self._can_fork(batch):
                    parts = batched(values[graded_count:], graded_count, strict=False)
                    return await self._grade_concurrently(
                        (replace(batch, values=list(part)) for part in parts), emit
                    )
                records, slice_start_seconds = [], monotonic()
        self._grading_seconds += monotonic() - slice_start_seconds
        await self.emit_page(records, emit)
        return True

    async def _grade_concurrently(self, batches: Iterable[RecordBatch], emit: Emit[list[Page]]) -> bool:
        """Grade one of `batches` on each core at a time, and return False if a shutdown interrupted them."""

        async def collect_pages(batch: RecordBatch) -> list[Page]:
            collected_pages: list[Page] = []

            async def add_pages(pages: list[Page]) -> None:
                collected_pages.extend(pages)

            await self.grade(batch, add_pages)
            return collected_pages

        for group in batched(batches, self._core_count, strict=False):
            for pages in await anyio.gather(*map(collect_pages, group)):
                await emit(pages)
            if self._session.shutdown.reason:
                return False
        return True

    async def emit_page(self, records: list[GradedRecord], emit: Emit[list[Page]]) -> None:
        """Count the errors of `records` for `--max-errors`, and pass their page to `emit`."""
        self._record_outcomes(_list_error_outcomes(records))
        await emit([self._sink.render_page(records)])

    def _record_outcomes(self, outcomes: _ErrorOutcomes) -> None:
        for outcome in outcomes:
            self._session.budget.record_outcome(*outcome)

    def _grade_in_fork(self, job: RecordBatch | FileRangeJob) -> _ForkResult[Page]:
        async def grade_batch(batch: RecordBatch) -> list[GradedRecord]:
            return [
                record
                for value in batch.record_values
                if (record := await self._grader.grade_frame(batch, value))
            ]

        pages: list[Page] = []
        outcomes: _ErrorOutcomes = []
        warnings: set[tuple[str, str]] = set()
        self._grader.warn = lambda code, message: warnings.add((code, message))
        self._grader.completion = completion = CompletionEvidence()
        for batch in job.iterate_batches():
            records = run_without_loop(grade_batch(batch))
            pages.append(self._sink.render_page(records))
            outcomes += _list_error_outcomes(records)
        return _ForkResult(pages, outcomes, warnings, completion, self._grader.field_matches)


def _list_error_outcomes(records: list[GradedRecord]) -> _ErrorOutcomes:
    """Return the error kind and message of the `records` that count for `--max-errors`.

    Input errors are excluded, because they incur no cost.
    """
    graded = [record for record in records if record.has_new_grade]
    if not [record for record in graded if record.verdict == "error"]:
        # A single success is enough to reset the count of consecutive errors.
        graded = graded[:1]
    return [find_grader_error(record.grade) for record in graded]


class ListSink:
    """A `RecordSink` that passes each batch of graded records to `on_batch`, unformatted."""

    def __init__(self, on_batch: Emit[list[GradedRecord]]) -> None:
        self._on_batch = on_batch

    async def write_page(self, page: list[GradedRecord], /) -> None:
        """Pass `page` to `on_batch`."""
        await self._on_batch(page)

    def render_page(self, graded: list[GradedRecord]) -> list[GradedRecord]:
        """Return `graded` unchanged."""
        return graded


async def grade_sources[Rendered](
    session: Session, grader: RecordGrader, sources: Sequence[InputSource], sink: RecordSink[Rendered]
) -> None:
    """Read and grade `sources`, and write the results to `sink`. Raise `UserError` for an empty source."""

    async def validate_batches() -> AsyncGenerator[RecordBatch | FileRangeJob]:
        async for batch in input_batches:
            if batch.source.kind in ("outcome", "trajectory") and grader.options.stimulus is not None:
                raise UserError(
                    "--stimulus is for ATIF and agents' logs. A trial record names its own stimulus."
                )
            yield batch

    core_count = min(count_usable_cores(), session.workers)
    input_batches = read_batches(
        sources, one_per_batch=grader.needs_event_loop, split_files=core_count > 1 and grader.is_always_pure
    )
    async with aclosing(input_batches), aclosing(validate_batches()) as batches:
        await grade_records(session, grader, batches, sink, core_count)
    if not session.shutdown.reason and (
        empty_names := [source.name for source in sources if not source.is_recognized]
    ):
        raise UserError(
            f"{', '.join(empty_names)}: nothing to grade. "
            "Give trial records, trajectories, ATIF or an agent's log, or else conversations or spans. "
            "A table must be a named file, such as rows.csv, and cannot be piped."
        )
