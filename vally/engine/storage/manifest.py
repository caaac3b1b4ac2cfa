"""`run.json`: the content and format of a run directory, and the inputs of its results."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field

from vally.engine.masking import redact_all_values, redact_config, redact_stimulus
from vally.engine.plan import Case, Fingerprint, Plan
from vally.engine.storage.settings import StoredSettings, compute_signature
from vally.errors import RecordError, UserError
from vally.support.ids import compute_digest
from vally.support.json_codec import decode_json, decode_typed_json

MANIFEST_FILE = "run.json"
FORMAT_VERSION = 3


class PlanEntry(Struct, rename="camel"):
    """The identity of one plan, and the hashes of the inputs of its results."""

    name: str
    eval_file_path: str
    variant: str
    model: str | None
    threshold: float | None
    #: The hash of each setting and of each stimulus in order, by name. A data set is one stimulus.
    settings: dict[str, str]
    stimuli: dict[str, str]
    #: The confidence level of each stimulus under `--runs auto`.
    confidence: dict[str, float] = {}
    fingerprints: dict[str, Fingerprint] = {}
    #: The content hash of each fixture, by stimulus and fixture name. Format 1 has none.
    #: The name `grader INDEX` has the hash of that grader's files, and can be absent in any format.
    fixtures: dict[str, dict[str, str]] = {}
    #: The hash of the `Judge.identity` that produced the plan's verdicts. Formats 1 and 2 have none.
    judge: str | None = None
    judge_endpoint_hash: str | None = None
    #: Whether the eval could not start. Formats 1 and 2 do not record it.
    has_start_error: bool = False
    #: The first and last number of each row range that the plan includes, by data set.
    row_ranges: dict[str, list[tuple[int, int]]] = {}

    @classmethod
    def from_plan(cls, plan: Plan, format_version: int = FORMAT_VERSION) -> PlanEntry:
        """Return the entry for `plan`, with hashes computed as in `format_version`."""
        settings = {
            "executor": plan.executor_name,
            "reasoning effort": plan.agent and plan.agent.effort,
            **plan.settings,
        }
        cases = plan.distinct_cases
        stimuli = {
            case.source_name: (_build_stimulus_hash_input(case, format_version), case.trials.count)
            for case in cases
        }
        if format_version >= 3:
            # `judge` is compared instead, and only if there are verdicts, so a wrong model can be corrected.
            settings.pop("judge model", None)
            if "executor config" in settings:
                listed_names = {name for case in cases for name in case.environment.secrets}
                config = msgspec.to_builtins(settings["executor config"])
                settings["executor config"] = redact_config(config, listed_names)
        return cls(
            plan.name,
            str(plan.path),
            plan.variant,
            plan.model,
            plan.threshold,
            _hash_values(settings),
            _hash_values(stimuli),
            {case.source_name: case.trials.confidence for case in cases if case.trials.confidence},
            {case.source_name: case.fingerprint for case in cases if case.fingerprint},
            judge_endpoint_hash=plan.judge_endpoint_hash,
            has_start_error=bool(plan.error),
            row_ranges={case.source_name: case.rows.list_row_ranges() for case in cases if case.rows},
        )

    def inherit_hashes(self, previous: PlanEntry) -> None:
        """Copy the hashes on which the results of the `previous` invocation depend."""
        self.fixtures, self.judge = previous.fixtures, previous.judge
        # A grader whose inputs changed between invocations has results of both, so none can be reused.
        for name, current in self.fingerprints.items():
            stored = previous.fingerprints.get(name, Fingerprint(current.fixtures, []))
            grader_hashes = [
                grader_hash if grader_hash in stored.graders else "" for grader_hash in current.graders
            ]
            agent_hash = stored.agent if stored.agent == current.agent else ""
            self.fingerprints[name] = Fingerprint(stored.fixtures, grader_hashes, stored.task, agent_hash)

    @property
    def title(self) -> str:
        """The eval's name with its variant and model."""
        return f"{self.name} (variant {self.variant}, model {self.model or 'default'})"


class SourceFile(Struct, rename="camel"):
    """A file that defines a run, such as a spec."""

    path: str
    #: `None` if `path` is not a readable file.
    content_hash: str | None

    @classmethod
    def from_path(cls, path: Path) -> SourceFile:
        """Return a `SourceFile` with `path` and the hash of its content."""
        try:
            return cls(str(path), compute_digest(path.read_bytes())[:16] if path.is_file() else None)
        except OSError:
            return cls(str(path), None)


