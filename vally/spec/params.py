"""Resolution of param values, and expansion of list values into combinations."""

import math
from collections.abc import Iterator, Mapping
from decimal import Decimal
from itertools import product
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from vally.spec.convert import convert_value
from vally.spec.diagnostics import Diagnostic, KeyPath, Problem, SpecError, raise_on_errors
from vally.spec.environment import Section
from vally.spec.placeholders import Placeholder, Template
from vally.spec.yamlfile import YamlFile, read_yaml
from vally.support.text import truncate_text

MAX_COMBINATIONS = 100
Scalar = str | bool | int | float
Params = dict[str, Scalar | Annotated[list[Scalar], Meta(min_length=1)]]


class _ParamsContent(Section, frozen=True, forbid_unknown_fields=True):
    params: Params = {}
    name_suffix: str | None = None


class _ZipList(list[Any]):
    """A list tagged `!zip`."""


class ParamCombination(NamedTuple):
    """One value for each param."""

    values: dict[str, str]
    #: Appended to the name of each stimulus.
    suffix: str


def format_param_value(value: Scalar) -> str:
    """Format `value` as JavaScript does, so that names and hashes match Microsoft Vally's output."""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, float):
        return str(value)
    if not math.isfinite(value):
        return str(Decimal(value))
    return format(Decimal(repr(value)).normalize(), "f" if 1e-6 <= abs(value) < 1e21 else "e")


def get_params_path(spec_path: Path) -> Path:
    """Return the path of the params file for the spec at `spec_path`."""
    return spec_path.with_name(f"{spec_path.stem}.params{spec_path.suffix}")


class ParamsFile:
    """The `<stem>.params.<extension>` file next to a spec. A missing file is treated as empty."""

    def __init__(self, spec_path: Path) -> None:
        path = get_params_path(spec_path)
        self._file = read_yaml(path, "invalid-params-file") if path.is_file() else None
        raw = (self._file and self._file.build_value(list_tags={"!zip": _ZipList})) or {}
        content, problems = convert_value(raw, _ParamsContent)
        if content is None:
            raise SpecError(map(self.to_diagnostic, problems))
        self.params = content.params
        self.zipped = [name for name in self.params if isinstance(raw["params"][name], _ZipList)]
        self.suffix = None if content.name_suffix is None else Template(content.name_suffix)

    def to_diagnostic(self, problem: Problem) -> Diagnostic:
        """Convert `problem` to a diagnostic with its location in the params file."""
        assert self._file, "only a file that exists has problems"
        return self._file.to_diagnostic(problem)

    def find_suffix_placeholders(self) -> list[Placeholder]:
        """Return the placeholders in `name_suffix`. Raises `SpecError` if one is malformed."""
        try:
            return [] if self.suffix is None else self.suffix.find_placeholders(self.suffix.masked)
        except ValueError as error:
            raise SpecError([self.to_diagnostic(Problem(("name_suffix",), str(error)))]) from None

    def check_param_usage(
        self, referenced: set[str], used: Mapping[str, str | list[str]]
    ) -> Iterator[Problem]:
        """Yield a problem for each param not in `referenced`, and for unequal `!zip` lists in `used`."""
        if self._file and not referenced:
            message = "the eval has no ${NAME} placeholders. Use one, or delete this file."
            yield Problem((), message, "unused-params-file", "warning")
            return
        for name in self.params:
            if name not in referenced:
                message = f"the eval never uses ${{{name}}}. Use it, or remove it here."
                yield Problem(("params", name), message, "unused-param", "warning")
        lengths = {name: len(used[name]) for name in self.zipped if isinstance(used.get(name), list)}
        if len(set(lengths.values())) > 1:
            sizes = ", ".join(f"{name} has {length}" for name, length in lengths.items())
            message = f"!zip lists are paired by index, but {sizes}. Give them equal lengths."
            yield Problem(("params",), message, "zip-length-mismatch")


