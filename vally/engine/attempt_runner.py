"""Executes one trial: prepares its workspace, runs the agent with retries, and saves its files."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from time import monotonic, time_ns

from msgspec import Struct
from msgspec.structs import replace

from transports.errors import Failure
from vally.engine.conversation import AgentConversation
from vally.engine.grading import grade_submission
from vally.engine.hidden_paths import find_excluded_paths, find_hidden_paths
from vally.engine.options import RetryPolicy, RunOptions, retry_agent
from vally.engine.plan import Case, PlannedTrial, RecordedSource, RegradedSource, Skipped, Unsupported
from vally.engine.session import Session
from vally.engine.storage.trial_files import PATCH_FILE, TrialFiles, rotate_directory, wrap_save_errors
from vally.errors import UserError, unwrap_exception_group
from vally.executors.base import Task
from vally.graders.base import Submission
from vally.graders.grader_set import ReusedResults
from vally.records.results import ErrorSource, FailedAttempt, Grade, SavedWorkspace, TrialResult
from vally.records.trajectory import Trajectory
from vally.records.transcript import Transcript
from vally.support.clock import get_timestamp
from vally.support.error_format import format_error
from vally.support.json_codec import encode_json
from vally.workspaces.filesystem import run_tree_operation
from vally.workspaces.workspace import Workspace, WorkspaceManager

_INFRASTRUCTURE_KINDS = frozenset({"rate-limit", "connection", "lost", "setup", "storage"})
_NO_RETRY_POLICY = RetryPolicy(max_retries=0)


class TrialAttempt(Struct):
    """One attempt at a trial. Times are nanoseconds since the epoch."""

    start_ns: int
    end_ns: int = 0
    error_kind: str | None = None
    error: str | None = None
    error_source: ErrorSource | None = None


class Execution(Struct):
    """An executed trial, before its secrets are masked."""

    trial: PlannedTrial
    result: TrialResult
    #: The results of the graders that have already run. None if `result` has not been masked.
    reused_results: ReusedResults | None = None
    #: Whether `result` was read from storage, so that its workspace must be restored.
    is_stored: bool = False
    attempts: list[TrialAttempt] = []
    #: The source of an error whose kind does not determine it. It is `agent` once the agent has started.
    default_error_source: ErrorSource = "infrastructure"

    def get_error_source(self, error: Exception) -> ErrorSource:
        """Return whether `error` is attributed to the agent or to the infrastructure."""
        cause = unwrap_exception_group(error)
        if isinstance(cause, Failure) and cause.kind in _INFRASTRUCTURE_KINDS:
            return "infrastructure"
        return self.default_error_source


class AttemptRunner:
    """Runs trials on this machine. A trial's failure becomes its record, and is never raised."""

    def __init__(
        self,
        session: Session,
        workspaces: WorkspaceManager,
        options: RunOptions,
        run_id: str,
        run_directory: Path,
    ):
        self._session = session
        self._workspaces = workspaces
        self._options = options
        self._run_id = run_id
        self._run_directory = run_directory
        self._files = TrialFiles(session, run_directory)
        # With several runs, the other trials are the repetitions, so only a lost node is retried.
        self._repeated_trial_policy = replace(options.retry, should_retry=lambda error: error.kind == "lost")

    @asynccontextmanager
    async def execute_trial(
        self,
        trial: PlannedTrial,
        earlier_attempts: Sequence[FailedAttempt] = (),
        on_retry: Callable[[TrialResult], object] | None = None,
    ) -> AsyncIterator[Execution]:
        """Execute `trial` with retries and yield the execution. The workspace exists until the block exits.

        Args:
            trial: The trial to execute.
            earlier_attempts: The trial's failed attempts in previous invocations.
            on_retry: Receives the error record of each attempt that is about to be retried.
        """
        execution, case = Execution(trial, build_empty_result(trial, self._run_id)), trial.case
        result, started_at = execution.result, get_timestamp()
        result.earlier_attempts = list(earlier_attempts)
        match case.source:
            case Skipped(reason):
                result.status, result.skip_reason = "skipped", reason
                yield execution
            case RecordedSource(read_trajectory):
                execution.default_error_source = "agent"
                try:
                    result.trajectory = read_trajectory()
                except (Failure, UserError, OSError) as error:
                    self._set_error(execution, error)
                yield execution
            case _:
                async with AsyncExitStack() as workspace_stack:
                    attempt = partial(self._run_and_record_attempt, execution, workspace_stack)
                    save_attempt = partial(on_retry, result) if on_retry else None
                    policy = self._select_retry_policy(trial)
                    try:
                        await retry_agent(attempt, trial.title, self._session, policy, save_attempt)
                    except Exception as error:
                        self._set_error(execution, error)
                    if trial.case_directory:
                        self._files.save_metadata(trial, result, started_at)
                    yield execution

    def _select_retry_policy(self, trial: PlannedTrial) -> RetryPolicy:
        if trial.plan.agent and not trial.plan.agent.executor.is_restartable:
            return _NO_RETRY_POLICY
        return self._options.retry if trial.case.trials.count == 1 else self._repeated_trial_policy

    def get_retained_path(self, trial: PlannedTrial) -> Path | None:
        """Return the path at which the workspace of `trial` is retained, or None if it is temporary."""
        path, has_several_trials = (
            trial.case.output.workspace_path,
            trial.case.trials.count > 1 and not self._options.in_place,
        )
        return path / f"trial-{trial.index}" if path and has_several_trials else path

    async def _run_and_record_attempt(self, execution: Execution, stack: AsyncExitStack) -> None:
        result, attempt, start_seconds = execution.result, TrialAttempt(time_ns()), monotonic()
        if execution.attempts:
            result.earlier_attempts = result.list_failed_attempts()
            result.status, result.error, result.error_source, result.error_kind = "success", None, None, None
        execution.attempts.append(attempt)
        execution.default_error_source = "infrastructure"
        try:
            if isinstance(source := execution.trial.case.source, Unsupported):
                raise Failure(source.reason)
            await self.run_attempt(execution, stack)
        except Exception as error:
            self._set_error(execution, error)
            attempt.error_kind, attempt.error = result.error_kind, result.error
            attempt.error_source = result.error_source
            raise
        finally:
            attempt.end_ns = time_ns()
            result.duration_ms = round(
                self._get_attempt_seconds(execution, monotonic() - start_seconds) * 1000
            )

    def _get_attempt_seconds(self, execution: Execution, elapsed_seconds: float) -> float:
        """Return the part of `elapsed_seconds` that counts as the duration of the last attempt."""
        return elapsed_seconds

    def _set_error(self, execution: Execution, error: Exception) -> None:
        result = execution.result
        result.error_kind, message = describe_error(error)
        result.status, result.error = "error", self._session.services.secrets.mask(message)
        result.error_source = execution.get_error_source(error)
        if result.error_kind == "storage":
            self._session.report_save_failure(Failure(message))

    async def run_attempt(self, execution: Execution, stack: AsyncExitStack) -> None:
        """Run the agent once, and store its result in `execution`.

        `stack` owns the workspace. `ClusterRunner` overrides this method.
        """
        trial, result, in_place = execution.trial, execution.result, self._options.in_place
        plan, case, source = trial.plan, trial.case, trial.case.agent_source
        if not source.needs_workspace:
            await self._run_conversation(
                execution, self._workspaces.current_directory_workspace, self._run_directory
            )
            return
        await stack.aclose()
        result.trajectory = None
        with wrap_save_errors("the trial's files"):
            rotate_directory(self._run_directory / trial.directory)
        retained_path = self.get_retained_path(trial)
        if in_place and plan.user_defaults and retained_path:
            _require_spec_outside(retained_path, plan.path)
        track_diff = (case.output.saves_patch and not in_place) or _should_record_diff(case)
        environment = case.environment
        if source.has_skills_in_workspace:
            environment = replace(environment, skills=list(map(str, source.skills)))
        workspace = await stack.enter_async_context(
            self._workspaces.prepare_workspace(
                environment,
                plan.agent_directory,
                skills=source.skills,
                retained_path=retained_path,
                in_place=in_place,
                track_diff=track_diff,
                hidden_paths=find_hidden_paths(plan, case, self._run_directory),
                excluded_paths=find_excluded_paths(plan),
            )
        )
        result.workspace_path = str(workspace.path) if retained_path else None
        try:
            trajectory = await self._run_conversation(
                execution, workspace, self._run_directory / trial.directory
            )
        finally:
            if result.trajectory:
                self._files.save_missing_event_log(trial, result.trajectory)
        if track_diff:
            with wrap_save_errors("the workspace's patch"):
                await self._save_diff(execution, workspace)
        if case.stimulus.artifacts:
            await self._files.save_artifacts(trial, workspace.path)
        if source.on_finish:
            with wrap_save_errors("the agent's output files"):
                await run_tree_operation(
                    [workspace.path],
                    source.on_finish,
                    trajectory,
                    workspace.path,
                    self._run_directory / trial.directory,
                )
        if retained_path and case.output.saves_patch:
            await self._save_digest(execution, workspace)

    async def _run_conversation(
        self, execution: Execution, workspace: Workspace, log_directory: Path
    ) -> Trajectory:
        trial, result = execution.trial, execution.result
        plan, case = trial.plan, trial.case
        assert plan.agent is not None
        source = case.agent_source
        task = Task(
            case.stimulus,
            case.environment,
            workspace.path
            if any(map(plan.path.is_relative_to, source.hidden_directories))
            else plan.agent_directory,
            workspace,
            plan.model,
            plan.agent.effort,
            log_directory,
            Transcript(plan.executor_name, plan.model or "unknown"),
            self._session.services,
        )
        user = None
        if case.stimulus.user and plan.user_defaults:
            from vally.engine.simulated_user import UserSimulator

            services, budget = self._session.services, self._session.budget
            user = UserSimulator(case.stimulus.user, plan.user_defaults, services, budget.compute_trial_cost)
        conversation = AgentConversation(
            plan.agent.executor, task, needs_turn_diffs=case.graders.needs_turn_diffs, user=user
        )
        execution.default_error_source = "agent"
        try:
            await conversation.run(source.timeout)
        finally:
            if user and user.failure:
                execution.default_error_source = "infrastructure"
            result.trajectory = conversation.build_trajectory()
            if self._options.counts_agent_usage:
                self._session.budget.add_usage(result.trajectory)
            _require_serializable(result)
        return result.trajectory

    async def _save_diff(self, execution: Execution, workspace: Workspace) -> None:
        trial, result = execution.trial, execution.result
        assert result.trajectory is not None
        try:
            diff = await workspace.compute_diff()
        except Failure as error:
            result.trajectory.diff_error = str(error)
            if trial.case.output.saves_patch and not self._options.in_place:
                raise
            return
        if _should_record_diff(trial.case):
            result.trajectory.diff = diff.text
        patch = self._session.services.secrets.mask_bytes(diff.patch)
        result.redacted = patch != diff.patch
        self._files.save_file(trial, PATCH_FILE, patch)
        if not self._options.in_place:
            result.saved_workspace = self._build_saved_workspace(trial)

    async def _save_digest(self, execution: Execution, workspace: Workspace) -> None:
        from vally.engine.retained_workspaces import DIGEST_FILE, compute_digest

        trial = execution.trial
        digest = await compute_digest(workspace.path, trial.plan.path, is_in_place=self._options.in_place)
        with wrap_save_errors("the workspace's digest"):
            self._files.save_file(trial, DIGEST_FILE, encode_json(digest))
        # An in-place trial may have no patch, but the digest is found by the patch's path.
        execution.result.saved_workspace = self._build_saved_workspace(trial)

    def _build_saved_workspace(self, trial: PlannedTrial) -> SavedWorkspace:
        skills = [str(skill) for skill in trial.case.agent_source.skills]
        return SavedWorkspace(str(self._run_directory), str(trial.directory / PATCH_FILE), skills)

    async def grade_execution(self, execution: Execution) -> Grade:
        """Run the graders on the trajectory of `execution`, and return the masked grade."""
        plan, case, result = execution.trial.plan, execution.trial.case, execution.result
        assert result.trajectory is not None
        backend = self._session.services.backend
        submission = Submission(
            result.trajectory, case.stimulus, plan.spec_directory, self._run_directory, backend, plan.judge
        )
        submission.is_masked = result.redacted and execution.reused_results is not None
        submission.patch_path = result.saved_workspace.patch if result.saved_workspace else None
        saved_workspace = result.saved_workspace if execution.is_stored else None
        run_directory = self._run_directory
        if isinstance(case.source, RegradedSource) and case.source.get_run_directory:
            run_directory = case.source.get_run_directory(execution.trial)
        return await grade_submission(
            self._session,
            case,
            submission,
            reused_results=execution.reused_results,
            saved_workspace=saved_workspace and replace(saved_workspace, run_dir=str(run_directory)),
            is_retained=execution.is_stored and bool(result.workspace_path),
            workspaces=self._workspaces,
            agent_directory=plan.agent_directory,
        )


