"""The immutable description of a run: plans, their cases, and the trials of each case."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, zip_longest
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from vally.executors.base import Executor
from vally.graders.grader_set import GraderSet, ReusedResults
from vally.judges.judge import Judge
from vally.records.results import TrialResult, Verdict, compute_verdict
from vally.records.trajectory import Trajectory
from vally.spec.environment import EMPTY_ENVIRONMENT, Environment
from vally.spec.model import Defaults, Hooks, Stimulus
from vally.support.text import safe_name

if TYPE_CHECKING:
    from vally.datasets.row_store import RowStore

DEFAULT_TIMEOUT_SECONDS = 120.0
_MAX_NAME_BYTES = 60


class Fingerprint(Struct, omit_defaults=True):
    """Hashes of the agent's fixtures and of each grader's inputs. An empty hash means unknown."""

    fixtures: str
    graders: list[str]
    #: The hash of the agent's task: the prompts, the attachments and the limits.
    task: str = ""
    #: The hash of the agent's environment, including the content of its files and programs.
    agent: str = ""


class RecordedTrial(NamedTuple):
    """A stored trial that is graded again."""

    result: TrialResult
    #: The previous results of the graders that need not run again.
    reused_results: ReusedResults


class AgentSource(Struct, frozen=True, kw_only=True):
    """A source that runs the plan's agent to produce each trial."""

    #: The hard limit in seconds, or None for no limit.
    timeout: float | None = DEFAULT_TIMEOUT_SECONDS
    skills: Sequence[Path] = ()
    #: Whether `skills` are copied into the workspace. By default they are in a sibling directory, which no
    #: grader reads.
    has_skills_in_workspace: bool = False
    #: Directories whose paths the agent does not receive, and that a confined agent cannot read.
    hidden_directories: Sequence[Path] = ()
    #: False if the agent runs in this process and nothing reads files. The trial then gets no directory.
    needs_workspace: bool = True
    #: Runs after the agent, with the trajectory, the workspace and the trial's directory. It may block.
    on_finish: Callable[[Trajectory, Path, Path], None] | None = None


class RecordedSource(Struct, frozen=True):
    """A source for a trial with an existing trajectory, which needs no agent, workspace or directory."""

    read_trajectory: Callable[[], Trajectory]


@dataclass(frozen=True)
class RegradedSource:
    """A source that imports each trial from a previous run."""

    #: Receives the trial, and the id and the directory of the new run.
    import_trial: Callable[[PlannedTrial, str, Path], RecordedTrial]
    #: Returns where a trial's workspace is restored from, because the new run's copies are masked.
    #: If None, it is restored from the new run.
    get_run_directory: Callable[[PlannedTrial], Path] | None = None


class Skipped(Struct, frozen=True):
    """A source that records each trial as skipped."""

    reason: str


class Unsupported(Struct, frozen=True):
    """A source that records each trial as an error, without starting an agent."""

    reason: str


type TrialSource = AgentSource | RecordedSource | RegradedSource | Skipped | Unsupported


class TrialPolicy(Struct, frozen=True, kw_only=True):
    """The trial count of a case, and the minimum passing score of a trial."""

    count: int = 1
    threshold: float | None = None
    #: If set, `count` is a cap, and trials are added until `min_pass_rate` is decided at this confidence.
    confidence: float | None = None
    #: The indices of the trials that belong to this shard, or None for all.
    shard_indices: Sequence[int] | None = None

    @property
    def trial_indices(self) -> Sequence[int]:
        """The indices of the trials that this run executes."""
        return range(self.count) if self.shard_indices is None else self.shard_indices


class OutputLayout(Struct, frozen=True, kw_only=True):
    """The output paths and saved content of a case's trials."""

    #: The case's directory, relative to the run directory. `Schedule` derives the default from the names.
    directory: Path | None = None
    #: Whether the files of the case's only trial go in `directory` itself, not in a numbered subdirectory.
    is_flat: bool = False
    #: The trial's name in the state file, if the command defines its own.
    test_id: str | None = None
    #: The path at which the workspace is retained after the run.
    workspace_path: Path | None = None
    saves_patch: bool = True
    #: Whether the record includes the diff even if no grader reads it.
    includes_diff: bool = False


_DEFAULT_AGENT_SOURCE = AgentSource()


