"""Inheritance of tags, environments, graders and gates from an eval to its stimuli."""

from collections.abc import Iterator

from msgspec.structs import replace

from vally.spec.diagnostics import Diagnostic, Problem, SpecError, prefix_problems
from vally.spec.environment import EMPTY_ENVIRONMENT, Environment, GradingEnvironment
from vally.spec.model import EvalSpec, Stimulus
from vally.spec.project import PROJECT_FILE, Project
from vally.support.text import suggest_name

RESOLUTION_FAILED = "environment-resolution-failed"


def resolve_stimuli(spec: EvalSpec, project: Project) -> list[Stimulus]:
    """Resolve every stimulus of `spec`, replacing environment names with `Environment` values.

    Raises `SpecError` if an environment cannot be resolved.
    """
    require_valid_environments(spec, project)
    return [resolve_stimulus(stimulus, spec, project) for stimulus in spec.stimuli]


def require_valid_environments(spec: EvalSpec, project: Project) -> None:
    """Raise `SpecError` if an environment of `spec` cannot be resolved."""
    if problems := list(check_environment_resolution(spec, project)):
        raise SpecError(
            Diagnostic("error", RESOLUTION_FAILED, problem.message, path=problem.path) for problem in problems
        )


def resolve_stimulus(stimulus: Stimulus, spec: EvalSpec, project: Project) -> Stimulus:
    """Merge the settings of `spec` into `stimulus`, treating an unknown environment as empty."""
    layers = [layer for layer in (spec.grading_environment, stimulus.grading_environment) if layer]
    grading = GradingEnvironment([file for layer in layers for file in layer.files]) if layers else None
    environment = EMPTY_ENVIRONMENT
    if spec.environment or stimulus.environment or spec.secrets:
        environment = _merge_environments(
            resolve_environment(spec.environment, project), resolve_environment(stimulus.environment, project)
        )
        environment = replace(environment, secrets=spec.secrets + environment.secrets)
    min_pass_rate = (
        spec.scoring.min_pass_rate
        if spec.scoring and stimulus.min_pass_rate is None
        else stimulus.min_pass_rate
    )
    return replace(
        stimulus,
        tags=spec.tags | stimulus.tags,
        environment=environment,
        grading_environment=grading,
        graders=stimulus.graders + spec.graders,
        rubric=[*(stimulus.rubric or ()), *spec.rubric] or stimulus.rubric,
        min_pass_rate=min_pass_rate,
    )


def resolve_environment(environment: Environment | str | None, project: Project) -> Environment:
    """Return `environment`, looking it up in `project` if it is a name.

    Return an empty `Environment` if `environment` is `None` or an unknown name.
    """
    resolved = project.config.environments.get(environment) if isinstance(environment, str) else environment
    return resolved or EMPTY_ENVIRONMENT


def _merge_environments(inherited: Environment, local: Environment) -> Environment:
    skills = list(dict.fromkeys((inherited.skills or []) + (local.skills or [])))
    return Environment(
        git=local.git or inherited.git,
        files=inherited.files + local.files,
        skills=None if inherited.skills is None and local.skills is None else skills,
        commands=inherited.commands + local.commands,
        command_timeout=local.command_timeout or inherited.command_timeout,
        env=inherited.env | local.env,
        mcp_servers=inherited.mcp_servers | local.mcp_servers,
        secrets=inherited.secrets + local.secrets,
    )


def check_environment_resolution(spec: EvalSpec, project: Project) -> Iterator[Problem]:
    """Yield a problem for each environment name in `spec` that `project` does not define.

    Also yield a problem for each conflict between a stimulus's environment and the eval's.
    """
    yield from _check_environment_name(spec.environment, project)
    inherited = resolve_environment(spec.environment, project)
    for index, stimulus in enumerate(spec.stimuli):
        if stimulus.environment is None:
            continue
        yield from prefix_problems(("stimuli", index), _check_environment_name(stimulus.environment, project))
        yield from prefix_problems(
            ("stimuli", index, "environment"),
            _check_environment_conflicts(inherited, resolve_environment(stimulus.environment, project)),
        )


def _check_environment_name(environment: Environment | str | None, project: Project) -> Iterator[Problem]:
    environments = project.config.environments
    if isinstance(environment, str) and environment not in environments:
        fix = (
            suggest_name(environment, environments)
            if environments
            else "Define it under `environments` there."
        )
        message = f"no environment in {PROJECT_FILE} is named {environment!r}. {fix}"
        yield Problem(("environment",), message, "unknown-environment-ref")


def _check_environment_conflicts(inherited: Environment, local: Environment) -> Iterator[Problem]:
    destinations = {(file.dest_root, file.dest) for file in inherited.files}
    for index, file in enumerate(local.files):
        if (file.dest_root, file.dest) in destinations:
            message = f"the eval's environment also copies to {file.dest!r}. Keep one of the two."
            yield Problem(("files", index, "dest"), message, RESOLUTION_FAILED)
    for index, command in enumerate(local.commands):
        if command in inherited.commands:
            message = f"the eval's environment also runs {command!r}. Keep one of the two."
            yield Problem(("commands", index), message, RESOLUTION_FAILED)