#: Takes the arguments of `AttemptRunner`.
type RunnerFactory = Callable[[Session, WorkspaceManager, RunOptions, str, Path], AttemptRunner]


def _require_spec_outside(workspace_path: Path, spec_path: Path) -> None:
    if spec_path.parent.resolve().is_relative_to(workspace_path.resolve()):
        raise Failure(
            f"--in-place: the agent could read the simulated user's instructions in {spec_path}. "
            "Move the spec out of the workspace.",
            "setup",
        )


def _should_record_diff(case: Case) -> bool:
    return case.output.includes_diff or "diff" in case.graders.reads


def _require_serializable(result: TrialResult) -> None:
    """Raise `Failure` and clear `result.trajectory` if it is not JSON-serializable.

    An invalid value from a plugin then fails only this trial.
    """
    try:
        encode_json(result.trajectory)
    except (TypeError, UnicodeEncodeError, RecursionError) as error:
        result.trajectory = None
        raise Failure(f"the executor recorded a value that is not JSON-serializable: {error}") from None


def build_empty_result(trial: PlannedTrial, run_id: str) -> TrialResult:
    """Return the record of `trial` with its identifiers, but without a trajectory or a grade."""
    plan, has_several_trials = trial.plan, trial.case.trials.count > 1
    return TrialResult(
        run_id=run_id,
        item_id=trial.id,
        eval_name=plan.name,
        eval_file_path=str(plan.path),
        variant=plan.variant,
        stimulus=trial.case.stimulus.name,
        model=plan.model,
        trial_index=trial.index if has_several_trials else None,
        total_trials=trial.case.trials.count if has_several_trials else None,
        shard_key=trial.shard_key,
        experiment=plan.experiment and plan.experiment | {"runId": run_id},
        status="success",
        duration_ms=0,
        grade_result=None,
        trajectory=None,
    )


def describe_error(error: Exception) -> tuple[str, str]:
    """Return the kind and the message of `error`.

    The kind of an exception other than `Failure` and `UserError`, such as a plugin's, is its class
    name.
    """
    cause = unwrap_exception_group(error)
    is_expected = isinstance(cause, Failure | UserError)
    return getattr(cause, "kind", "other") if is_expected else type(cause).__name__, format_error(cause)
