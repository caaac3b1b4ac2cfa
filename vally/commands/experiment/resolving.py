"""Application of each variant to each eval, with a check that they differ only as `vary` allows."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from pathlib import Path, PurePosixPath
from typing import Any, override

import msgspec
from msgspec.structs import replace

from vally.commands.experiment.experiment import Experiment, compute_short_hash, raise_for_problems
from vally.commands.experiment.variants import Pointer, VariantSetting, format_pointer, parse_pointer
from vally.errors import UserError
from vally.plugins.providers import EvalProvider
from vally.spec.convert import PartialConversion
from vally.spec.diagnostics import Diagnostic, Problem
from vally.spec.environment import Environment
from vally.spec.load import SpecFile, load_spec
from vally.spec.model import Defaults, Stimulus
from vally.spec.project import find_project, to_absolute_path
from vally.spec.resolve import resolve_environment
from vally.spec.selection import find_evals
from vally.support.js_regex import PatternError
from vally.support.text import suggest_name
from vally.validation.skill_references import read_skill_names

VariantConfig = dict[str, Any]
_VARIABLE_PATTERN = re.compile(r"\$\{eval\.([^}]*)\}")
#: The pointers to an environment's path values. `*` matches any key or list item.
_PATH_POINTERS = (("skills", "*"), ("files", "*", "src"), ("git", "source"), ("mcpServers", "*", "cwd"))


class VariantSpec(SpecFile):
    """An eval with one variant's settings applied."""

    def __init__(self, file: SpecFile, experiment: Experiment, variant: str) -> None:
        vars(self).update(vars(file))
        self.eval_file, self.variant = file, variant
        #: The eval's path relative to the experiment file, which is the same on every machine.
        self.relative_path = os.path.relpath(file.path, experiment.directory)
        self.experiment = experiment
        self._settings = [self._substitute_variables(setting) for setting in experiment.variants[variant]]
        #: `defaults` and `environment` after merging, with each path as it was written.
        self.config = self._merge_settings(self._settings)
        #: The merged `defaults` and `environment`, with the variant's paths made absolute.
        self.resolved = self._merge_settings(
            [_resolve_setting_paths(setting, experiment.directory) for setting in self._settings]
        )
        # An invalid value comes from the eval itself, and validation reports it.
        defaults = PartialConversion(self.resolved["defaults"], Defaults).value or Defaults()
        environment = self.resolved.get("environment")
        if isinstance(environment, dict):
            environment = PartialConversion(environment, Environment).value
        self.spec = replace(file.spec, defaults=defaults, environment=environment)
        if any(setting.pointer == ("environment", "skills") for setting in self._settings):
            self.spec = replace(self.spec, stimuli=list(map(self._remove_replaced_skills, self.spec.stimuli)))
        encoded_params = b"\0" + msgspec.json.encode(self.params, order="sorted") if self.params else b""
        self.eval_hash = compute_short_hash(
            self.text.encode() + encoded_params if self.text else self.raw_spec
        )
        self.config_hash = compute_short_hash(self._get_hash_input())

    @override
    def to_diagnostic(self, problem: Problem) -> Diagnostic:
        """Locate `problem` in the experiment file if the variant set the value, or else in the eval."""
        for pointer, value, key_path in reversed(self._settings):
            if value is not None and problem.path[: len(pointer)] == pointer:
                return self.experiment.source.to_diagnostic(
                    replace(problem, path=key_path + problem.path[len(pointer) :])
                )
        return self.eval_file.to_diagnostic(problem)

    @override
    def get_source_index(self, stimulus_index: int) -> int:
        return self.eval_file.get_source_index(stimulus_index)

    def _remove_replaced_skills(self, stimulus: Stimulus) -> Stimulus:
        """Return `stimulus` without the skills that the variant replaces by name.

        If the variant has no skills, all skills of `stimulus` are removed.
        """
        environment, directory = resolve_environment(stimulus.environment, self.project), self.path.parent
        if not environment.skills:
            return stimulus
        variant_skills = resolve_environment(self.spec.environment, self.project).skills or ()
        names = {name for skill in variant_skills for name in read_skill_names(directory / skill)}
        skills = [
            skill
            for skill in environment.skills
            if names and names.isdisjoint(read_skill_names(directory / skill))
        ]
        return replace(stimulus, environment=replace(environment, skills=skills))

    def _get_hash_input(self) -> VariantConfig:
        """Return the config to hash. As in Microsoft Vally, a modified environment loses unknown keys."""
        environment, known_keys = self.config.get("environment"), Environment.__struct_encode_fields__
        if isinstance(environment, dict) and any(
            setting.pointer[0] == "environment" for setting in self._settings
        ):
            return self.config | {
                "environment": {key: environment[key] for key in known_keys if key in environment}
            }
        return self.config

    def _substitute_variables(self, setting: VariantSetting) -> VariantSetting:
        path = PurePosixPath(self.relative_path)
        variables = {
            "name": self.spec.name,
            "path": str(path),
            "dir": str(path.parent),
            "basename": path.name,
            "parent": path.parent.name,
            "grandparent": path.parent.parent.name,
        }

        def get_variable(match: re.Match[str]) -> str:
            if match[1] not in variables:
                fix = suggest_name(f"eval.{match[1]}", [f"eval.{name}" for name in variables])
                raise_for_problems(
                    self.experiment.source, [Problem(setting.key_path, f"{match[0]} has no value. {fix}")]
                )
            return variables[match[1]]

        def substitute_value(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: substitute_value(item) for key, item in value.items()}
            if isinstance(value, list):
                return list(map(substitute_value, value))
            return _VARIABLE_PATTERN.sub(get_variable, value) if isinstance(value, str) else value

        return (
            setting._replace(value=substitute_value(setting.value))
            if setting.pointer[0] == "environment"
            else setting
        )

    def _merge_settings(self, settings: Sequence[VariantSetting]) -> VariantConfig:
        defaults, environment = self.raw_spec.get("defaults"), self.raw_spec.get("environment")
        if isinstance(environment, str) and environment in self.project.config.environments:
            environment = msgspec.json.decode(
                msgspec.json.encode(self.project.config.environments[environment])
            )
        config = deepcopy({"defaults": defaults or {}})
        if environment is not None:
            config["environment"] = deepcopy(environment)
        # An unknown environment name is retained, so that validation reports it.
        for setting in settings:
            if setting.pointer[0] == "defaults" or not isinstance(environment, str):
                _set_value_at_pointer(config, setting.pointer, setting.value)
        return config


