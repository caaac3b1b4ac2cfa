"""Times the commands that need no model, on small and large inputs, beside Microsoft Vally."""

import json
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from pathlib import Path

import inputs
import msgspec
from harness import (
    VALLY_COMMAND,
    Measurement,
    build_argument_parser,
    create_temporary_directory,
    measure_command,
    print_comparison,
    print_heading,
    summarize_runs,
    write_lines,
)

from vally.records.atif_writer import write_atif
from vally.records.trajectory import Trajectory

GRADE_ARGS = ["grade", "-e", "eval.yaml"]
JSONL_FLAGS = ["--output", "jsonl"]
FILE_GRADERS = [
    {"type": "file-exists", "config": {"path": "**/module4*.py"}},
    {"type": "file-contains", "config": {"path": "package7/**/*.py", "value": "function_57("}},
    {"type": "file-not-matches", "config": {"path": "package1*/**/*.py", "pattern": r"\beval\("}},
]
DIFF_GRADERS = [
    {"type": "diff-contains", "config": {"value": "def function_7("}},
    {"type": "diff-not-contains", "config": {"value": "TODO"}},
]
#: Real documents lack some events, so a grader that limits or forbids events would be an error.
PRESENCE_GRADERS = [
    {"type": "transcript-contains", "config": {"substring": "the"}},
    {"type": "skill-invocation", "config": {"required": ["routing"]}},
    {"type": "completed"},
]
EXPORTER = """from vally.plugins.exporting import Exported

def prompts(export):
    (path := export.output_dir / "prompts.txt").write_text(str([one.prompt for one in export.spec.stimuli]))
    return Exported([path])

EXPORTERS = {"prompts": prompts}
"""


@dataclass
class Workload:
    name: str
    args: list[str]
    stdin: Path | None = None
    pipe: bool = False
    #: Whether Microsoft Vally has the command.
    is_in_peer: bool = True
    env: dict[str, str] | None = None
    #: Setup commands, which run with the same tool, and the directories to delete after each run.
    setup_commands: Sequence[list[str]] = ()
    output_directories: Sequence[str] = ("vally-results",)

    def run(self, tool: list[str], directory: Path) -> tuple[Measurement, Counter[object]]:
        for args in self.setup_commands:
            measure_command(tool + args, directory)
        measurement = measure_command(
            tool + self.args, directory, stdin=self.stdin, pipe=self.pipe, env=self.env
        )
        for name in self.output_directories:
            shutil.rmtree(directory / name, ignore_errors=True)
        grades = (
            record["gradeResult"] for record in (measurement.read_records() if "jsonl" in self.args else ())
        )
        return measurement, Counter((grade["passed"], round(grade["score"], 6)) for grade in grades)

    def print_result(self, peer: list[str] | None, directory: Path, repeat: int) -> None:
        """Alternate between the tools, so that variation in machine load affects both."""
        own_runs, peer_runs = [], []
        for _ in range(repeat):
            measurement, expected = self.run(VALLY_COMMAND, directory)
            own_runs.append(measurement)
            if peer and self.is_in_peer:
                measurement, verdicts = self.run(peer, directory)
                peer_runs.append(measurement)
                if verdicts != expected:
                    raise SystemExit(f"{self.name}: the verdicts differ")
        print_comparison(
            self.name, summarize_runs(own_runs), summarize_runs(peer_runs) if peer_runs else None
        )


