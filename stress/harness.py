"""Shared benchmark code: flags, temporary directories, and a command's duration and peak memory."""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import psutil

#: The `vally` command in this interpreter's environment.
VALLY_COMMAND = [str(Path(sys.executable).with_name("vally"))]
QUIET_ENVIRONMENT = {"DO_NOT_TRACK": "1", "VALLY_TELEMETRY_OPTOUT": "1", "NO_COLOR": "1"}


@dataclass(frozen=True)
class Measurement:
    seconds: float
    #: The peak total memory of the process tree, with shared pages counted once.
    megabytes: float
    exit_code: int
    stdout: Path
    stderr: Path

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.megabytes:.0f} MB"

    def read_records(self) -> Iterator[dict]:
        with self.stdout.open("rb") as file:
            yield from map(json.loads, file)


def build_argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--peer", type=shlex.split, help="Microsoft Vally 0.19.0's command, to time beside ours"
    )
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the size of each input")
    parser.add_argument("--repeat", type=int, default=3, help="runs of each command; the median is shown")
    return parser


@contextmanager
def create_temporary_directory() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="vally-stress-") as directory:
        yield Path(directory)


def write_lines(path: Path, rows: Iterable[object]) -> Path:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    return path


def measure_command(
    argv: Sequence[object],
    cwd: Path,
    *,
    stdin: Path | None = None,
    pipe: bool = False,
    env: Mapping[str, str] | None = None,
    repeat: int = 1,
    expected_exit_code: int | None = 0,
) -> Measurement:
    """Return the median of `repeat` runs of `argv`. If `pipe` is true, `stdin` is piped through `cat`."""
    runs = [_measure_once(list(map(str, argv)), cwd, stdin, pipe, env or {}) for _ in range(repeat)]
    last_run = runs[-1]
    if expected_exit_code is not None and last_run.exit_code != expected_exit_code:
        raise SystemExit(
            f"{shlex.join(map(str, argv))} exited {last_run.exit_code}:\n"
            f"{last_run.stderr.read_text()[-2000:]}"
        )
    return summarize_runs(runs)


def summarize_runs(runs: Sequence[Measurement]) -> Measurement:
    """Return the median duration and the maximum peak memory, with the last run's output."""
    seconds, megabytes = median(run.seconds for run in runs), max(run.megabytes for run in runs)
    return replace(runs[-1], seconds=seconds, megabytes=megabytes)


def _measure_once(
    argv: list[str], cwd: Path, stdin: Path | None, pipe: bool, env: Mapping[str, str]
) -> Measurement:
    stdout_path, stderr_path, peak, done = cwd / "stdout", cwd / "stderr", [0], threading.Event()
    # Flush earlier writes, which would otherwise reach the disk during this run.
    stdout_path.unlink(missing_ok=True)
    os.sync()
    with ExitStack() as stack:
        source = stack.enter_context(open(stdin or os.devnull, "rb"))
        streams = {
            "stdout": stack.enter_context(stdout_path.open("wb")),
            "stderr": stack.enter_context(stderr_path.open("wb")),
        }
        started = time.perf_counter()
        if pipe:
            source = stack.enter_context(subprocess.Popen("cat", stdin=source, stdout=subprocess.PIPE)).stdout
        process = psutil.Popen(
            argv, cwd=cwd, env={**os.environ, **QUIET_ENVIRONMENT, **env}, stdin=source, **streams
        )
        watcher = threading.Thread(target=_sample_memory, args=(process, peak, done))
        watcher.start()
        _, status, _ = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        done.set()
        watcher.join()
    return Measurement(seconds, peak[0] / 1e6, os.waitstatus_to_exitcode(status), stdout_path, stderr_path)


def _sample_memory(process: psutil.Process, peak: list[int], done: threading.Event) -> None:
    interval_seconds = 0.02
    while not done.wait(interval_seconds):
        started, total_bytes = time.perf_counter(), 0
        with suppress(psutil.Error):
            for member in [process, *process.children(recursive=True)]:
                with suppress(psutil.Error):
                    total_bytes += member.memory_full_info().pss
        peak[0] = max(peak[0], total_bytes)
        # Sampling takes longer as memory grows, and must not take a core from the measured process.
        interval_seconds = max(0.02, 20 * (time.perf_counter() - started))


def print_heading(*headings: str) -> None:
    print_row(*headings)
    print_row(*["---"] * len(headings))


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_comparison(label: str, own_result: Measurement, peer: Measurement | None) -> None:
    """Print a row for the columns work, ours, Microsoft Vally, speed and memory."""
    if peer is None:
        print_row(label, own_result, "", "", "")
    else:
        memory = f"1/{peer.megabytes / own_result.megabytes:.1f}" if own_result.megabytes else ""
        print_row(label, own_result, peer, f"{peer.seconds / own_result.seconds:.1f}x", memory)
