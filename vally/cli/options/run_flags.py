"""The flags of every command that writes a run directory."""

import shlex
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from vally.cli.options.common_flags import add_repeatable_flag, create_number_parser
from vally.cli.options.stored_flags import capture_settings
from vally.engine.options import ClusterOptions, ResumeOptions, RetryPolicy, RunOptions
from vally.engine.run import Run
from vally.engine.storage.run_directory import RunDirectoryOptions
from vally.errors import UserError
from vally.reports.terminal import Terminal
from vally.support.text import safe_name


def add_run_flags(parser: ArgumentParser) -> None:
    """Add the retry, run ID, label and resume flags to `parser`."""
    add = parser.add_argument_group("the run").add_argument
    add(
        "--max-retries",
        type=create_number_parser(int, 0),
        metavar="N",
        help="retries after a timeout, a rate limit or a lost connection (default: 2)",
    )
    add("--run-id", type=_parse_run_id, metavar="ID", help="the runId of the records (default: a new UUID)")
    add("--label", metavar="NAME", help="a name for a new run")
    add("--resume", action="store_true", help="continue the latest unfinished run of these evals")
    add("--run", metavar="ID", help="with --resume: this run, by its directory's name or its runId")
    add("--fresh", action="store_true", help="with --resume: redo everything in the same directory")
    add(
        "--allow-changed",
        action="store_true",
        help="with --resume: continue although a fixture, a grader or the judge changed",
    )
    add(
        "--rerun",
        choices=["failed", "error"],
        help="with --resume: also run the agent again for trials with this verdict",
    )


def add_cluster_flags(parser: ArgumentParser) -> None:
    """Add `--cluster` and `--cluster-env` to `parser`."""
    group = parser.add_argument_group("cluster")
    group.add_argument(
        "--cluster", metavar="ADDRESS", help="run trials on the Ray cluster at HOST:PORT, or on a `local` one"
    )
    add_repeatable_flag(
        group, "--cluster-env", metavar="NAME", help="an environment variable to forward to the nodes"
    )


def _parse_cluster_options(args: Namespace) -> ClusterOptions | None:
    if getattr(args, "cluster", None) is None:
        if getattr(args, "cluster_env", None):
            raise UserError("--cluster-env needs --cluster.")
        return None
    from vally.engine.cluster.connection import validate_cluster_options

    validate_cluster_options(options := ClusterOptions(args.cluster, args.cluster_env))
    return options


def _parse_run_id(text: str) -> str:
    if text != safe_name(text):
        raise ArgumentTypeError(f"{text!r} must be a valid directory name, such as {safe_name(text)!r}")
    return text


def build_directory_options(args: Namespace, parent: Path, command: str) -> RunDirectoryOptions:
    """Build the options that select or create a run directory of `command` under `parent`."""
    for flag in ("run", "rerun"):
        if getattr(args, flag) and not args.resume:
            raise UserError(f"--{flag} needs --resume.")
    return RunDirectoryOptions(
        parent,
        command,
        args.resume,
        args.fresh,
        args.run,
        args.label,
        args.run_id,
        includes_finished=bool(args.rerun),
        settings=capture_settings(args),
    )


def build_run_options(args: Namespace, *, grade: bool = True, in_place: bool = False) -> RunOptions:
    """Build the retry, resume and cluster options from `args`."""
    retries = (0 if in_place else RetryPolicy().max_retries) if args.max_retries is None else args.max_retries
    return RunOptions(
        grade=grade,
        in_place=in_place,
        retry=RetryPolicy(max_retries=retries),
        resume=ResumeOptions(rerun_verdict=args.rerun, allow_changed=args.allow_changed),
        cluster=_parse_cluster_options(args),
    )


def print_resume_hint(run: Run) -> None:
    """Print the flags that resume `run`, if it stopped early or has trials with errors."""
    if run.session.shutdown.reason or run.verdict_counts["error"]:
        flags = shlex.join(["--resume", "--run", run.directory.path.name])
        hint = (
            "The run is unfinished; use --resume to continue"
            if run.session.shutdown.reason
            else "To try the errors again"
        )
        Terminal(sys.stderr).print_line(f"{hint}: repeat the command with {flags}")
