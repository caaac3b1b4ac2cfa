"""The files and directories on which the trials of a stimulus depend."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import product
from pathlib import Path
from string import Template
from typing import Literal, NamedTuple

from vally.spec.environment import Environment, list_sources
from vally.spec.model import Stimulus

#: A path in a shell command, after an optional variable such as `$VALLY_SPEC_DIR/`.
_PATH_WORD = re.compile(r"(\$\{?\w+\}?[\"']?/)?([\w.@+~/-]+)")
#: A quoted path in a shell command, which can contain spaces.
_QUOTED_PATH = re.compile(r"[\"'](\$\{?\w+\}?/)?([^\"'\0\n$]+)[\"']")
#: The top-level package in `python -m package.module`.
_MODULE_FLAG = re.compile(r"(?<!\S)-m\s+([A-Za-z_]\w*)")
_MAX_PATH_CHARACTERS = 250
_SCRIPT_NAME = re.compile(r"\.(?:(?:ba|z)?sh|py|[cm]?[jt]s|ps1|rb|pl|php|lua|[rR]|go|java|jar|awk|jq|bats)\Z")


class Dependency(NamedTuple):
    """An absolute path, with the noun that describes its role in a message."""

    role: str
    path: str
    #: An `agent` directory excludes specs and a skill's `evals`. A `program` may import its sibling files.
    kind: Literal["agent", "data", "program"] = "data"


def list_declared_dependencies(
    stimulus: Stimulus, spec_directory: Path, default_skills: Sequence[Path]
) -> Iterator[Dependency]:
    """Yield the paths in the fields of the resolved `stimulus`."""
    environment = stimulus.environment
    assert isinstance(environment, Environment)
    goldens = (stimulus.golden_patch, stimulus.golden_trajectory, stimulus.golden_custom_metrics)
    skills = default_skills if environment.skills is None else environment.skills
    for role, names in (("skill", skills), ("fixture", list_sources(environment.files))):
        yield from (Dependency(role, os.path.join(spec_directory, name), "agent") for name in names)
    for role, names in (
        ("attachment", stimulus.attachments),
        ("data set", [stimulus.dataset.path] if stimulus.dataset else []),
        ("grading file", list_sources(stimulus.grading_files)),
        ("golden file", [golden.path for golden in goldens if golden and golden.path]),
        ("grader input", [name for entry in stimulus.graders for name in entry.inputs or ()]),
    ):
        yield from (Dependency(role, os.path.join(spec_directory, name)) for name in names)


def find_named_paths(settings: object, directories: Iterable[str | Path]) -> dict[str, bool]:
    """Return the paths that words in `settings` may refer to, absolute or relative to `directories`.

    A path need not exist. Each path maps to whether its word is absolute or starts with a variable.
    """
    words = dict.fromkeys(word for text in _iterate_strings(settings) for word in _split_path_words(text))
    paths: dict[str, bool] = {}
    for directory, (variable, name) in product(directories, words):
        if name.strip("./") and len(name) <= _MAX_PATH_CHARACTERS:
            path = os.path.normpath(os.path.join(directory, name))
            paths[path] = paths.get(path, False) or bool(variable) or os.path.isabs(name)
    return paths


def find_module_paths(settings: object, directories: Iterable[str | Path]) -> list[str]:
    """Return the package or file, in one of `directories`, of each module that `settings` run with `-m`."""
    names = _MODULE_FLAG.findall(" ".join(_iterate_strings(settings)))
    paths = (
        os.path.join(directory, pattern.format(name))
        for directory, name, pattern in product(directories, names, ("{}", "{}.py", "src/{}", "src/{}.py"))
    )
    return list(filter(os.path.exists, dict.fromkeys(paths)))


def find_script_paths(config: Mapping[str, object]) -> list[str]:
    """Return the scripts outside the workspace that the commands in a grader's `config` name.

    A relative path is searched for in the directories that `config` names, as in `cd /checks && sh run.sh`.
    Other files are excluded, because a command may write them.
    """
    variables = env if isinstance(env := config.get("env"), dict) else {}
    texts = [
        os.path.expandvars(Template(text).safe_substitute(variables)) for text in _iterate_strings(config)
    ]
    words = list(texts)
    for text in texts:
        with suppress(ValueError):
            words += shlex.split(text) if "/" in text else ()
    words += [name for text in texts for variable, name in _split_path_words(text) if not variable]
    words = [os.path.expanduser(word) if word.startswith("~/") else word for word in dict.fromkeys(words)]
    absolute_paths = [word for word in words if os.path.isabs(word) and word.strip("/")]
    directories = list(filter(os.path.isdir, absolute_paths))
    paths = map(os.path.normpath, [*absolute_paths, *find_named_paths(words, directories)])
    return sorted({*filter(_is_script, paths), *find_module_paths(texts, directories)})


def _is_script(path: str) -> bool:
    """Return whether `path` is a source file, or an executable other than an installed program."""
    if not os.path.isfile(path) or is_installed_dependency(path):
        return False
    if _SCRIPT_NAME.search(path):
        return True
    with suppress(OSError), open(path, "rb") as file:
        return file.read(2) == b"#!" or (os.access(path, os.X_OK) and not path.startswith(("/usr/", "/bin/")))
    return False


def is_installed_dependency(path: str) -> bool:
    """Return whether `path` is in a package manager's installation directory, and so is not build output."""
    return not {"node_modules", ".venv", "venv", "site-packages"}.isdisjoint(path.split("/"))


@lru_cache(maxsize=4096)
def _split_path_words(text: str) -> list[tuple[str, str]]:
    return [*_PATH_WORD.findall(text), *_QUOTED_PATH.findall(text)]


def _iterate_strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_strings(item)


def find_plugin_paths(specifiers: Iterable[str], base: Path) -> Iterator[str]:
    """Yield the file or package directory of each plugin in `specifiers`, without importing it."""
    from importlib.util import find_spec

    for specifier in specifiers:
        if os.path.exists(path := os.path.join(base, specifier)) or "/" in specifier:
            yield os.path.normpath(path)
            continue
        with suppress(ImportError, ValueError):
            if module := find_spec(specifier.partition(".")[0]):
                yield from module.submodule_search_locations or filter(None, [module.origin])
