"""Hashes the inputs of each grader other than the trial, so that a regrade can reuse valid results."""

import hashlib
import os
import stat
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import msgspec
from msgspec.structs import replace

from vally.engine.hidden_paths import find_excluded_paths
from vally.engine.masking import redact_stimulus
from vally.engine.plan import Case, Fingerprint, Plan
from vally.engine.planning.dependencies import find_named_paths, find_script_paths
from vally.errors import UserError
from vally.graders.base import Grader
from vally.graders.registry import BUILTIN_GRADERS
from vally.spec.environment import Environment, list_sources
from vally.spec.model import GraderEntry, Stimulus
from vally.support.ids import compute_digest
from vally.version import __version__
from vally.workspaces.fixture_files import list_fixture_files

#: The directories excluded from hashes: results, and caches that tools write when they read sibling files.
IGNORED_DIRECTORIES = frozenset({".git", "__pycache__", ".pytest_cache", "vally-results"})
_UNREADABLE = "unreadable"


def add_workspace_writers(case: Case, indices: Collection[int]) -> set[int]:
    """Return `indices`, and the index of each grader that may write files which those graders read.

    A rebuilt workspace lacks the files that preceding graders wrote, such as a build, so those rerun too.
    """
    required, is_workspace_read = set(indices), False
    for index, entry, grader in reversed(_list_indexed_graders(case)):
        if is_workspace_read and _can_modify_workspace(entry, grader):
            required.add(index)
        is_workspace_read |= index in required and "workspace" in grader.reads()
    return required


def add_workspace_readers(case: Case, indices: Collection[int]) -> set[int]:
    """Return `indices`, and the index of each grader that may read files which those graders wrote."""
    affected, is_workspace_modified = set(indices), False
    for index, entry, grader in _list_indexed_graders(case):
        if is_workspace_modified and "workspace" in grader.reads():
            affected.add(index)
        is_workspace_modified |= index in affected and _can_modify_workspace(entry, grader)
    return affected


def list_grader_files(case: Case, spec_directory: Path) -> dict[int, list[str]]:
    """Return the plugin sources, `inputs` and scripts of each grader that runs the user's code, by index."""
    return {
        index: [
            *_list_plugin_sources(entry, grader),
            *(os.path.join(spec_directory, name) for name in entry.inputs or ()),
            *find_script_paths(entry.config),
        ]
        for index, entry, grader in _list_indexed_graders(case)
        if _can_run_user_code(entry, grader)
    }


def _list_indexed_graders(case: Case) -> list[tuple[int, GraderEntry, Grader]]:
    """Return each grader whose config is valid, with its index in the stimulus."""
    graders = {id(entry): grader for entry, grader in case.graders.entries}
    entries = enumerate(case.stimulus.graders)
    return [(index, entry, graders[id(entry)]) for index, entry in entries if id(entry) in graders]


def _can_modify_workspace(entry: GraderEntry, grader: Grader) -> bool:
    """Return whether `grader` can change the workspace, and so the input of later graders."""
    return _can_run_user_code(entry, grader) and "workspace" in grader.reads()


def _can_run_user_code(entry: GraderEntry, grader: Grader) -> bool:
    return entry.type not in BUILTIN_GRADERS or (grader.waits and grader.kind == "code")