class Case(Struct, frozen=True, kw_only=True, eq=False):
    """A resolved stimulus, with its graders and the source of its trials.

    A case with `rows` is a row of a data set that is not in memory. Only the name and the tags of its
    `stimulus` come from that row. The other fields and `graders` come from the first row, until `load_row` is
    called.
    """

    stimulus: Stimulus
    graders: GraderSet
    source: TrialSource = _DEFAULT_AGENT_SOURCE
    trials: TrialPolicy = TrialPolicy()
    output: OutputLayout = OutputLayout()
    fingerprint: Fingerprint | None = None
    rows: RowStore | None = None
    row_index: int = 0

    def load_row(self) -> Case:
        """Return a copy with the content of its row, or the case itself if it has no `rows`."""
        if self.rows is None:
            return self
        stimulus, graders = self.rows.load_row(self.row_index, self.stimulus.name)
        return replace(self, stimulus=stimulus, graders=graders, rows=None)

    @property
    def source_name(self) -> str:
        """The name of the stimulus in the spec, which the rows of a data set share."""
        return self.rows.name if self.rows else self.stimulus.name

    @property
    def agent_source(self) -> AgentSource:
        """`source` if an agent produces the trials, and otherwise the default `AgentSource`."""
        return self.source if isinstance(self.source, AgentSource) else _DEFAULT_AGENT_SOURCE

    @property
    def skip_reason(self) -> str | None:
        """Why the case is skipped, or None if it is not."""
        return self.source.reason if isinstance(self.source, Skipped) else None

    @property
    def environment(self) -> Environment:
        """The stimulus's resolved environment, which is empty if it has none."""
        environment = self.stimulus.environment
        return environment if isinstance(environment, Environment) else EMPTY_ENVIRONMENT

    def with_workspace_path(self, path: Path | None) -> Case:
        """Return a copy whose workspace is retained at `path`, or is temporary if `path` is None."""
        return replace(self, output=replace(self.output, workspace_path=path))


def list_distinct_cases(cases: Iterable[Case]) -> list[Case]:
    """Return `cases` with only the first row of each data set, which represents all its rows."""
    distinct: dict[object, Case] = {}
    for case in cases:
        distinct.setdefault(case.rows or case, case)
    return list(distinct.values())


class AgentConfig(Struct, frozen=True):
    """An executor, with the settings that apply to all its trials."""

    name: str
    executor: Executor
    effort: str | None = None
    #: Directories that the executor reads besides the spec's, and that a cluster node therefore receives.
    input_directories: Sequence[Path] = ()
    #: Paths that a cluster node must not receive.
    private_paths: Sequence[Path] = ()


class Plan(Struct, frozen=True, kw_only=True, eq=False, dict=True, weakref=True):
    """One eval on one variant and model. A plan with an `error` could not start, and has no cases."""

    name: str
    path: Path
    variant: str = "main"
    model: str | None = None
    #: None if no case has an `AgentSource`.
    agent: AgentConfig | None = None
    judge: Judge | None = None
    #: The hash of the judge's endpoint that the fingerprints of the cases include.
    judge_endpoint_hash: str | None = None
    #: The model and endpoint of simulated users. If None, an agent receives only a stimulus's prompts.
    user_defaults: Defaults | None = None
    cases: Sequence[Case] = ()
    threshold: float | None = None
    #: The number of stimuli in the spec, before any filter.
    stimuli_total: int | None = None
    error: str | None = None
    #: The other inputs that determine the results, by name. A run resumes only if none has changed.
    settings: Mapping[str, Any] = {}
    hooks: Hooks | None = None
    #: Whether the session has already registered the secrets in the stimuli, so that they need no second
    #: search.
    has_registered_secrets: bool = False
    #: The parent of the cases' directories, relative to the run directory. The default is the variant's name.
    directory: Path | None = None
    #: The `experiment` block of the plan's records, without the run's id.
    experiment: dict[str, str] | None = None
    #: For the baseline of `eval --baseline REF`: the spec's path in the checkout of that ref.
    base_spec_path: Path | None = None
    #: More paths that are excluded from the agent's fixture directories.
    withheld_paths: Sequence[Path] = ()

    @cached_property
    def spec_directory(self) -> Path:
        """The base of the spec's relative paths."""
        return self.path.parent

    @cached_property
    def agent_directory(self) -> Path:
        """The base of the relative paths of the agent's environment and attachments."""
        return (self.base_spec_path or self.path).parent

    @cached_property
    def distinct_cases(self) -> list[Case]:
        """The cases, with only the first row of each data set."""
        return list_distinct_cases(self.cases)

    @property
    def executor_name(self) -> str:
        """The name of the agent's executor, which is empty if the plan has no agent."""
        return self.agent.name if self.agent else ""

    @property
    def eval_file(self) -> str:
        """The spec's path. In an experiment it is relative to the experiment file, and so portable."""
        return self.experiment["evalFile"] if self.experiment else str(self.path)

    @property
    def qualifier(self) -> str:
        """The variant and the model if they apply. A variant with the name of its model is omitted."""
        variant = self.variant if self.variant != "main" or self.experiment else None
        return ", ".join(dict.fromkeys(filter(None, (variant, self.model))))

    @property
    def title(self) -> str:
        """The eval's name, with its `qualifier`."""
        return f"{self.name} ({qualifier})" if (qualifier := self.qualifier) else self.name


