"""Times `ingest` on 100,000 trials, beside Microsoft Vally's, and then the API and each view of them.

A view is timed twice: until its data has arrived, and until Chromium has drawn it."""

import builtins
import itertools
import json
import keyword
import os
import random
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from urllib.request import urlopen

import harness
from playwright.sync_api import Page, sync_playwright

TRIAL_COUNT = 100_000
MODELS, REPEATS = ("large", "small"), 5
# Varied text, since the store compresses it.
WORDS = dir(builtins) + keyword.kwlist * 5
TIMESTAMP = "2026-03-01T10:00:00.000Z"
API_PATHS = [
    "runs",
    "runs/run-1",
    "outcomes?passed=false",
    *(f"runs/run-1/{table}" for table in ("matrix", "ranking", "graders", "tools")),
    "compare?runs=run-0,run-1",
]
_RENDER_SCRIPT = """(hash) => new Promise((resolve) => {
  const started = performance.now();
  const painted = () => requestAnimationFrame(() => setTimeout(() => resolve(performance.now() - started)));
  new MutationObserver(painted).observe(document.querySelector("main"), { childList: true });
  location.hash = hash;
})"""


def build_trial_record(rng: random.Random, run: str, number: int, model: str, index: int) -> dict:
    """Return a record of about 5 KB, with six tool calls and three graders."""
    name, passed = f"stimulus-{number:05}", rng.random() < 0.6 + number % 5 / 10
    events = [{"type": "user_message", "data": {"content": "Fix the failing test. " * 5}}]
    for call in range(6):
        tool = {"toolName": rng.choice(["bash", "view", "edit"]), "toolCallId": f"call-{call}"}
        events += [
            {"type": "tool_call", "data": tool | {"arguments": {"path": f"src/part_{call}.py"}}},
            {
                "type": "tool_result",
                "data": tool | {"success": True, "result": " ".join(rng.choices(WORDS, k=55))},
            },
        ]
    details = [
        {
            "name": kind,
            "graderType": kind,
            "kind": "code",
            "passed": ok,
            "score": int(ok),
            "evidence": evidence,
        }
        for kind, ok, evidence in [
            ("output-contains", passed, f"'fixed' {'found' if passed else 'not found'} in {name}"),
            ("tool-calls", True, "The calls meet every rule."),
            ("file-exists", True, "src/part_0.py exists"),
        ]
    ]
    identity_fields = {
        "stimulusName": name,
        "trajectoryId": f"{run}-{name}-{model}-{index}",
        "timestamp": TIMESTAMP,
    }
    tokens = {"inputTokens": rng.randrange(20_000), "outputTokens": rng.randrange(900), "callCount": 7}
    return {
        "type": "trial-result",
        "runId": run,
        "itemId": f"/evals/eval.yaml::main::{model}::{name}::trial-{index}",
        "evalName": "stress",
        "evalFilePath": "/evals/eval.yaml",
        "variant": "main",
        "stimulus": name,
        "model": model,
        "trialIndex": index,
        "totalTrials": REPEATS,
        "status": "success",
        "durationMs": 9000,
        "gradeResult": details[0] | {"name": "trajectory-grade", "details": details} | identity_fields,
        "trajectory": {
            "id": identity_fields["trajectoryId"],
            "stimulus": {"name": name, "prompt": events[0]["data"]["content"]},
            "events": events,
            "output": "It is fixed.",
            "metadata": {"model": model, "executor": "stress", "startedAt": TIMESTAMP},
            "metrics": {
                "tokenUsage": tokens,
                "toolCallCount": 6,
                "turnCount": 7,
                "errorCount": 0,
                "wallTimeMs": 8000,
            },
        },
    }


