"""Benchmarks real agents on a scripted model: Copilot beside Microsoft Vally, then each executor."""

import json
import os
import shutil
import sys
from collections import Counter
from pathlib import Path

import anyio
import yaml
from harness import (
    VALLY_COMMAND,
    Measurement,
    build_argument_parser,
    create_temporary_directory,
    measure_command,
    print_comparison,
    print_heading,
    print_row,
)

from transports.copilot.install import find_runtime
from vally.scripted.scripts import build_call_reply, build_script
from vally.scripted.server import serve

AGENT_TESTS_DIRECTORY = Path(__file__).parents[1] / "tests/agents"
TRIAL_COUNT, WORKER_COUNT = 40, 4
EVAL_ARGS = ["eval", "-e", "eval.yaml", "--output", "jsonl", "--workers", WORKER_COUNT]
# Runs the command, and then prints the CPU seconds of its own process.
CPU_TIMING_SCRIPT = """
import atexit, sys, time
from vally.cli.main import main

atexit.register(lambda: print(time.process_time(), file=sys.stderr))
main()
"""
SOLUTION_STEPS = [
    build_call_reply("skill", skill="greeting"),
    build_call_reply("edit", path="greeting.txt", old_str="Hello", new_str="Ahoy"),
    build_call_reply("bash", command=r"expr 6 \* 7 > product.txt", description="Multiply"),
    build_call_reply("notes-lookup", key="code"),
    "The code is 4711.",
]


def write_spec(directory: Path, spec: dict, executor: str, config: dict) -> None:
    defaults = {"model": "scripted", "executor": {"name": executor, **({"config": config} if config else {})}}
    (directory / "eval.yaml").write_text(json.dumps(spec | {"defaults": defaults}))


def count_verdicts(run: Measurement) -> Counter[tuple[object, ...]]:
    """Count the trials of each stimulus by their sequence of grader verdicts."""
    trials = [record for record in run.read_records() if record["type"] == "trial-result"]
    if errors := [trial["error"] for trial in trials if trial["status"] != "success"]:
        raise SystemExit(f"{len(errors)} trials ended in an error: {errors[0]}")
    return Counter(
        (trial["stimulus"], *(detail["passed"] for detail in (trial["gradeResult"] or {}).get("details", ())))
        for trial in trials
    )


def compare_with_peer(directory: Path, peer: list[str] | None, trials: int, repeat: int) -> None:
    """Run the spec of `make test-agents`, with a second stimulus that must fail."""
    shutil.copytree(AGENT_TESTS_DIRECTORY / "spec", directory, dirs_exist_ok=True)
    spec = yaml.safe_load((directory / "eval.yaml").read_text())
    failing_graders = [{"type": "output-contains", "config": {"substring": "0815"}}]
    spec["stimuli"].append(spec["stimuli"][0] | {"name": "wrong", "graders": failing_graders})
    args = [*EVAL_ARGS, "--runs", max(trials // 2, 1)]
    env = {"COPILOT_CLI_PATH": str(anyio.run(find_runtime))}
    with serve(build_script(SOLUTION_STEPS), keep_requests=False) as model:
        write_spec(directory, spec, "copilot-sdk", {"provider": {"baseUrl": model.url}})
        own_result, peer_result = (
            measure_command([*VALLY_COMMAND, *args], directory, env=env, repeat=repeat),
            None,
        )
        verdict_counts = count_verdicts(own_result)
        if peer:
            peer_result = measure_command([*peer, *args], directory, env=env, repeat=repeat)
            if count_verdicts(peer_result) != verdict_counts:
                raise SystemExit(
                    f"the verdicts differ.\nours: {verdict_counts}\nVally's: {count_verdicts(peer_result)}"
                )
    passed_count = sum(
        count for (_, *grader_verdicts), count in verdict_counts.items() if all(grader_verdicts)
    )
    print_heading("work", "ours", "Microsoft Vally", "speed", "memory")
    print_comparison(
        f"copilot-sdk, {verdict_counts.total()} trials on {WORKER_COUNT} workers; {passed_count} pass",
        own_result,
        peer_result,
    )


def measure_overheads(directory: Path, trials: int) -> None:
    """Measure CPU per trial for one short answer, subtracting a one-trial run to exclude startup."""
    spec = {"name": "overhead", "stimuli": [{"name": "hello", "prompt": "Say hello."}]}
    print_heading("executor", "our CPU per trial", f"{1 + trials} trials, agent included")
    with serve(build_script(["Hello"]), keep_requests=False) as model:
        env = {"COPILOT_OFFLINE": "true", "COPILOT_PROVIDER_BASE_URL": model.url}
        configs = {
            "mock": {},
            "command": {"command": "cat"},
            "copilot-sdk": {"provider": {"baseUrl": model.url}},
            "openai": {"provider": {"baseUrl": model.url}},
            "claude-code": {"provider": {"baseUrl": model.origin, "type": "anthropic"}},
            "codex": {"provider": {"baseUrl": model.url, "wireApi": "responses"}},
            "acp": {"command": 'copilot --acp --no-auto-update --model "$VALLY_MODEL"'},
        }
        for executor, config in configs.items():
            write_spec(directory, spec, executor, config)
            cpu_seconds = []
            for runs in (1, 1 + trials):
                run = measure_command(
                    [sys.executable, "-c", CPU_TIMING_SCRIPT, *EVAL_ARGS, "--runs", runs], directory, env=env
                )
                count_verdicts(run)
                cpu_seconds.append(float(run.stderr.read_text().split()[-1]))
            print_row(executor, f"{(cpu_seconds[1] - cpu_seconds[0]) / trials * 1000:.1f} ms", run)


def main() -> None:
    args = build_argument_parser(__doc__).parse_args()
    if os.environ.get("VALLY_TEST_AGENTS") != "1":
        offline = AGENT_TESTS_DIRECTORY / "offline"
        os.execv(offline, [offline, sys.executable, Path(__file__).absolute(), *sys.argv[1:]])
    trials = max(round(TRIAL_COUNT * args.scale), 1)
    with create_temporary_directory() as directory:
        compare_with_peer(directory, args.peer, trials, args.repeat)
        print()
        measure_overheads(directory, trials)


if __name__ == "__main__":
    main()