class PlannedTrial(Struct, frozen=True):
    """One trial of a case in a run's schedule."""

    plan: Plan
    case: Case
    index: int
    #: The zero-based position in the run, which identifies the trial in the journal.
    number: int
    #: The case's directory, relative to the run directory. None if the trial saves no files.
    case_directory: Path | None = None

    @property
    def id(self) -> str:
        """The `itemId` of the trial's record."""
        return (
            f"{_format_id_prefix(self.plan, self.case)}{self.index:0{len(str(self.case.trials.count - 1))}}"
        )

    @property
    def shard_key(self) -> str | None:
        """The machine-independent id of an experiment's trial, or None outside an experiment."""
        plan = self.plan
        return plan.eval_file + self.id.removeprefix(str(plan.path)) if plan.experiment else None

    @property
    def title(self) -> str:
        """The stimulus name, with the trial's one-based index if the case has several trials."""
        name = self.case.stimulus.name
        return f"{name} (trial {self.index + 1})" if self.case.trials.count > 1 else name

    @property
    def test_id(self) -> str:
        """The trial's identifier among the trials of its variant."""
        return (
            self.case.output.test_id
            or f"{self.plan.name}::{self.plan.model or '_'}::{self.case.stimulus.name}::{self.index}"
        )

    @property
    def directory(self) -> Path:
        """The directory of the trial's files, relative to the run directory."""
        assert self.case_directory is not None
        return self.case_directory if self.case.output.is_flat else self.case_directory / str(self.index)

    def load_row(self) -> PlannedTrial:
        """Return the trial with a case that can be executed and graded. See `Case.load_row`."""
        return replace(self, case=self.case.load_row()) if self.case.rows else self

    def compute_verdict(self, result: TrialResult) -> Verdict:
        """Return the verdict of `result` under the case's threshold."""
        return compute_verdict(result.status, result.grade_result, self.case.trials.threshold)


#: The order of trials. `stimulus` groups the variants of each stimulus, so that a run that stops early can
#: still compare them. `plan` is the order of the plans and their cases, in which the results are then
#: reported too.
type TrialOrder = Literal["id", "stimulus", "plan"]


class Schedule:
    """The trials of some plans, created on demand."""

    def __init__(self, plans: Sequence[Plan], order: TrialOrder = "id") -> None:
        self.plans = plans
        self._order = order
        self._first_numbers: dict[Case, int] = {}
        self._directories: dict[Case, Path] = {}
        self._trial_count = 0
        used_directories: set[str] = set()
        for plan in plans:
            for case in plan.cases:
                self._first_numbers[case] = self._trial_count
                self._trial_count += len(case.trials.trial_indices)
                if case.agent_source.needs_workspace:
                    self._directories[case] = case.output.directory or _allocate_directory(
                        plan, case, used_directories
                    )

    def __len__(self) -> int:
        return self._trial_count

    def __iter__(self) -> Iterator[PlannedTrial]:
        if self._order != "stimulus":
            for plan, case in self._iterate_cases():
                yield from self.iterate_trials(plan, case)
            return
        # The variants alternate by trial, so that a drift of the model affects them equally.
        for _, group in groupby(self._iterate_cases(), key=lambda pair: pair[1].stimulus.name):
            for trials in zip_longest(*(self.iterate_trials(plan, case) for plan, case in group)):
                yield from filter(None, trials)

    def _iterate_cases(self) -> Iterator[tuple[Plan, Case]]:
        if self._order == "plan":
            yield from ((plan, case) for plan in self.plans for case in plan.cases)
            return
        yield from sorted(
            ((plan, case) for plan in self.plans for case in plan.distinct_cases if not case.rows),
            key=lambda pair: _format_id_prefix(*pair) if self._order == "id" else pair[1].stimulus.name,
        )
        # Rows keep their order, and the plans alternate, so that a run that stops early can compare them.
        for cases in zip_longest(*(filter(attrgetter("rows"), plan.cases) for plan in self.plans)):
            yield from ((plan, case) for plan, case in zip(self.plans, cases, strict=True) if case)

    def iterate_trials(self, plan: Plan, case: Case) -> Iterator[PlannedTrial]:
        """Return an iterator over the trials of `case`, in index order."""
        directory, numbered_indices = (
            self._directories.get(case),
            enumerate(case.trials.trial_indices, self._first_numbers[case]),
        )
        return (PlannedTrial(plan, case, index, number, directory) for number, index in numbered_indices)


def to_file_name(name: str) -> str:
    """Return a safe version of `name`, truncated so that several fit in one file name."""
    return safe_name(name).encode()[:_MAX_NAME_BYTES].decode(errors="ignore")


def _format_id_prefix(plan: Plan, case: Case) -> str:
    return f"{plan.path}::{plan.variant}::{plan.model or '_'}::{case.stimulus.name}::trial-"


def _allocate_directory(plan: Plan, case: Case, used_directories: set[str]) -> Path:
    """Return a directory for `case` that is not in `used_directories`, and add it to that set.

    Different names can have the same safe name, and some file systems are case-insensitive.
    """
    parent = plan.directory or Path("" if plan.variant == "main" else to_file_name(plan.variant))
    names = [plan.name, case.stimulus.name, plan.model or "default-model"]
    directory = parent.joinpath(*map(to_file_name, names))
    if str(directory).casefold() in used_directories:
        directory = directory.with_name(f"{directory.name}__{len(used_directories)}")
    used_directories.add(str(directory).casefold())
    return directory