def _set_value_at_pointer(config: VariantConfig, pointer: Pointer, value: Any) -> None:
    """Set `value` at `pointer`, or delete the key if it is `None`. Mappings left empty are deleted too."""
    key, rest = pointer[0], pointer[1:]
    if rest:
        inner = config[key] if isinstance(config.get(key), dict) else {}
        _set_value_at_pointer(inner, rest, value)
        value = inner or None
    if value is None:
        config.pop(key, None)
    else:
        config[key] = value


def _resolve_setting_paths(setting: VariantSetting, directory: Path) -> VariantSetting:
    def resolve_paths(value: Any, pointer: Pointer) -> Any:
        if isinstance(value, dict):
            return {key: resolve_paths(item, (*pointer, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [resolve_paths(item, (*pointer, "*")) for item in value]
        is_path = pointer in _PATH_POINTERS or (*pointer[:1], "*", *pointer[2:]) in _PATH_POINTERS
        return (
            str(to_absolute_path(directory / value))
            if is_path and value and isinstance(value, str)
            else value
        )

    section, pointer = setting.pointer[0], setting.pointer[1:]
    return (
        setting._replace(value=resolve_paths(setting.value, pointer)) if section == "environment" else setting
    )


def resolve_variants(
    experiment: Experiment,
    params: Mapping[str, str],
    filters: Sequence[str] = (),
    only: str | None = None,
    provider: EvalProvider | None = None,
) -> list[VariantSpec]:
    """Return a spec for each variant and each eval that matches `filters`, grouped by variant.

    `only` restricts the result to one variant, but all variants are still validated.
    """
    if only is not None and only not in experiment.variants:
        raise UserError(f"--variant: there is no variant {only!r}. {suggest_name(only, experiment.variants)}")
    files = [
        file
        for path in _select_eval_paths(experiment, filters)
        for file in (provider and provider(path)) or [load_spec(path, params)]
    ]
    specs = {name: [VariantSpec(file, experiment, name) for file in files] for name in experiment.variants}
    raise_for_problems(experiment.source, _find_undeclared_differences(experiment, specs))
    return [spec for name, evals in specs.items() if only in (None, name) for spec in evals]


def find_unmatched_patterns(experiment: Experiment) -> list[Diagnostic]:
    """Return a warning for each pattern in `evals` that matches no file."""
    return [
        experiment.source.to_diagnostic(
            Problem(("evals", index), "no file matches this.", "eval-not-found", "warning")
        )
        for index, pattern in enumerate(experiment.evals)
        if not _find_matching_evals(experiment, pattern)
    ]


def _find_matching_evals(experiment: Experiment, pattern: str) -> list[Path]:
    try:
        matches = find_evals(experiment.directory, pattern, find_project(experiment.directory))
    except PatternError as error:
        raise UserError(f"{experiment.source.path}: {error}") from None
    return [path for path in matches if path != experiment.source.path]


def _select_eval_paths(experiment: Experiment, filters: Sequence[str]) -> list[Path]:
    declared = list(
        dict.fromkeys(
            path for pattern in experiment.evals for path in _find_matching_evals(experiment, pattern)
        )
    )
    if not declared:
        message = (
            f"no file matches {', '.join(experiment.evals)}. Paths are relative to this file's directory."
        )
        raise_for_problems(experiment.source, [Problem(("evals",), message, "eval-not-found")])
    selected: set[Path] = set()
    for pattern in filters:
        if not (matches := set(_find_matching_evals(experiment, pattern)).intersection(declared)):
            names = [os.path.relpath(path, experiment.directory) for path in declared]
            raise UserError(
                f"--eval-filter {pattern} matches no eval of the experiment. {suggest_name(pattern, names)}"
            )
        selected |= matches
    return [path for path in declared if path in selected or not filters]


def _find_undeclared_differences(
    experiment: Experiment, specs: Mapping[str, list[VariantSpec]]
) -> Iterator[Problem]:
    allowed = [parse_pointer(text.rstrip("/")) for text in experiment.vary]
    for name, evals in specs.items():
        for baseline, spec in zip(specs[experiment.baseline], evals, strict=True):
            for pointer in _find_differences(baseline.config, spec.config, ()):
                if not any(pointer[: len(prefix)] == prefix for prefix in allowed):
                    message = (
                        f"it differs from the baseline at {format_pointer(pointer)}. "
                        "Add that to `vary`, or give every variant the same value."
                    )
                    yield Problem(("variants", name), message, "experiment-drift")


def _find_differences(left: Any, right: Any, pointer: Pointer) -> Iterator[Pointer]:
    if left == right:
        return
    if isinstance(left, list) and isinstance(right, list) and len(left) == len(right):
        left, right = ({str(index): item for index, item in enumerate(items)} for items in (left, right))
    if isinstance(left, dict | None) and isinstance(right, dict | None):
        left, right = left or {}, right or {}
        for key in left | right:
            yield from _find_differences(left.get(key), right.get(key), (*pointer, key))
    else:
        yield pointer