def generate_grade_workloads(directory: Path, scale: float) -> Iterator[Workload]:
    def write_records(count: int, kilobytes: int, **extra_options: object) -> Path:
        return write_lines(
            directory / "in.jsonl", inputs.generate_trial_records(count, kilobytes, **extra_options)
        )

    spec, large_count, small_count = (
        directory / "eval.yaml",
        round(10_000 * scale),
        max(1, round(300 * scale)),
    )
    inputs.write_spec(spec, inputs.FIVE_GRADERS)
    yield Workload("`grade`, one record", GRADE_ARGS + JSONL_FLAGS, write_records(1, 20))
    yield Workload(
        f"`grade`, {small_count:,} records of 600 KB",
        GRADE_ARGS + JSONL_FLAGS,
        write_records(small_count, 600),
    )
    yield Workload(
        f"`grade`, {large_count:,} records of 20 KB",
        GRADE_ARGS + JSONL_FLAGS,
        typical_input := write_records(large_count, 20),
    )
    yield Workload("the same from a pipe", GRADE_ARGS + JSONL_FLAGS, typical_input, pipe=True)
    yield Workload("the same to the console", GRADE_ARGS, typical_input)
    inputs.write_spec(spec, inputs.EVENT_GRADERS)
    yield Workload("the same with five graders of events", GRADE_ARGS + JSONL_FLAGS, typical_input)
    inputs.write_spec(spec, inputs.MANY_PATTERNS)
    yield Workload("the same with 30 patterns", GRADE_ARGS + JSONL_FLAGS, typical_input)
    inputs.write_spec(spec, inputs.FIVE_GRADERS)
    yield Workload(
        "the same in many scripts, not ASCII",
        GRADE_ARGS + JSONL_FLAGS,
        mixed_input := write_records(large_count, 20, words=inputs.MULTILINGUAL_WORDS),
    )
    inputs.write_spec(spec, inputs.MIXED_GRADERS)
    yield Workload("many scripts, graders of text and events", GRADE_ARGS + JSONL_FLAGS, mixed_input)
    yield Workload("many scripts, the same from a pipe", GRADE_ARGS + JSONL_FLAGS, mixed_input, pipe=True)
    inputs.write_spec(spec, inputs.COMMON_GRADERS)
    yield Workload("many scripts, the commonest graders, two failing", GRADE_ARGS + JSONL_FLAGS, mixed_input)
    inputs.write_spec(spec, FILE_GRADERS)
    tree, record_count = inputs.write_tree(directory / "tree", 5000), max(1, round(30 * scale))
    yield Workload(
        f"`grade`, {record_count} records, file graders on 5,000 files",
        GRADE_ARGS + JSONL_FLAGS,
        write_records(record_count, 2, work_dir=str(tree)),
    )


def generate_atypical_workloads(directory: Path, scale: float) -> Iterator[Workload]:
    """Yield workloads with atypical records."""

    def generate_records(count: int, kilobytes: int, **changes: object) -> Iterator[dict]:
        for record in inputs.generate_trial_records(round(count * scale), kilobytes):
            yield record | {"trajectory": record["trajectory"] | changes}

    def build_workload(name: str, rows: Iterator[dict], **extra_options: object) -> Workload:
        rows = list(rows)
        return Workload(
            f"`grade`, {len(rows):,} {name}",
            GRADE_ARGS + JSONL_FLAGS,
            write_lines(directory / "in.jsonl", rows),
            **extra_options,
        )

    spec = inputs.write_spec(directory / "eval.yaml", inputs.FIVE_GRADERS)
    yield build_workload("records of 1 KB", generate_records(50_000, 1, events=[]))
    legacy_records = (
        {key: record[key] for key in ("status", "trajectory", "gradeResult")}
        for record in generate_records(5000, 20)
    )
    yield build_workload("records as Microsoft Vally's `grade` writes them", legacy_records)
    keys = {f"SERVICE{n}_API_KEY": f"made-up-{sha256(bytes(n)).hexdigest()[:40]}" for n in range(3)}
    yield build_workload("records, with three keys to mask", generate_records(5000, 20), env=keys)
    yield build_workload(
        "answers of 50 KB", generate_records(2000, 2, output=" ".join(inputs.MULTILINGUAL_WORDS * 500))
    )
    inputs.write_spec(spec, DIFF_GRADERS)
    yield build_workload(
        "diffs of 40 files, diff graders", generate_records(3000, 2, diff=inputs.build_diff(40))
    )