class ParamBinding:
    """The values of one spec's placeholders.

    The constructor raises `SpecError` if a placeholder has no value.
    """

    def __init__(
        self, file: YamlFile, template: Template, cli_params: Mapping[str, str], project_params: Params
    ) -> None:
        self._file = file
        self._params_file = params_file = ParamsFile(file.path)
        in_spec = _find_placeholders(file, template)
        in_suffix = params_file.find_suffix_placeholders() if in_spec else []
        referenced = {placeholder.name for placeholder in in_spec + in_suffix if placeholder.name}
        #: The params that the spec refers to, as text, in declared order.
        self.used: dict[str, str | list[str]] = {
            name: list(map(format_param_value, value))
            if isinstance(value, list)
            else format_param_value(value)
            for name, value in {**project_params, **params_file.params, **cli_params}.items()
            if name in referenced
        }
        diagnostics = [
            *(
                file.to_diagnostic(
                    _build_undefined_param_problem(
                        placeholder, _find_placeholder_path(placeholder, file, template)
                    )
                )
                for placeholder in self._find_undefined_placeholders(in_spec)
            ),
            *(
                params_file.to_diagnostic(_build_undefined_param_problem(placeholder, ("name_suffix",)))
                for placeholder in self._find_undefined_placeholders(in_suffix)
            ),
            *map(params_file.to_diagnostic, params_file.check_param_usage(referenced, self.used)),
        ]
        self.warnings = raise_on_errors(diagnostics)

    def _find_undefined_placeholders(self, placeholders: list[Placeholder]) -> list[Placeholder]:
        return [
            placeholder
            for placeholder in placeholders
            if placeholder.default is None and placeholder.name not in self.used
        ]

    def build_combinations(self) -> list[ParamCombination]:
        """Return every combination of param values. Raises `SpecError` above `MAX_COMBINATIONS`."""
        lists = {name: value for name, value in self.used.items() if isinstance(value, list)}
        fixed = {name: value for name, value in self.used.items() if isinstance(value, str)}
        if not lists:
            return [ParamCombination(fixed, "")]
        zipped = [name for name in self._params_file.zipped if name in lists]
        groups = [[name] for name in lists if name not in zipped] + ([zipped] if zipped else [])
        axes = [
            [{name: lists[name][step] for name in group} for step in range(len(lists[group[0]]))]
            for group in groups
        ]
        if (count := math.prod(map(len, axes))) > MAX_COMBINATIONS:
            message = (
                f"the lists {', '.join(lists)} make {count:,} combinations, and the limit is "
                f"{MAX_COMBINATIONS}. Shorten them, tag some !zip, or fix one with --param."
            )
            raise SpecError([self._file.to_diagnostic(Problem((), message))])
        selections = ({name: step[name] for step in steps for name in step} for steps in product(*axes))
        return [
            ParamCombination(fixed | varying, self._build_suffix(fixed, varying)) for varying in selections
        ]

    def _build_suffix(self, fixed: dict[str, str], varying: dict[str, str]) -> str:
        if (template := self._params_file.suffix) is not None:
            return str(template.substitute_values(fixed | varying, template.masked))
        return f" [{', '.join(f'{name}={truncate_text(value, 30)}' for name, value in varying.items())}]"


def _find_placeholders(file: YamlFile, template: Template) -> list[Placeholder]:
    """Return the distinct placeholders of `template` in `file`, ignoring comments."""
    placeholders: list[Placeholder] = []

    def collect_placeholders(masked: str, plain: bool) -> str:
        placeholders.extend(template.find_placeholders(masked))
        return template.restore_placeholders(masked)

    if template:
        file.build_value(collect_placeholders)
    return list(dict.fromkeys(placeholders))


def _find_placeholder_path(placeholder: Placeholder, file: YamlFile, template: Template) -> KeyPath:
    path = file.find_path(template.get_token(placeholder))
    return tuple(
        template.restore_placeholders(segment) if isinstance(segment, str) else segment for segment in path
    )


def _build_undefined_param_problem(placeholder: Placeholder, path: KeyPath) -> Problem:
    name = placeholder.name
    message = (
        f"${{{name}}} has no value. Pass --param {name}=VALUE, or write ${{{name}=default}}. "
        f"To keep it as text, write $${{{name}}}."
    )
    return Problem(path, message, "undefined-param")
