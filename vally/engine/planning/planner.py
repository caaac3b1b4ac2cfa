"""Builds plans from a loaded spec and the flags that override it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from vally.datasets.selection import StimulusSelection
from vally.engine.gates import apply_gate_flags
from vally.engine.masking import find_spec_secrets
from vally.engine.plan import (
    DEFAULT_TIMEOUT_SECONDS,
    AgentConfig,
    AgentSource,
    Case,
    OutputLayout,
    Plan,
    Skipped,
    TrialPolicy,
    TrialSource,
    list_distinct_cases,
    to_file_name,
)
from vally.engine.planning.cases import iterate_cases
from vally.engine.planning.executor_assignment import build_flag_executor
from vally.engine.planning.fingerprints import Fingerprinter
from vally.engine.planning.preflight import check_features
from vally.engine.session import Session
from vally.engine.storage.run_directory import RESERVED_NAMES
from vally.executors.base import Executor
from vally.graders.grader_set import GraderSet
from vally.judges.judge import Judge
from vally.spec.diagnostics import Problem, SpecError, raise_on_errors
from vally.spec.environment import EMPTY_ENVIRONMENT, Environment
from vally.spec.load import SpecFile
from vally.spec.model import Defaults, ExecutorChoice, Scoring, Stimulus
from vally.spec.resolve import require_valid_environments
from vally.support.durations import parse_duration
from vally.support.text import format_count, suggest_name
from vally.validation.executor import build_executor
from vally.validation.registries import SpecRegistries
from vally.validation.skill_references import check_skill_references
from vally.validation.spec import check_spec

# The time that an agent has to stop after `max_agent_duration`.
_STOP_GRACE_SECONDS = 30.0


class PlanOverrides(Struct, frozen=True):
    """The flags of `eval` that override the spec. None keeps the spec's value."""

    executor: str | None = None
    #: Merged into the spec's executor config, unless `executor` replaces the executor.
    executor_config: Mapping[str, Any] = {}
    models: Sequence[str] = ()
    runs: int | None = None
    timeout: float | None = None
    threshold: float | None = None
    min_pass_rate: float | None = None
    effort: str | None = None
    judge_model: str | None = None
    judge_effort: str | None = None
    skills: Sequence[Path] = ()
    selection: StimulusSelection = StimulusSelection()
    grader_plugins: Sequence[str] = ()
    executor_plugins: Sequence[str] = ()
    validate: bool = True
    #: Whether to warn about a grader that names a skill which the agent is not given.
    checks_skills: bool = True
    #: False for a run that is not saved, and so is never resumed or graded again.
    fingerprint: bool = True
    output: OutputLayout = OutputLayout()


def resolve_executor_choice(defaults: Defaults, overrides: PlanOverrides) -> ExecutorChoice:
    """Return the executor of `defaults`, with the name and the config of `overrides` applied."""
    choice = defaults.executor_choice
    if overrides.executor not in (None, choice.name):
        choice = ExecutorChoice(overrides.executor or "")
    return ExecutorChoice(choice.name, choice.config | dict(overrides.executor_config))