class Fingerprinter:
    """Computes the fingerprints of cases, hashing each path once."""

    def __init__(self) -> None:
        #: Every file and directory that was read.
        self.visited_paths: set[str] = set()
        #: Whether a grader runs the user's code and declares no `inputs`.
        self.has_undeclared_inputs = False
        self._source_digests: dict[Path, str] = {}
        self._digests: dict[tuple[str, frozenset[str] | None], str] = {}
        #: The hashed paths that are missing, or that contain an unreadable file or a link to a directory.
        self._incomplete_paths: set[str] = set()

    def add_fingerprints(
        self,
        plan: Plan,
        stored_endpoint_hash: str | None = None,
        *,
        fixture_hashes: Mapping[str, str] | None = None,
        source_digest: str | None = None,
    ) -> Plan:
        """Return `plan` with a fingerprint on each case.

        `stored_endpoint_hash` applies if no endpoint is configured, so reused verdicts need no API key.
        `fixture_hashes` replaces the hash of the agent's fixtures, by stimulus.
        `source_digest` replaces the hash of the working tree's source files, for an agent of another commit.
        """
        endpoint = plan.judge and plan.judge.identity["endpoint"]
        plan = replace(
            plan, judge_endpoint_hash=_compute_short_hash(endpoint) if endpoint else stored_endpoint_hash
        )
        excluded_paths = find_excluded_paths(plan)
        # The rows of a data set share one fingerprint, which covers all of them.
        fingerprints = {
            case.source_name: self._compute_fingerprint(
                plan,
                case,
                excluded_paths,
                self._hash_programs(plan, case, source_digest),
                (fixture_hashes or {}).get(case.source_name),
            )
            for case in plan.distinct_cases
        }
        cases = [replace(case, fingerprint=fingerprints[case.source_name]) for case in plan.cases]
        return replace(plan, cases=cases)

    def _hash_programs(self, plan: Plan, case: Case, source_digest: str | None) -> list[str]:
        """Return the hashes of the programs of the agent and its setup, and of their source files."""
        if plan.agent is None:
            return []
        config, environment = plan.settings.get("executor config"), case.environment
        settings = [
            config,
            environment.commands,
            environment.env,
            msgspec.to_builtins(environment.mcp_servers),
        ]
        programs = [
            name
            for name in find_named_paths([settings, msgspec.to_builtins(plan.hooks)], [Path()])
            if not os.path.isabs(name) and os.path.isfile(plan.agent_directory / name)
        ]
        hashes = self._hash_paths(plan.agent_directory, programs)
        if (
            programs
            or plan.agent.name in ("command", "acp", "http")
            or not type(plan.agent.executor).__module__.startswith("vally.executors.")
            or any(server.command for server in environment.mcp_servers.values())
        ):
            hashes.append(source_digest or self._hash_source_files(plan.path.parent))
        return hashes

    def _hash_source_files(self, directory: Path) -> str:
        """Return the hash of the source files in the repository of `directory`, or an empty string."""
        if directory not in self._source_digests:
            self._source_digests[directory] = ""
            real_path = directory.resolve()
            if root := next(
                (path for path in (real_path, *real_path.parents) if (path / ".git").exists()), None
            ):
                from vally.engine.planning.source_files import compute_source_digest

                # Only `--baseline RUN_DIRECTORY` needs the hash, so a run does not depend on git.
                with suppress(UserError):
                    self._source_digests[root] = self._source_digests.get(root) or compute_source_digest(root)
                    self._source_digests[directory] = self._source_digests[root]
        return self._source_digests[directory]

    def _compute_fingerprint(
        self,
        plan: Plan,
        case: Case,
        excluded_paths: frozenset[str],
        program_hashes: list[str],
        fixtures_hash: str | None,
    ) -> Fingerprint:
        stimulus, environment, spec_directory = (
            redact_stimulus(case.stimulus),
            case.environment,
            plan.path.parent,
        )
        fixture_names = [
            *list_sources(environment.files),
            *(environment.skills or ()),
            *stimulus.attachments,
        ]
        fixtures_hash = fixtures_hash or _compute_short_hash(
            [
                self._hash_paths(plan.agent_directory, fixture_names, excluded_paths),
                stimulus.simulation,
                stimulus.constraints,
            ]
        )
        grading_files = stimulus.grading_files
        workspace_inputs: list[object] = [fixtures_hash, stimulus.environment, grading_files]
        workspace_inputs.append(self._hash_paths(spec_directory, list_sources(grading_files)))
        is_workspace_known = True
        goldens = (stimulus.golden_patch, stimulus.golden_trajectory, stimulus.golden_custom_metrics)
        grader_hashes: dict[int, str] = {}
        row_hashes = _list_row_hashes(case)
        workspace_inputs += row_hashes.get(None, ())
        for entry, grader in case.graders.entries:
            inputs = [__version__, replace(entry, name=None, required=False), stimulus.simulation]
            inputs += row_hashes.get(id(entry), ())
            is_known = True
            if grader.kind == "llm" or entry.type == "program" or entry.type not in BUILTIN_GRADERS:
                inputs.append(replace(stimulus, graders=[], threshold=None, min_pass_rate=None))
                inputs += row_hashes.get(None, ())
                inputs.append(
                    self._hash_paths(
                        spec_directory, (golden.path for golden in goldens if golden and golden.path)
                    )
                )
            if grader.kind == "llm" or grader.get_judge_models():
                inputs.append(plan.judge and plan.judge.identity | {"endpoint": plan.judge_endpoint_hash})
            if _can_run_user_code(entry, grader):
                self.has_undeclared_inputs |= entry.inputs is None
                source_paths = _list_plugin_sources(entry, grader) if entry.inputs is not None else ()
                inputs.append(self._hash_paths(spec_directory, source_paths))
                inputs.append(input_hashes := self._hash_inputs(spec_directory, entry.inputs))
                is_known = input_hashes is not None
            if "workspace" in grader.reads():
                inputs.append(workspace_inputs)
                is_known &= is_workspace_known
            grader_hashes[id(entry)] = _compute_short_hash(inputs) if is_known else ""
            if _can_modify_workspace(entry, grader):
                workspace_inputs.append(grader_hashes[id(entry)])
                is_workspace_known = is_known
        skills = case.agent_source.skills if environment.skills is None else ()
        skill_hashes = [(skill.name, self._hash_path(str(skill), excluded_paths)) for skill in skills]
        settings = (
            replace(stimulus.environment, secrets=[])
            if isinstance(stimulus.environment, Environment)
            else None
        )
        return Fingerprint(
            fixtures_hash,
            [grader_hashes.get(id(entry), "") for entry in case.stimulus.graders],
            self._hash_task(plan, case, stimulus, excluded_paths),
            _compute_short_hash([settings, fixtures_hash, skill_hashes, program_hashes]),
        )

    def _hash_task(self, plan: Plan, case: Case, stimulus: Stimulus, excluded_paths: frozenset[str]) -> str:
        attachments = self._hash_paths(plan.agent_directory, stimulus.attachments, excluded_paths)
        limits = [stimulus.constraints, case.agent_source.timeout]
        rows = case.rows and case.rows.get_digest([None])
        return _compute_short_hash(
            [stimulus.prompts, stimulus.user, stimulus.simulation, attachments, limits, rows]
        )

    def _hash_paths(
        self, directory: Path, names: Iterable[str], excluded_paths: frozenset[str] | None = None
    ) -> list[str]:
        return [self._hash_path(os.path.join(directory, name), excluded_paths) for name in names]

    def _hash_inputs(self, spec_directory: Path, names: list[str] | None) -> list[str] | None:
        """Return the hash of each of a grader's `inputs`, or `None` if they do not determine its result."""
        if names is None:
            return None
        paths = [os.path.join(spec_directory, name) for name in names]
        hashes = [self._hash_path(path, None) for path in paths]
        return hashes if self._incomplete_paths.isdisjoint(paths) else None

    def _hash_path(self, path: str, excluded_paths: frozenset[str] | None) -> str:
        """Return the hash of a file or directory. `excluded_paths` is as for `list_hashed_files`."""
        if (path, excluded_paths) not in self._digests:
            root, file_paths = path, [path]
            if os.path.isdir(path):
                root = os.path.realpath(path)
                with suppress(OSError):
                    file_paths = list_hashed_files(root, excluded_paths)
            self.visited_paths.update(
                [path],
                file_paths,
                (os.path.dirname(file_path) for file_path in file_paths if file_path != path),
            )
            states = [(name.removeprefix(root), _try_compute_file_fingerprint(name)) for name in file_paths]
            if any(state == _UNREADABLE for _, state in states):
                self._incomplete_paths.add(path)
            lines = (os.fsencode(f"{name}\0{state}") for name, state in states)
            self._digests[path, excluded_paths] = compute_digest(b"\0".join(lines))
        return self._digests[path, excluded_paths]


