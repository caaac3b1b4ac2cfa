"""Judged grading under load, limits and faults, beside Microsoft Vally.

The judge is the scripted server, so this measures framework overhead, not any model.
"""

import json
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import inputs
from harness import (
    VALLY_COMMAND,
    Measurement,
    build_argument_parser,
    create_temporary_directory,
    measure_command,
    print_heading,
    print_row,
    write_lines,
)

PROMPT_GRADERS = [{"type": "prompt"}]
CLIENT_MODULES = {"httpx2", "tenacity", "genai_prices"}
#: Each row's label, record count, server flags and target.
FAULTS = [
    ("an unannounced limit of 20/s", 300, "--rate-limit=20", "16/s, at most 100 429s, none lost"),
    ("the same, in bursts of only 2", 300, "--rate-limit=20 --burst=2", "18/s, none lost"),
    ("an unannounced limit of 5/s", 100, "--rate-limit=5", "none lost"),
    ("an unannounced limit of 1/s", 30, "--rate-limit=1", "none lost"),
    ("20% of replies are 500s", 300, "--error-share=0.2", "none lost"),
]


@dataclass(frozen=True)
class GradingTool:
    name: str
    command: list[str]
    scale: float
    max_record_count: int = sys.maxsize


@dataclass(frozen=True)
class GradingRun:
    tool: GradingTool
    records: int
    verdicts: int
    statuses: Counter[str]
    measurement: Measurement

    def print_result(self, label: str, target: str, *, finished: bool = True) -> GradingRun:
        speed, lost = (
            self.verdicts / self.measurement.seconds,
            self.records - self.verdicts if finished else "",
        )
        requests, memory = self.statuses.total(), round(self.measurement.megabytes)
        counts = lost, requests, self.statuses["429"], memory
        print_row(label, self.tool.name, f"{self.records:,}", f"{speed:,.1f}", *counts, target)
        return self


@contextmanager
def start_scripted_server(*faults: str) -> Iterator[tuple[str, Path]]:
    """Yield the URL of a new server process, and a directory with an empty cache."""
    command = [sys.executable, "-m", "vally.scripted", *faults]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with create_temporary_directory() as directory, subprocess.Popen(command, text=True, **pipes) as server:
        try:
            yield server.stdout.readline().strip(), directory
        finally:
            server.terminate()


def fetch_status_counts(url: str) -> Counter[str]:
    with build_opener(ProxyHandler({})).open(f"{url}/stats") as response:
        return Counter(json.load(response)["statuses"])


def run_grade(
    tool: GradingTool,
    url: str,
    directory: Path,
    records: int,
    graders: list[dict] = PROMPT_GRADERS,
    **env: str,
) -> GradingRun:
    records = max(2, min(round(records * tool.scale), tool.max_record_count))
    provider = {"baseUrl": url, "apiKeyEnv": "SCRIPTED_KEY"}
    inputs.write_spec(directory / "eval.yaml", graders, defaults={"judge_provider": provider})
    stdin = write_lines(
        directory / "in.jsonl", inputs.generate_trial_records(records, 6, work_dir=str(directory))
    )
    env["SCRIPTED_KEY"] = "not-a-real-key"
    if tool.name == "ours":
        # Microsoft Vally caches no verdicts, and would unpack its runtime into each new cache directory.
        env["XDG_CACHE_HOME"] = str(directory / "cache")
    before = fetch_status_counts(url)
    argv = [*tool.command, "-e", "eval.yaml", "--output", "jsonl"]
    measurement = measure_command(argv, directory, stdin=stdin, env=env, expected_exit_code=None)
    with measurement.stdout.open("rb") as output_file:
        # The output of a killed run may end with a truncated line.
        grades = (json.loads(line).get("gradeResult") for line in output_file if line.endswith(b"\n"))
        verdicts = sum(bool(grade) and grade.get("status") != "error" for grade in grades)
    if not verdicts:
        print(f"{tool.name} gave no verdict:\n{measurement.stderr.read_text()[-1000:]}", file=sys.stderr)
    return GradingRun(tool, records, verdicts, fetch_status_counts(url) - before, measurement)


def run_benchmarks(tool: GradingTool) -> list[str]:
    """Print a row per workload, and return the violated guarantees. Speed is reported, not checked."""
    with start_scripted_server("--latency=200ms") as server:
        runs = [
            run_grade(tool, *server, 2000).print_result("replies after 200 ms", "295/s"),
            cached_run := run_grade(tool, *server, 2000).print_result("the same again", "no request"),
            run_grade(tool, *server, 2000, inputs.FIVE_GRADERS).print_result(
                "no judge", "no client is imported"
            ),
        ]
        log = run_grade(tool, *server, 2, inputs.FIVE_GRADERS, PYTHONPROFILEIMPORTTIME="1").measurement.stderr
        imported_clients = CLIENT_MODULES & {
            line.rpartition("|")[2].strip() for line in log.read_text().splitlines()
        }
    with start_scripted_server("--latency=200ms") as server:
        concurrent_tool = replace(tool, command=[*tool.command, "--workers", "256"])
        runs.append(run_grade(concurrent_tool, *server, 2000).print_result("256 workers", "700/s"))
    for label, records, fault, target in FAULTS:
        with start_scripted_server("--latency=200ms", *fault.split()) as server:
            runs.append(run_grade(tool, *server, records).print_result(label, target))
    killed_tool = replace(
        tool, command=["timeout", "-s", "KILL", "8", *tool.command], max_record_count=sys.maxsize
    )
    for records in (4000, 40_000):
        with start_scripted_server("--latency=2s") as server:
            run = run_grade(killed_tool, *server, records)
            run.print_result("replies after 2 s, stopped at 8 s", "memory stays flat", finished=False)
    violations = {
        "verdicts were lost": any(run.verdicts < run.records for run in runs),
        "a regrade made requests": cached_run.statuses.total(),
        f"a spec without judges imported {', '.join(sorted(imported_clients))}": imported_clients,
    }
    return [fault for fault, is_violated in violations.items() if is_violated]


def main() -> None:
    parser = build_argument_parser(__doc__)
    parser.add_argument(
        "--peer-records", type=int, default=60, help="the most that Microsoft Vally judges in one run"
    )
    parser.set_defaults(repeat=1)
    args = parser.parse_args()
    print_heading("work", "tool", "records", "verdicts/s", "lost", "requests", "429s", "peak MB", "target")
    violations: list[str] = []
    for _ in range(args.repeat):
        violations += run_benchmarks(
            GradingTool("ours", [*VALLY_COMMAND, "grade", "--workers", "64"], args.scale)
        )
    if args.peer:
        # The peer is too slow to meet the higher limits, and does not finish under the lowest.
        with start_scripted_server("--latency=200ms") as server:
            peer = GradingTool("Microsoft Vally", [*args.peer, "grade"], args.scale, args.peer_records)
            run_grade(peer, *server, 2000).print_result("replies after 200 ms", "")
    sys.exit("; ".join(violations) or 0)


if __name__ == "__main__":
    main()