class Planner:
    """Builds the plans of specs under one set of overrides."""

    def __init__(self, session: Session, overrides: PlanOverrides) -> None:
        self._session = session
        self._overrides = overrides
        self._fingerprinter = Fingerprinter()

    def build_plans(
        self, file: SpecFile, registries: SpecRegistries | None = None, variant: str = "main"
    ) -> list[Plan]:
        """Return a plan for each model.

        If the spec cannot run, its diagnostics are reported and each plan has an `error`.
        """
        self._session.services.secrets.add(find_spec_secrets(file))
        spec, overrides = file.spec, self._overrides
        if to_file_name(spec.name).casefold() in RESERVED_NAMES:
            problem = Problem(
                ("name",), "a run directory has a file of this name. Rename the eval.", "reserved-eval-name"
            )
            raise SpecError([file.to_diagnostic(problem)])
        registries = registries or SpecRegistries.from_spec(
            file, overrides.grader_plugins, overrides.executor_plugins
        )
        models: Sequence[str | None] = overrides.models or [spec.defaults.model]
        try:
            return self._build_runnable_plans(file, registries, variant, models)
        except SpecError as error:
            for diagnostic in error.diagnostics:
                self._session.services.notify(
                    diagnostic if diagnostic.file else replace(diagnostic, file=str(file.path))
                )
            message = self._session.services.secrets.mask(str(error))
            return [
                Plan(
                    name=spec.name,
                    path=file.path,
                    variant=variant,
                    model=model,
                    stimuli_total=len(spec.stimuli),
                    error=message,
                )
                for model in models
            ]

    def _build_runnable_plans(
        self, file: SpecFile, registries: SpecRegistries, variant: str, models: Sequence[str | None]
    ) -> list[Plan]:
        overrides = self._overrides
        spec = apply_gate_flags(file.spec, overrides.threshold, overrides.min_pass_rate)
        choice = resolve_executor_choice(spec.defaults, overrides)
        if overrides.executor_config:
            flag_spec = replace(spec, defaults=replace(spec.defaults, executor=choice))
            self._session.services.secrets.add(find_spec_secrets(file.with_spec(flag_spec)))
        effort = overrides.effort or spec.defaults.reasoning_effort or os.environ.get("EVAL_REASONING_EFFORT")
        executor = (
            build_flag_executor(choice, registries.executors)
            if overrides.executor_config
            else _build_executor(choice, file, registries)
        )
        agent = AgentConfig(choice.name, executor, effort or None)
        require_valid_environments(spec, file.project)
        if overrides.validate:
            self._validate_spec(file, registries, uses_spec_executor=choice == spec.defaults.executor_choice)
        for problem in check_skill_references(file, overrides.skills) if overrides.checks_skills else ():
            self._session.services.notify(file.to_diagnostic(problem))
        if file.spec.scoring is None and overrides.threshold is not None:
            self._session.warn(
                "scoring-defaults-applied", f"{spec.name} has no `scoring`, so its graders weigh the same."
            )
        scoring = spec.scoring or Scoring()
        trials = TrialPolicy(count=overrides.runs or spec.defaults.runs or 1, threshold=scoring.threshold)
        cases = self._build_cases(file.with_spec(spec), registries, agent, trials)
        needs_judge = any(
            grader.kind == "llm" for case in list_distinct_cases(cases) for _, grader in case.graders.entries
        )
        judge = Judge(
            self._session.services.models, spec.defaults, overrides.judge_model, overrides.judge_effort
        )
        users = [
            case.stimulus.user
            for case in list_distinct_cases(cases)
            if case.stimulus.user and isinstance(case.source, AgentSource)
        ]
        user_defaults = _build_user_defaults(judge, spec.defaults) if users else None
        user_settings = (
            {"simulated user's model": judge.identity["model"]}
            if any(not user.model for user in users)
            else {}
        )
        row_count = sum(bool(case.rows) for case in cases)
        plans = [
            Plan(
                name=spec.name,
                path=file.path,
                variant=variant,
                model=model,
                agent=agent,
                # Users share the judge's API key, which an agent does not inherit if the plan has a judge.
                judge=judge if needs_judge or users else None,
                user_defaults=user_defaults,
                cases=list(map(replace, cases)) if index else cases,
                threshold=scoring.threshold,
                stimuli_total=row_count + sum(not stimulus.dataset for stimulus in spec.stimuli),
                settings={
                    "executor config": choice.config,
                    "scoring": (replace(scoring, timeout=None), scoring.threshold),
                    "judge model": overrides.judge_model or spec.defaults.judge_model,
                    "--skill-dir": [skill.name for skill in overrides.skills],
                    **user_settings,
                },
                hooks=spec.hooks,
                has_registered_secrets=True,
            )
            for index, model in enumerate(models)
        ]
        return list(map(self._fingerprinter.add_fingerprints, plans)) if overrides.fingerprint else plans

    def _validate_spec(self, file: SpecFile, registries: SpecRegistries, *, uses_spec_executor: bool) -> None:
        diagnostics = (
            diagnostic
            for diagnostic in check_spec(file, registries)
            if uses_spec_executor or diagnostic.path[:2] != ("defaults", "executor")
        )
        for warning in raise_on_errors(diagnostics):
            self._session.services.notify(warning)

    def _build_cases(
        self, file: SpecFile, registries: SpecRegistries, agent: AgentConfig, trials: TrialPolicy
    ) -> list[Case]:
        selection, cases = self._overrides.selection, list[Case]()
        # The rows of a data set share a source, unless they differ in what it depends on.
        sources: dict[object, TrialSource] = {}
        for case, loaded in iterate_cases(self._session, file, registries, selection):
            graders = loaded.graders
            key = (case.source_name, loaded.stimulus.max_turn_count > 1, frozenset(graders.reads))
            if (source := sources.get(key)) is None:
                stimulus = replace(loaded.stimulus, name=case.source_name)
                source = sources[key] = self._build_source(file, agent, stimulus, graders)
            case_trials = replace(trials, count=1) if isinstance(source, Skipped) else trials
            cases.append(replace(case, source=source, trials=case_trials, output=self._overrides.output))
        has_dataset = any(stimulus.dataset for stimulus in file.spec.stimuli)
        if selection.tags and not has_dataset and len(cases) < len(file.spec.stimuli):
            total = format_count(len(file.spec.stimuli), "stimulus", "stimuli")
            message = f"{file.spec.name}: {selection.tags} selects {len(cases)} of {total}."
            self._session.warn("stimuli-filtered", message)
        return cases

    def _build_source(
        self, file: SpecFile, agent: AgentConfig, stimulus: Stimulus, graders: GraderSet
    ) -> TrialSource:
        overrides, supported_executors = self._overrides, stimulus.supported_executors
        if supported_executors is not None and agent.name not in supported_executors:
            reason = f"it supports only {', '.join(supported_executors)}, and the executor is {agent.name}"
            self._session.warn("executor-skip", f"{stimulus.name} is skipped: {reason}.")
            return Skipped(reason)
        return check_features(agent, stimulus, graders, self._session.services.notify) or AgentSource(
            timeout=next(_iterate_timeouts(overrides.timeout, stimulus, file.spec.defaults.timeout)) or None,
            skills=overrides.skills,
            needs_workspace=agent.executor.needs_workspace or _uses_files(stimulus, graders),
        )


