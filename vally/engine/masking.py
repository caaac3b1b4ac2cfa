"""Finds the secrets in a spec, and masks them in records."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from vally.engine.plan import Case, list_distinct_cases
from vally.records.results import Grade, TrialResult
from vally.records.trajectory import RecordedStimulus, Trajectory
from vally.spec.environment import EMPTY_ENVIRONMENT, Environment
from vally.spec.model import Stimulus
from vally.spec.resolve import resolve_environment
from vally.support.json_codec import encode_json
from vally.support.secret_detection import (
    Span,
    extract_secrets,
    find_command_spans,
    find_format_spans,
    find_header_spans,
    find_variable_spans,
    is_secret_name,
)
from vally.support.secrets import REDACTED, Secrets, redact_spans

if TYPE_CHECKING:
    from vally.spec.load import SpecFile

_COMMAND_KEYS = frozenset({"command", "commands", "args", "setup", "teardown", "golden_command"})
_MAX_CACHED_TEXT_CHARACTERS = 200
_CONNECTION_KEY = re.compile(r"^--|conn|dsn|ur[il]$|endpoint", re.IGNORECASE)

#: Called with a string's key, its text, the spans of its secrets, and whether `secrets` lists the key.
_Visitor = Callable[[str, str, list[Span], bool], str]


def _visit_strings(
    value: Any, listed_names: Collection[str], visit: _Visitor, key: str = "", section: str = ""
) -> Any:
    """Copy plain data from a spec, replacing each string that has a secret with the result of `visit`.

    Args:
        value: The data to copy.
        listed_names: The names in the spec's `secrets`.
        visit: Returns the replacement of a string.
        key: The key of `value`. For an item of `args`, it is the preceding flag.
        section: The nearest enclosing key that is `env`, `headers` or `config`. Key names indicate secrets
            only in those sections.
    """
    if isinstance(value, dict):
        section = key if key in ("env", "headers", "config") else section
        return {
            name: _visit_strings(item, listed_names, visit, str(name), section)
            for name, item in value.items()
        }
    if isinstance(value, (list, tuple)):
        return [
            _visit_strings(item, listed_names, visit, flag, "config")
            if key in _COMMAND_KEYS and isinstance(flag, str) and flag.startswith("--") and "=" not in flag
            else _visit_strings(item, listed_names, visit, key, section)
            for flag, item in zip([None, *value], value, strict=False)
        ]
    # YAML reads an unquoted PIN as a number.
    if not isinstance(value, str) and (section != "env" or type(value) is not int):
        return value
    text, is_listed = str(value), bool(section) and key in listed_names
    spans = (_find_cached_spans if len(text) <= _MAX_CACHED_TEXT_CHARACTERS else _find_spans)(
        section, key, text
    )
    if is_listed:
        return visit(key, text, [(0, len(text)), *spans], True)
    return visit(key, text, list(spans), False) if spans else value


def _find_spans(section: str, key: str, text: str) -> tuple[Span, ...]:
    if section == "headers":
        return tuple(find_header_spans(key, text))
    if section == "env" or (section and is_secret_name(key) and not text.startswith("-")):
        return tuple(find_variable_spans(key, text))
    if key in _COMMAND_KEYS or _CONNECTION_KEY.search(key):
        return tuple(find_command_spans(text))
    return tuple(find_format_spans(text))


# Stimuli repeat most of their graders' settings, and each trial's record redacts them again.
_find_cached_spans = lru_cache(maxsize=4096)(_find_spans)


def _find_secrets(value: object, listed_names: Collection[str]) -> list[str]:
    """Return the secrets in the spec fragment `value`, including keys in `listed_names`."""
    secrets: list[str] = []

    def collect_secrets(key: str, text: str, spans: list[Span], is_listed: bool) -> str:
        secrets.extend([text] if is_listed else [])
        secrets.extend(extract_secrets(text, spans, key))
        return text

    _visit_strings(msgspec.to_builtins(value), listed_names, collect_secrets)
    return secrets


def find_inherited_secrets(listed_names: Iterable[str]) -> list[str]:
    """Return the values that the variables in `listed_names` have in this process."""
    return [os.environ[name] for name in listed_names if name in os.environ]


def _get_declared_secret_names(stimulus: Stimulus) -> list[str]:
    return stimulus.environment.secrets if isinstance(stimulus.environment, Environment) else []


def find_environment_secrets(environment: Environment) -> list[str]:
    """Return the secrets that `environment` contains or inherits from this process."""
    return _find_secrets(environment, environment.secrets) + find_inherited_secrets(environment.secrets)


def find_case_secrets(cases: Iterable[Case]) -> set[str]:
    """Return the secrets that are written in the stimuli of `cases`, excluding inherited secrets."""
    return {
        value
        for case in list_distinct_cases(cases)
        for value in _find_secrets(case.stimulus, case.environment.secrets)
    }


def find_spec_secrets(file: SpecFile) -> Iterator[str]:
    """Yield the secrets of a spec, its params and the project environments that it uses."""
    spec = file.spec
    root = resolve_environment(spec.environment, file.project)
    local_environments = filter(None, (stimulus.environment for stimulus in spec.stimuli))
    environments = [root, *(resolve_environment(item, file.project) for item in local_environments)]
    listed_names = {*spec.secrets, *(name for environment in environments for name in environment.secrets)}
    yield from find_inherited_secrets(listed_names)
    yield from _find_secrets([spec, environments, {"env": file.params}], listed_names)


def redact_config(value: Any, listed_names: Collection[str] = ()) -> Any:
    """Copy the plain data `value` with `[REDACTED]` for each secret, regardless of length.

    The result does not depend on the inherited environment or on the secrets' values, so it can be hashed.
    """
    return _visit_strings(value, listed_names, _redact_spans, "config")


def _redact_spans(key: str, text: str, spans: list[Span], is_listed: bool) -> str:
    return redact_spans(text, spans)


def redact_stimulus(stimulus: Stimulus) -> Stimulus:
    """Copy `stimulus` without the secrets of its environment and of its graders' config."""
    listed_names, environment = _get_declared_secret_names(stimulus), stimulus.environment
    if isinstance(environment, Environment) and environment != EMPTY_ENVIRONMENT:
        redacted = _visit_strings(msgspec.to_builtins(environment), listed_names, _redact_spans)
        environment = msgspec.convert(redacted, Environment)
    graders = [replace(entry, config=redact_config(entry.config, listed_names)) for entry in stimulus.graders]
    return replace(stimulus, environment=environment, graders=graders)


