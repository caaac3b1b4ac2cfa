"""`run_plans`, and the pipeline stages that execute, grade and report each trial.

Each trial is executed, graded and reported once, regardless of the number of resumes.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, nullcontext
from typing import TYPE_CHECKING, Literal

from msgspec.structs import replace

from actors.messages import Emit
from actors.pipeline import run_pipeline
from transports.errors import Failure
from vally.engine.adaptive_scheduler import AdaptiveScheduler
from vally.engine.attempt_runner import AttemptRunner, Execution, RunnerFactory
from vally.engine.fixtures import pin_fixtures
from vally.engine.grading import find_grader_error
from vally.engine.hooks import run_hooks
from vally.engine.masking import find_case_secrets, mask_result
from vally.engine.options import RunOptions
from vally.engine.plan import Plan, PlannedTrial, RecordedTrial, RegradedSource, Unsupported
from vally.engine.planning.fingerprints import add_workspace_writers
from vally.engine.planning.preflight import run_preflight_checks
from vally.engine.reporter import ReportDispatcher, Reporter
from vally.engine.run import FinishedTrial, Run
from vally.engine.session import Session
from vally.engine.storage.files import StateFile
from vally.engine.storage.journal_index import ExecutedEntry, GradedEntry
from vally.engine.storage.run_directory import (
    RunDirectoryOptions,
    open_run_directory,
    open_temporary_run_directory,
)
from vally.records.results import Grade, TrialResult
from vally.spec.diagnostics import Diagnostic

if TYPE_CHECKING:
    from vally.engine.batching.trials import TrialBatches

#: With `order="plan"`, this many trials for each worker may finish ahead of a slow trial.
_WINDOW_PER_WORKER = 8

type _Stage = Literal["execute", "grade"]
#: A trial as scheduled, its execution, and its masked result as the journal has it.
type _JournaledExecution = tuple[PlannedTrial, Execution, TrialResult]


async def run_plans(
    session: Session,
    plans: Sequence[Plan],
    directory_options: RunDirectoryOptions | None,
    options: RunOptions,
    reporters: Sequence[Reporter],
) -> Run:
    """Execute, grade and report the trials of `plans`.

    Args:
        session: Provides the services, the budget and the number of workers.
        plans: The evals to run.
        directory_options: The run directory to create or resume. If None, the run is not saved.
        options: The stages, retries and cluster to use.
        reporters: Receive each result once it is in the journal.

    Raises:
        UserError: A program, key or price is missing, or the run cannot be resumed.
    """
    cluster = options.cluster if options.should_execute_agents else None
    await run_preflight_checks(
        session,
        plans,
        is_grading=options.should_run_graders,
        is_executing=options.should_execute_agents and not cluster,
    )
    async with AsyncExitStack() as stack:
        batches = None
        if session.services.models.options.use_batches and options.should_run_graders:
            from vally.engine.batching.trials import open_trial_batches

            batches = await stack.enter_async_context(open_trial_batches(session, plans, options))
        create_runner: RunnerFactory = AttemptRunner
        if cluster:
            from vally.engine.cluster.connection import connect_to_cluster

            create_runner = await stack.enter_async_context(connect_to_cluster(cluster, session, plans))
        directory = stack.enter_context(
            open_run_directory(directory_options, plans)
            if directory_options
            else open_temporary_run_directory()
        )
        if directory_options and directory_options.resume and not directory.is_resumed:
            message = f"{directory_options.parent} has no unfinished run, so this is a new one."
            session.warn("nothing-to-resume", message)
        run = Run(session, plans, directory, options)
        workspaces = await stack.enter_async_context(session.open_workspaces())
        for plan in plans:
            workspaces.exclude_variables(plan.judge.key_variables if plan.judge else ())
            if not plan.has_registered_secrets:
                session.services.secrets.add(find_case_secrets(plan.cases))
        runner = create_runner(session, workspaces, options, directory.manifest.run_id, directory.path)
        dispatcher = ReportDispatcher(run, [*reporters, StateFile()] if directory_options else reporters)
        await _run_trials(run, TrialStages(run, runner, dispatcher, batches), dispatcher)
    return run


async def _run_trials(run: Run, stages: TrialStages, dispatcher: ReportDispatcher) -> None:
    session = run.session
    hooks = [
        (plan.path, plan.hooks) for plan in run.plans if any(not case.skip_reason for case in plan.cases)
    ]
    # The reports are finished after the teardown hooks, which can fail the run.
    async with AsyncExitStack() as stack, run_hooks(session, hooks):
        # A setup hook may create fixtures, and a rejected resume must not rewrite any report.
        if run.directory.manifest.plans and not session.shutdown.reason:
            await pin_fixtures(run)
        stack.push_async_callback(dispatcher.finish_reporters)
        await dispatcher.start_reporters(lambda trial, stored: stages.find_next_stage(trial, stored) is None)
        session.budget.enforce_limits()
        async with stages.open_trials() as trials:
            await run_pipeline(
                trials,
                stages,
                session.shutdown,
                workers=session.workers,
                grader_count=run.options.grader_count,
                window=_WINDOW_PER_WORKER * session.workers if run.options.order == "plan" else None,
            )


class TrialStages:
    """The pipeline stages for trials. Each stage journals its result before it passes the result on."""

    def __init__(
        self, run: Run, runner: AttemptRunner, dispatcher: ReportDispatcher, batches: TrialBatches | None
    ) -> None:
        self._run = run
        self._batches = batches
        self._session = run.session
        self._options = run.options
        self._runner = runner
        self._dispatcher = dispatcher
        self._scheduler = AdaptiveScheduler(run.is_trial_required)

    @asynccontextmanager
    async def open_trials(self) -> AsyncIterator[AsyncGenerator[PlannedTrial]]:
        """Yield a generator of each trial with a pending stage, once the scheduler releases it."""
        async with (
            aclosing(self._scheduler.release_trials(self._iterate_pending_trials())) as new_trials,
            self._batches.schedule_trials(new_trials) if self._batches else nullcontext(new_trials) as trials,
        ):
            yield trials

    @asynccontextmanager
    async def execute(self, trial: PlannedTrial) -> AsyncIterator[_JournaledExecution]:
        """Run the agent of `trial`, or load its stored result if only its grading is left."""
        run = self._run
        with run.time_trial(trial):
            stored = run.directory.index.read_result(trial.number)
            if recorded := self._load_recorded_trial(trial, stored):
                execution = Execution(trial.load_row(), *recorded, is_stored=True)
                yield trial, execution, recorded.result
                return
            if stored and stored.status == "success" and (unsaved := self._prepare_rerun(trial, stored)):
                yield trial, Execution(trial, unsaved), unsaved
                return
            self._dispatcher.report_trial_start(trial)
            is_rerun = bool(stored and (stored.rerun or trial.compute_verdict(stored) == "failed"))

            def save_attempt(result: TrialResult) -> TrialResult:
                masked = mask_result(replace(result, rerun=is_rerun), self._session.services.secrets)
                masked = run.save_result(trial, ExecutedEntry(trial.number, masked), masked)
                run.record_usage()
                return masked

            # An attempt is journaled before its retry too, so that a kill does not erase its error.
            earlier_attempts = stored.list_failed_attempts() if stored else []
            async with self._runner.execute_trial(
                trial.load_row(), earlier_attempts, save_attempt
            ) as execution:
                masked = save_attempt(execution.result)
                await self._dispatcher.report_execution(trial, execution.attempts, masked)
                yield trial, execution, masked

    async def grade(self, journaled: _JournaledExecution, emit: Emit[FinishedTrial]) -> None:
        """Grade an executed trial, and count its outcome against the budget and `--max-errors`."""
        trial, _, result = journaled
        budget = self._session.budget
        if self._options.should_run_graders and self._run.should_grade(trial, result):
            graded = await self._grade_trial(journaled)
            self._run.record_usage()
            if graded is None:
                return
            result, grade = graded
            budget.record_outcome(*find_grader_error(grade))
        else:
            if self._batches:
                self._batches.finish_ungraded_trial(trial)
            if result.status == "success" or (result.status == "error" and self._should_count_error(trial)):
                budget.record_outcome(result.error_kind, result.error or "")
        await emit((trial, result))

    async def _grade_trial(self, journaled: _JournaledExecution) -> tuple[TrialResult, Grade] | None:
        """Grade and journal a trial. Return its result and its grade, or None if it waits for a batch."""
        trial, first_execution, result = journaled

        async def grade_and_save(execution: Execution) -> tuple[TrialResult, Grade]:
            grade = await self._runner.grade_execution(execution)
            return self._save_grade(trial, result, grade), grade

        def load_execution(stored: TrialResult) -> Execution:
            recorded = self._load_recorded_trial(trial, stored)
            assert recorded
            return Execution(first_execution.trial, *recorded, is_stored=True)

        if self._batches:
            return await self._batches.grade_trial(first_execution, grade_and_save, load_execution)
        return await grade_and_save(first_execution)

    async def write(self, finished_trial: FinishedTrial) -> None:
        """Send the result in `finished_trial` to the reporters, and notify the scheduler."""
        trial, result = finished_trial
        await self._dispatcher.report_result(trial, result)
        self._scheduler.mark_trial_finished(trial)

    def find_next_stage(self, trial: PlannedTrial, stored: TrialResult | None) -> _Stage | None:
        """Return the stage at which this invocation starts `trial`, or None if no stage is pending."""
        # `--rerun error` must not mistake a waiting grader for an error.
        if self._batches and self._batches.is_deferred(trial):
            return "grade"
        resume = self._options.resume
        if resume.test_ids is not None and trial.test_id not in resume.test_ids:
            return None
        stage: _Stage | None
        if (
            stored is None
            or stored.status == "error"
            or trial.compute_verdict(stored) == resume.rerun_verdict
        ):
            stage = "execute"
        else:
            stage = "grade" if self._run.should_grade(trial, stored) else None
        if resume.stage and resume.repeats_stage and (resume.stage == "execute" or stage is None):
            return resume.stage
        return stage if resume.stage in (None, stage) else None

    def _iterate_pending_trials(self) -> Iterator[PlannedTrial]:
        for trial in self._run.schedule:
            # An executed trial with no stage left has already been reported.
            if not self._dispatcher.is_reported(trial) and (
                self._run.directory.index.has_result(trial.number)
                or self.find_next_stage(trial, None) == "execute"
            ):
                yield trial

    def _should_count_error(self, trial: PlannedTrial) -> bool:
        """Return whether an execution error of `trial` counts for `--max-errors`.

        Errors of regraded and unsupported trials are excluded, because they incur no cost.
        """
        return self._options.counts_execution_errors and not isinstance(
            trial.case.source, RegradedSource | Unsupported
        )

    def _load_recorded_trial(self, trial: PlannedTrial, stored: TrialResult | None) -> RecordedTrial | None:
        """Return the recorded result of `trial` if only grading is pending, or else None.

        The result is `stored`, or is imported from a previous run.
        """
        run = self._run
        if stored and self.find_next_stage(trial, stored) == "grade":
            # Other graders may cost money, or need a lost workspace, so they run only if an error needs them.
            details = [] if self._options.resume.repeats_stage else stored.details
            pending = add_workspace_writers(
                trial.case, [index for index, detail in enumerate(details) if detail.has_error]
            )
            reused_results = {index: detail for index, detail in enumerate(details) if index not in pending}
            return RecordedTrial(replace(stored, grade_result=None), reused_results)
        if not isinstance(source := trial.case.source, RegradedSource):
            return None
        result, previous_results = source.import_trial(
            trial, run.directory.manifest.run_id, run.directory.path
        )
        result = mask_result(result, self._session.services.secrets)
        return RecordedTrial(
            run.save_result(trial, ExecutedEntry(trial.number, result), result), previous_results
        )

    def _prepare_rerun(self, trial: PlannedTrial, stored: TrialResult) -> TrialResult | None:
        """Move the files of `trial` to a backup directory, and return None.

        If that fails, return an error record that replaces `stored`, so that no file is overwritten.
        """
        try:
            self._run.reruns.back_up_files(trial)
        except (Failure, OSError) as error:
            return self._run.record_unsaved_result(trial, stored, error)
        return None

    def _save_grade(self, trial: PlannedTrial, result: TrialResult, grade: Grade) -> TrialResult:
        """Journal `grade`, unless it is an error that would replace a valid grade."""
        is_repeated_error = self._options.resume.repeats_stage and grade.has_error
        stored = self._run.directory.index.read_result(trial.number) if is_repeated_error else None
        if stored and stored.grade_result and not stored.grade_result.has_error:
            _, reason = find_grader_error(grade)
            message = f"{trial.title} keeps its previous grade, because grading it again failed: {reason}"
            self._session.services.notify(Diagnostic("error", "grade-not-replaced", message))
            return stored
        return self._run.save_result(
            trial, GradedEntry(trial.number, grade), replace(result, grade_result=grade)
        )