def _list_row_hashes(case: Case) -> dict[int | None, list[str]]:
    """Return the hash of the row values by grader entry `id`, and under None for the non-grader fields."""
    if case.rows is None:
        return {}
    indices = [(None, None), *((id(entry), index) for index, entry in enumerate(case.stimulus.graders))]
    return {key: [case.rows.get_digest([index])] for key, index in indices}


def list_hashed_files(directory: str, excluded_paths: frozenset[str] | None) -> list[str]:
    """Return the paths of the files and links copied from `directory`, in a stable order.

    Args:
        directory: The fixture directory.
        excluded_paths: The paths that the agent does not receive, or `None` if graders
            receive the directory.
    """
    listing = list_fixture_files(
        Path(directory), excluded_paths or frozenset(), for_grading=excluded_paths is None
    )
    components = (name.split("/") for name, status in listing.entries if not stat.S_ISDIR(status.st_mode))
    names = sorted(
        (segments[:-1], segments[-1])
        for segments in components
        if IGNORED_DIRECTORIES.isdisjoint(segments[:-1])
    )
    return [os.path.join(directory, *parents, name) for parents, name in names]


def _list_plugin_sources(entry: GraderEntry, grader: Grader) -> Iterator[str]:
    """Yield the source files of `grader`, and the package or file of each plugin class in its MRO."""
    yield from grader.list_source_paths()
    for grader_class in type(grader).__mro__ if entry.type not in BUILTIN_GRADERS else ():
        package = grader_class.__module__.partition(".")[0]
        source = getattr(sys.modules.get(package), "__file__", None)
        if source and package not in ("vally", "msgspec"):
            yield os.path.dirname(source) if os.path.basename(source) == "__init__.py" else source


def _try_compute_file_fingerprint(path: str) -> str:
    with suppress(OSError, ValueError):
        if os.path.isfile(path):
            return compute_file_fingerprint(path)
    return _UNREADABLE


def compute_file_fingerprint(path: str) -> str:
    """Return the executable bit and the hash of the regular file at `path`."""
    status = os.stat(path)
    return f"{status.st_mode & stat.S_IXUSR} {_hash_file(path, status.st_ino, status.st_ctime_ns)}"


@lru_cache(maxsize=1 << 16)
def _hash_file(path: str, inode: int, changed_ns: int) -> str:
    """Return the file's SHA-256. `inode` and `changed_ns` invalidate the cache.

    The result is cached, because a run hashes its fixtures before and after its hooks.
    """
    file_hash = hashlib.sha256()
    # `file_digest` clears a buffer of 256 KiB for each file, which takes longer than reading a small one.
    with open(path, "rb", buffering=0) as file:
        while chunk := file.read(1 << 16):
            file_hash.update(chunk)
    return file_hash.hexdigest()


def _compute_short_hash(value: object) -> str:
    return compute_digest(value)[:16]