def _build_user_defaults(judge: Judge, defaults: Defaults) -> Defaults:
    """Return the resolved settings of `judge` as plain data, which a cluster node can receive."""
    return Defaults(
        judge_model=judge.identity["model"],
        judge_reasoning_effort=judge.identity["effort"],
        judge_provider=defaults.judge_provider,
    )


def _uses_files(stimulus: Stimulus, graders: GraderSet) -> bool:
    """Return whether `stimulus` or its `graders` need a workspace, regardless of the agent."""
    environment = stimulus.environment
    return bool(
        not graders.reads.isdisjoint(("workspace", "diff", "artifacts"))
        or stimulus.artifacts
        or (isinstance(environment, Environment) and replace(environment, secrets=[]) != EMPTY_ENVIRONMENT)
    )


def _iterate_timeouts(
    flag_timeout: float | None, stimulus: Stimulus, default_timeout: str | None
) -> Iterator[float]:
    """Yield the candidates for the hard timeout, in order of precedence."""
    if flag_timeout is not None:
        yield flag_timeout
    yield from (
        parse_duration(limit) for limit in (stimulus.constraints.max_duration, default_timeout) if limit
    )
    if max_agent_duration := stimulus.constraints.max_agent_duration:
        yield parse_duration(max_agent_duration) + _STOP_GRACE_SECONDS
    yield DEFAULT_TIMEOUT_SECONDS


def _build_executor(choice: ExecutorChoice, file: SpecFile, registries: SpecRegistries) -> Executor:
    if (executor_type := registries.executors.get(choice.name)) is None:
        message = (
            f"there is no executor {choice.name!r}. "
            f"{suggest_name(choice.name, registries.executors.list_names())}"
        )
        raise SpecError(
            [file.to_diagnostic(Problem(("defaults", "executor"), message, "executor-resolution-failed"))]
        )
    executor, problems = build_executor(choice, executor_type)
    if executor is None:
        raise SpecError(map(file.to_diagnostic, problems))
    return executor