def generate_atif_workloads(directory: Path, scale: float, documents: Path) -> Iterator[Workload]:
    inputs.write_spec(directory / "eval.yaml", inputs.FIVE_GRADERS[:3] + PRESENCE_GRADERS)
    parsed_documents = [json.loads(path.read_bytes()) for path in sorted(documents.glob("*.json"))]
    # Microsoft Vally rejects a document without `session_id`, although ATIF 1.7 allows it.
    rows = [document for document in parsed_documents if document.get("session_id")] * max(
        1, round(200 * scale)
    )
    atif = write_lines(directory / "atif.jsonl", rows)
    yield Workload(
        f"`grade`, {len(rows):,} real ATIF documents", [*GRADE_ARGS, *JSONL_FLAGS, "--stimulus", "task"], atif
    )


def generate_eval_workloads(directory: Path, scale: float) -> Iterator[Workload]:
    spec, run = directory / "eval.yaml", ["eval", "-e", "eval.yaml", "--workers", "16"]
    inputs.write_spec(spec, inputs.FIVE_GRADERS)
    yield Workload("`eval`, one mock trial", run)
    inputs.write_spec(spec, inputs.FIVE_GRADERS, stimuli=50)
    runs = max(1, round(10 * scale))
    yield Workload(f"`eval`, {50 * runs:,} mock trials, 16 workers", [*run, "--runs", str(runs)])
    inputs.write_tree(directory / "tree", 5000)
    graders = [{"type": "diff-empty"}, {"type": "diff-not-contains", "config": {"value": "TODO"}}]
    inputs.write_spec(spec, graders, agent_environment={"files": [{"src": "tree", "dest": "."}]})
    yield Workload(f"`eval`, {runs} trials, 5,000 files, diff graders", [*run, "--runs", str(runs)])


def generate_lint_workloads(directory: Path, scale: float) -> Iterator[Workload]:
    yield Workload("`--help`", ["--help"])
    yield Workload("`init`", ["init", "--force"])
    count = round(500 * scale)
    for number in range(count):
        inputs.write_spec(
            directory / "specs" / str(number) / "eval.yaml",
            inputs.FIVE_GRADERS + inputs.EVENT_GRADERS,
            stimuli=5,
        )
        skill = directory / "skills" / f"skill-{number}" / "SKILL.md"
        skill.parent.mkdir(parents=True)
        body = "## Step\n\nRun the tests, then read [this page](SKILL.md) and `fix` what fails.\n\n" * 30
        skill.write_text(f"---\nname: skill-{number}\ndescription: Fixes routes.\n---\n{body}")
    yield Workload("`lint`, one spec", ["lint", "-e", "specs/0/eval.yaml"])
    yield Workload(f"`lint`, {count:,} specs", ["lint", "-e", "specs"])
    yield Workload(f"`lint`, {count:,} skills", ["lint", "skills"])
    yield Workload(f"`migrate --check`, {count:,} specs", ["migrate", "--check", "specs"], is_in_peer=False)


