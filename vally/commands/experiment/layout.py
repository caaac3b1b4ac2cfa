"""The files of an experiment's directory, in Microsoft Vally's formats."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from vally.engine import (
    JOURNAL_FILE,
    MANIFEST_FILE,
    PLAN_SNAPSHOT_FILE,
    RESULTS_FILE,
    SHARD_MANIFEST_FILE,
    STATE_FILE,
    TRACES_FILE,
)
from vally.errors import UserError
from vally.records.trajectory import Record
from vally.spec.jsonfile import convert_json, load_json
from vally.spec.model import GraderEntry
from vally.support.text import safe_name

REPORT_FILE = "report.md"
MERGED_MANIFEST_FILE = "experiment-manifest.json"
COMPARISON_FILE = "comparison.jsonl"
PREVIOUS_COMPARISON_FILE = "comparison.previous.jsonl"
SUMMARIES_FILE = "run-summary.jsonl"
RESERVED_FILE_NAMES = (
    REPORT_FILE,
    PLAN_SNAPSHOT_FILE,
    SHARD_MANIFEST_FILE,
    MERGED_MANIFEST_FILE,
    COMPARISON_FILE,
    PREVIOUS_COMPARISON_FILE,
    MANIFEST_FILE,
    JOURNAL_FILE,
    STATE_FILE,
    RESULTS_FILE,
    TRACES_FILE,
)
FORMAT_VERSION = 2


def get_variant_directory_name(variant: str) -> str:
    """Return the name of the subdirectory that contains the results of `variant`."""
    return safe_name(variant)


class PlannedStimulus(Record):
    """A stimulus in the plan snapshot, with its graders and gates."""

    name: str
    graders: list[GraderEntry]
    environment: Any = None
    threshold: float | None = None
    min_pass_rate: float | None = None


class PlannedEval(Record, kw_only=True):
    """One eval on one variant. The planned stimuli exclude skipped stimuli."""

    eval_name: str
    eval_file: str
    variant: str
    model: str | None = None
    planned_stimulus_count: int
    input_stimulus_count: int
    planned_stimulus_names: list[str]
    runs: int
    threshold: float | None = None
    eval_description: str | None = None
    environment: Any = None
    executor_name: str = ""
    stimuli: list[PlannedStimulus]
    #: Why the eval could not start.
    error: str | None = None


class PlanSnapshot(Struct, rename="camel", tag_field="type", tag="experiment-plan-snapshot"):
    """The complete plan, identical in every shard."""

    version: int
    plan_digest: str
    vally_version: str
    evals: list[PlannedEval]
    diagnostics: list[dict[str, Any]]


class ExperimentIdentity(Record):
    """The fields that all shards of one run have in common."""

    run_id: str
    name: str
    experiment_file: str
    experiment_hash: str
    vally_version: str
    baseline: str
    variant_names: list[str]
    vary: list[str]
    plan_digest: str


class ShardStrategy(Record):
    """A shard strategy's name and its `--shard-strategy` argument."""

    name: str
    specifier: str


class ShardState(Record):
    """A shard's index, its assigned and completed trials, and its status."""

    index: int
    total: int
    strategy: ShardStrategy
    selected_shard_keys: list[str]
    completed_shard_keys: list[str]
    status: str


class ShardManifest(Struct, tag_field="type", tag="experiment-shard-manifest"):
    """The manifest of one shard's directory."""

    version: int
    experiment: ExperimentIdentity
    shard: ShardState


class MergedManifest(Struct, tag_field="type", tag="experiment-manifest"):
    """The manifest of a merged directory."""

    version: int
    experiment: ExperimentIdentity


class _VersionHeader(Struct):
    version: int


def read_versioned_file[T](path: Path, record_type: type[T]) -> T:
    """Decode the JSON file at `path`. Raise `UserError` if it is corrupt or has another format version."""
    try:
        document = load_json(path)
        if (version := convert_json(document, _VersionHeader, path).version) == FORMAT_VERSION:
            return convert_json(document, record_type, path)
    except UserError as error:
        raise UserError(f"{error}\nThe file is corrupt. Copy it again, or rerun the shard.") from None
    raise UserError(
        f"{path} has version {version}, not {FORMAT_VERSION}. Merge with the vally that wrote it."
    )