def redact_all_values(stimulus: Stimulus) -> Stimulus:
    """Return `stimulus` as run formats 1 and 2 hashed it: without any value of `env` or `headers`."""
    environment = stimulus.environment
    if not isinstance(environment, Environment):
        return stimulus
    servers = {
        name: replace(server, env=_redact_values(server.env), headers=_redact_values(server.headers))
        for name, server in environment.mcp_servers.items()
    }
    environment = replace(environment, env=_redact_values(environment.env), mcp_servers=servers, secrets=[])
    return replace(stimulus, environment=environment)


def _redact_values(values: dict[str, str]) -> dict[str, str]:
    return dict.fromkeys(values, REDACTED)


def to_recorded_stimulus(stimulus: Stimulus) -> RecordedStimulus:
    """Return `stimulus` as a trajectory records it, without secrets."""
    redacted: dict[str, Any] = msgspec.to_builtins(redact_stimulus(stimulus))
    return msgspec.convert(redacted, RecordedStimulus)


def mask_result(result: TrialResult, secrets: Secrets) -> TrialResult:
    """Return `result` with `secrets` masked in its trajectory and error messages.

    Names and ids are not masked, because other records reference them.
    """
    if not secrets.has_secret_in(encode_json(result)):
        return result
    attempts = [replace(attempt, error=secrets.mask(attempt.error)) for attempt in result.earlier_attempts]
    result = replace(result, error=result.error and secrets.mask(result.error), earlier_attempts=attempts)
    if result.trajectory is None:
        return result
    trajectory = mask_trajectory(result.trajectory, secrets)
    is_redacted = (
        result.redacted or replace(trajectory, stimulus=result.trajectory.stimulus) != result.trajectory
    )
    return replace(result, trajectory=trajectory, redacted=is_redacted)


def mask_trajectory(trajectory: Trajectory, secrets: Secrets) -> Trajectory:
    """Return a masked copy of `trajectory` with the same id, `work_dir` and stimulus name."""
    masked = secrets.mask_record(replace(trajectory, events=[]))
    return replace(
        masked,
        id=trajectory.id,
        work_dir=trajectory.work_dir,
        stimulus=replace(masked.stimulus, name=trajectory.stimulus.name),
        events=[
            replace(event, data=secrets.mask_value(event.data), agent_id=secrets.mask_value(event.agent_id))
            for event in trajectory.events
        ],
    )


def mask_grade(grade: Grade, secrets: Secrets, *, scan_formats: bool = True) -> Grade:
    """Mask `grade`. With `scan_formats=False`, a token format alone does not cause masking."""
    has_secret_in = secrets.has_secret_in if scan_formats else secrets.has_known_value_in
    if not ((scan_formats or secrets.has_known_values) and has_secret_in(encode_json(grade))):
        return grade
    return replace(
        secrets.mask_record(grade), stimulus_name=grade.stimulus_name, trajectory_id=grade.trajectory_id
    )