def generate_other_workloads(directory: Path, scale: float) -> Iterator[Workload]:
    count, spec = max(2, round(100 * scale)), directory / "eval.yaml"
    patch = "diff --git a/a.txt b/a.txt\nnew file mode 100644\n"
    patch += "--- /dev/null\n+++ b/a.txt\n@@ -0,0 +1 @@\n+fixed\n"
    graders = [{"type": "file-contains", "config": {"path": "a.txt", "value": "fixed"}}]
    inputs.write_spec(spec, graders, stimuli=count, stimulus_fields={"golden_patch": {"inline": patch}})
    yield Workload(f"`oracle`, {count:,} golden patches", ["oracle", "-e", "eval.yaml"])
    yield Workload(f"`audit`, {count:,} stimuli", ["audit", "-e", "eval.yaml"], is_in_peer=False)

    inputs.write_spec(spec, inputs.FIVE_GRADERS, stimuli=count)
    variants = {name: {"overrides": {"model": name}} for name in "ab"}
    plan = {
        "name": "x",
        "evals": ["eval.yaml"],
        "vary": ["/defaults/model"],
        "baseline": "a",
        "variants": variants,
    }
    write_lines(directory / "experiment.yaml", [plan])
    experiment = ["experiment", "run", "experiment.yaml"]
    yield Workload("`experiment run --dry-run`", [*experiment, "--dry-run"])
    yield Workload(f"`experiment run`, {2 * count:,} mock trials", experiment)

    shards = [f"shards/nightly/shard-{number}-of-2" for number in (1, 2)]
    shard_commands = [
        [*experiment, "--run-id", "nightly", "--shard", f"{n}/2", "--output-dir", "shards"] for n in (1, 2)
    ]
    merge = ["experiment", "merge", *shards, "-o", "merged"]
    yield Workload(
        f"`experiment merge`, {2 * count:,} trials",
        merge,
        setup_commands=shard_commands,
        output_directories=["shards", "merged"],
    )
    (directory / "exporter.py").write_text(EXPORTER)
    yield Workload(
        f"`export`, {count:,} stimuli",
        ["export", "-e", "eval.yaml", "--exporter", "./exporter.py"],
        is_in_peer=False,
    )

    inputs.write_spec(spec, inputs.FIVE_GRADERS[:3] + inputs.EVENT_GRADERS)
    records = list(inputs.generate_trial_records(10 * count, 20))
    documents = (write_atif(msgspec.convert(record["trajectory"], Trajectory)) for record in records)
    atif = write_lines(directory / "atif.jsonl", documents)
    yield Workload(
        f"`grade`, {len(records):,} ATIF documents", [*GRADE_ARGS, *JSONL_FLAGS, "--stimulus", "task"], atif
    )
    write_lines(directory / "in.jsonl", records)
    yield Workload(f"`simulate record`, {len(records):,} trials", ["simulate", "record", "in.jsonl"])

    for name in "ab":
        measure_command(
            [*VALLY_COMMAND, "eval", "-e", spec, "--runs", 10 * count, "--output-dir", name], directory
        )
    first, second = (str(next((directory / name).iterdir())) for name in "ab")
    compare = ["compare", "--baseline", first, "--treatment", second, "--no-judge"]
    yield Workload(f"`compare --no-judge`, {10 * count:,} pairs", compare, is_in_peer=False)
    yield Workload(f"`report`, {10 * count:,} trials", ["report", first], is_in_peer=False)
    with open(f"{first}/results.jsonl") as results_file:
        labels = [
            {"itemId": record["itemId"], "label": "pass"}
            for record in map(json.loads, results_file)
            if "itemId" in record
        ]
    write_lines(directory / "labels.jsonl", labels)
    yield Workload(
        f"`calibrate`, {len(labels):,} labels",
        ["calibrate", first, "--labels", "labels.jsonl"],
        is_in_peer=False,
    )
    yield Workload("`schema`", ["schema"], is_in_peer=False)
    yield Workload("`completion`", ["completion", "bash"], is_in_peer=False)


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument("-k", default="", help="only work whose name contains this")
    parser.add_argument(
        "--atif", type=Path, metavar="DIR", help="a directory of agents' ATIF files, to grade too"
    )
    args = parser.parse_args()
    print_heading("work", "ours", "Microsoft Vally", "speed", "memory")
    atif_groups = [partial(generate_atif_workloads, documents=args.atif.resolve())] if args.atif else []
    for group in (
        generate_grade_workloads,
        generate_atypical_workloads,
        *atif_groups,
        generate_eval_workloads,
        generate_lint_workloads,
        generate_other_workloads,
    ):
        with create_temporary_directory() as directory:
            for workload in group(directory, args.scale):
                if args.k in workload.name:
                    workload.print_result(args.peer, directory, args.repeat)


if __name__ == "__main__":
    main()
