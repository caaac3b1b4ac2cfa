"""Times `regrade` of 1,000 trials after one static grader was edited, beside Microsoft Vally's `grade`."""

import json
import os
from collections import Counter
from pathlib import Path

import inputs
from harness import (
    VALLY_COMMAND,
    build_argument_parser,
    create_temporary_directory,
    measure_command,
    print_comparison,
    print_heading,
    write_lines,
)

#: A grader that takes as long as the startup of a small test runner.
#: A regrade reuses its result only if it declares its `inputs`.
COMMAND_GRADER = {
    "type": "run-command",
    "inputs": [],
    "config": {"command": "python3 -c 'import json, unittest'"},
}
EDITED_GRADER = {"type": "output-contains", "config": {"substring": "the route fixed"}}
WORKLOADS = {
    "five static graders": inputs.FIVE_GRADERS,
    "five static graders and a command": [*inputs.FIVE_GRADERS, COMMAND_GRADER],
}


def count_scores(path: Path) -> Counter[float]:
    with path.open("rb") as file:
        records = (record for record in map(json.loads, file) if "gradeResult" in record)
        return Counter(round(record["gradeResult"]["score"], 6) for record in records)


def main() -> None:
    args = build_argument_parser(__doc__).parse_args()
    count = max(1, round(1000 * args.scale))
    print_heading("work", "ours", "Microsoft Vally", "speed", "memory")
    for name, graders in WORKLOADS.items():
        with create_temporary_directory() as directory:
            spec = inputs.write_spec(directory / "eval.yaml", graders)
            records = write_lines(
                directory / "in.jsonl",
                inputs.generate_trial_records(count, 20, work_dir=os.fspath(directory)),
            )
            # The first regrade stores the input hashes that later regrades compare.
            measure_command(
                [*VALLY_COMMAND, "regrade", records, "-e", spec, "--output-dir", "first"], directory
            )
            (first_run,) = (directory / "first").iterdir()
            inputs.write_spec(spec, [EDITED_GRADER, *graders[1:]])
            own_result = measure_command(
                [*VALLY_COMMAND, "regrade", first_run, "--output-dir", "again"], directory, repeat=args.repeat
            )
            if f"{count:,} new, {count * (len(graders) - 1):,} kept" not in own_result.stdout.read_text():
                raise SystemExit(f"{name}: other graders ran than the edited one")
            peer = None
            if args.peer:
                grade = [*args.peer, "grade", "-e", spec, "--output", "jsonl"]
                peer = measure_command(grade, directory, stdin=records, repeat=args.repeat)
                if count_scores(peer.stdout) != count_scores(
                    max((directory / "again").iterdir()) / "results.jsonl"
                ):
                    raise SystemExit(f"{name}: the scores differ")
            print_comparison(f"`regrade`, {count:,} trials of 20 KB, {name}", own_result, peer)


if __name__ == "__main__":
    main()