class RunManifest(Struct, rename="camel", kw_only=True):
    """The content of `run.json`."""

    format_version: int = FORMAT_VERSION
    #: The directory's name at its creation. `run_id` is the id in the records.
    id: str
    run_id: str
    created_at: str
    #: The command that created the run, such as `eval`.
    command: str
    label: str | None
    targets: list[str]
    test_count: int
    #: The backend on which the run's agents last ran, if the command records it.
    backend: str | None = None
    plans: list[PlanEntry]
    # Formats 1 and 2 have none of the following fields.
    #: The run directory at the time when the other paths were stored.
    directory: str | None = None
    sources: list[SourceFile] = []
    settings: StoredSettings = field(default_factory=StoredSettings)
    signature: str | None = None

    def sign(self) -> None:
        """Sign the settings and the spec paths with the user's key, creating the key if necessary."""
        self.signature = compute_signature(self._signed_content, create_key=True)

    @property
    def is_signed(self) -> bool:
        """Whether `signature` is valid for the settings and spec paths under the user's key."""
        return self.signature is not None and self.signature == compute_signature(self._signed_content)

    @property
    def _signed_content(self) -> object:
        return self.directory, self.settings, [entry.eval_file_path for entry in self.plans]


def relocate_path(path: str, stored_directory: str | None, run_directory: Path) -> Path:
    """Return the current location of `path`, stored while the run was at `stored_directory`.

    The path keeps its position relative to `run_directory`, as when a project is moved or
    copied, unless it exists only at its original location.
    """
    current_directory = os.path.realpath(run_directory)
    if stored_directory in (None, "", current_directory) or not os.path.isabs(path):
        return Path(path)
    # The run directory is stored without symbolic links, so the same must hold for the path's directory.
    parent, name = os.path.split(path)
    relative_path = os.path.relpath(os.path.join(os.path.realpath(parent), name), stored_directory)
    moved_path = os.path.normpath(os.path.join(current_directory, relative_path))
    return Path(moved_path if os.path.exists(moved_path) or not os.path.exists(path) else path)


def read_manifest(run_directory: Path) -> RunManifest:
    """Return the manifest of `run_directory`. Raise `UserError` if it is missing, corrupt or too new."""
    path = run_directory / MANIFEST_FILE
    try:
        data = path.read_bytes()
        version = decode_json(data).get("formatVersion")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise UserError(f"{path}: format version {version} is from a later vally. Upgrade to open it.")
        return decode_typed_json(data, msgspec.json.Decoder(RunManifest))
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. {run_directory} is not a run directory.") from None
    except (RecordError, AttributeError) as error:
        raise UserError(f"{path} is corrupt: {error}. Start a new run.") from None


def describe_changes(previous: Sequence[PlanEntry], current: Sequence[PlanEntry]) -> Iterator[str]:
    """Yield a description of each difference between the plans of two invocations."""
    titles = [", ".join(entry.title for entry in entries) for entries in (previous, current)]
    if titles[0] != titles[1]:
        yield f"the evals were {titles[0]} and are now {titles[1]}"
        return
    for old, new in zip(previous, current, strict=True):
        yield from _describe_differences(f"{new.name}:", old.settings, new.settings)
        yield from _describe_differences(f"{new.name}: stimulus", old.stimuli, new.stimuli)
        if old.confidence != new.confidence:
            yield f"{new.name}: --runs auto or its --confidence changed"
        if old.stimuli == new.stimuli and list(old.stimuli) != list(new.stimuli):
            yield f"{new.name}: the stimuli are in another order"


def _describe_differences(prefix: str, old: dict[str, str], new: dict[str, str]) -> Iterator[str]:
    for name in old | new:
        if old.get(name) != new.get(name):
            change = "is new" if name not in old else "changed" if name in new else "was removed"
            yield f"{prefix} {name!r} {change}"


def _build_stimulus_hash_input(case: Case, format_version: int) -> object:
    """Return the value whose hash identifies the stimulus of `case` in `format_version`."""
    if format_version < 3:
        return redact_all_values(case.stimulus)
    stimulus = redact_stimulus(case.stimulus)
    if case.rows:
        return stimulus, case.rows.get_digest()
    if not case.agent_source.hidden_directories:
        return stimulus
    # `skill eval` names files by absolute paths below its hidden directories, which change when it moves.
    data = msgspec.json.encode(stimulus, order="sorted")
    for directory in case.agent_source.hidden_directories:
        data = data.replace(msgspec.json.encode(f"{directory}/").removesuffix(b'"'), b'"')
    return data.decode()


def _hash_values(values: dict[str, Any]) -> dict[str, str]:
    return {name: compute_digest(value)[:16] for name, value in values.items()}