def write_runs(directory: Path, runs: int, trials: int) -> None:
    rng, stimuli = random.Random(0), max(trials // runs // len(MODELS) // REPEATS, 1)
    for run in (f"run-{number}" for number in range(runs)):
        (directory / run).mkdir(parents=True)
        keys = itertools.product(range(stimuli), MODELS, range(REPEATS))
        harness.write_lines(
            directory / run / "results.jsonl", (build_trial_record(rng, run, *key) for key in keys)
        )


def measure_ingest(command: list[str], directory: Path, repeat: int) -> harness.Measurement:
    """Ingest into a new store each time, because runs that are already stored would be skipped."""
    runs = []
    for _ in range(repeat):
        for file in directory.glob("store.db*"):
            file.unlink()
        runs.append(harness.measure_command([*command, "ingest", "runs", "--store", "store.db"], directory))
    if "Skipping" in (warnings := runs[-1].stderr.read_text()):
        raise SystemExit(f"Records were skipped, so the timing is invalid:\n{warnings[-500:]}")
    return harness.summarize_runs(runs)


@contextmanager
def start_server(command: list[str], directory: Path, *source: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    argv, url = [*command, "serve", *source, "--port", str(port)], f"http://127.0.0.1:{port}/"
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(argv, cwd=directory, env=os.environ | harness.QUIET_ENVIRONMENT, **quiet) as server:
        try:
            while not _is_responding(f"{url}api/runs"):
                if server.poll() is not None:
                    raise SystemExit(f"{argv} exited {server.returncode}")
                time.sleep(0.01)
            yield url
        finally:
            server.terminate()


def _is_responding(url: str) -> bool:
    try:
        return time_request(url) > 0
    except OSError:
        return False


def time_request(url: str) -> float:
    started = time.perf_counter()
    with urlopen(url) as response:
        data = response.read()
    milliseconds = (time.perf_counter() - started) * 1000
    json.loads(data)
    return milliseconds


def time_render(page: Page, url: str, view: str) -> float:
    # Reload the page at a route with no data, so that nothing is cached.
    page.goto("about:blank")
    page.goto(f"{url}#/nowhere")
    page.wait_for_selector("[role=alert]")
    milliseconds = page.evaluate(_RENDER_SCRIPT, f"#/{view.removeprefix('runs')}")
    assert not page.locator("[role=alert]").count(), view
    return milliseconds


def format_median_time(repeat: int, measure: Callable[..., float], *args: object) -> str:
    return f"{median(measure(*args) for _ in range(repeat)):.0f} ms"


def time_views(directory: Path, repeat: int) -> None:
    harness.print_heading("view", "data", "drawn")
    with (
        start_server(harness.VALLY_COMMAND, directory, "--store", "store.db") as url,
        sync_playwright() as playwright,
    ):
        flags = ["--disable-background-networking"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()
        for view in ("runs", "run/run-1", "trial/run-1:7", "compare/run-0/run-1"):
            data, drawn = (
                format_median_time(repeat, time_request, f"{url}api/view/{view}"),
                format_median_time(repeat, time_render, page, url, view),
            )
            harness.print_row(view.partition("/")[0], data, drawn)


def time_api(command: list[str], directory: Path, repeat: int) -> dict[str, float]:
    """Return the milliseconds per path on a new server. Only `runs` is warm, because startup polls it."""
    timings: dict[str, list[float]] = {path: [] for path in API_PATHS}
    for _ in range(repeat):
        with start_server(command, directory, "--store", "store.db") as url:
            for path, times in timings.items():
                times.append(time_request(f"{url}api/{path}"))
    started = time.perf_counter()
    with start_server(command, directory, "runs/run-1"):
        startup_milliseconds = (time.perf_counter() - started) * 1000
    return {
        "`serve` of one run's folder, until it answers": startup_milliseconds,
        **{f"`/api/{path}`": median(times) for path, times in timings.items()},
    }


def main() -> None:
    args = harness.build_argument_parser(__doc__).parse_args()
    trials = round(TRIAL_COUNT * args.scale)
    for runs in (100, 2):
        with harness.create_temporary_directory() as directory:
            write_runs(directory / "runs", runs, trials)
            peer = args.peer and measure_ingest(args.peer, directory, args.repeat)
            peer_timings = time_api(args.peer, directory, args.repeat) if args.peer else {}
            harness.print_heading("work", "ours", "Microsoft Vally", "speed", "memory")
            harness.print_comparison(
                f"ingest {trials:,} trials in {runs} runs",
                measure_ingest(harness.VALLY_COMMAND, directory, args.repeat),
                peer,
            )
            for label, milliseconds in time_api(harness.VALLY_COMMAND, directory, args.repeat).items():
                peer_cells = (
                    (f"{peer_timings[label]:.1f} ms", f"{peer_timings[label] / milliseconds:.1f}x")
                    if peer_timings
                    else ("", "")
                )
                harness.print_row(label, f"{milliseconds:.1f} ms", *peer_cells, "")
            print()
            time_views(directory, args.repeat)
            print()


if __name__ == "__main__":
    main()
