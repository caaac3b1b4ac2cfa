"""The CLI entry point: dispatches to a command, and converts exceptions to messages and exit codes.

A command is a module with `configure_parser(parser)` and `run_command(args) -> int`, which may be async.
Only the module of the invoked command is imported.
"""

import argparse
import gc
import importlib
import sys
from argparse import RawDescriptionHelpFormatter as _Formatter
from collections.abc import Sequence
from functools import partial
from types import CoroutineType
from typing import Any, NoReturn, override

from transports.errors import Failure
from transports.standard import open_standard_streams, redirect_to_null
from vally.errors import UserError, unwrap_exception_group
from vally.version import __version__

#: The summary of each command, by help group.
COMMAND_GROUPS = {
    "write evals": {
        "init": "write a starter eval",
        "lint": "check eval specs and skills without running them",
        "migrate": "rewrite specs that were written for an older Microsoft Vally",
        "simulate": "convert recorded tool calls to simulated ones",
    },
    "run and grade": {
        "eval": "run an agent on the stimuli of a spec, and grade it",
        "grade": "grade recorded trajectories",
        "regrade": "grade a saved run again after editing its spec",
        "experiment": "run evals under several variants, or merge the shards of such a run",
    },
    "read the results": {
        "compare": "compare two runs, or variants with their baseline",
        "serve": "view runs in a browser",
        "report": "write a run's pages as one HTML file",
        "table": "write one row for each trial, as CSV, JSON Lines or Parquet",
        "ingest": "copy runs into a SQLite store",
    },
    "check the graders": {
        "oracle": "grade each golden solution, to test the graders without an agent",
        "audit": "find graders that cannot fail, or cannot pass",
        "calibrate": "compare a judge's verdicts with labels and with repeats",
    },
    "evaluate skills, SDKs and apps": {
        "skill": "measure whether a skill helps, and whether it triggers",
        "bench": "measure how well coding agents use an SDK",
        "evaluator": "judge answers, trajectory logs or an app, and gate on the scores",
    },
    "integrate": {
        "export": "write specs in another tool's format, with a plugin",
        "schema": "print the JSON Schema of a spec, the project file or a record",
        "completion": "print a completion script for bash, zsh or fish",
    },
}
COMMANDS = {name: summary for group in COMMAND_GROUPS.values() for name, summary in group.items()}
_GC_THRESHOLD_OBJECT_COUNT = 50_000
# Scripts written for the program that a command replaces match on its error label.
_ERROR_LABELS = {"evaluator": "Evaluator error"}


class CommandParser(argparse.ArgumentParser):
    """An argument parser that raises `UserError` and rejects abbreviated flags."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Querying the terminal width imports shutil and three compressors, so it is deferred to `--help`.
        kwargs |= {"formatter_class": partial(_Formatter, width=80), "allow_abbrev": False}
        super().__init__(*args, **kwargs)

    @override
    def format_help(self) -> str:
        self.formatter_class = _Formatter
        return super().format_help()

    @override
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}\nSee `{self.prog} --help`.")


class _RootParser(CommandParser):
    """The parser of `vally` itself, whose help groups the commands by purpose."""

    @override
    def format_help(self) -> str:
        width = max(map(len, COMMANDS))
        groups = (
            "\n".join([f"{job}:", *(f"  {name:{width}}  {summary}" for name, summary in group.items())])
            for job, group in COMMAND_GROUPS.items()
        )
        sections = [self.format_usage().rstrip(), self.description, *groups, self.epilog]
        return "\n\n".join(filter(None, sections)) + "\n"


def build_parser(command_names: Sequence[str]) -> CommandParser:
    """Build the parser for the commands in `command_names`, or one that lists all if none is valid."""
    parser = _RootParser(
        prog="vally",
        description="Run an AI agent on test prompts, grade what it did, and learn whether it works.",
        epilog="example:\n  vally init && vally eval -e evals/hello/eval.yaml --executor mock\n\n"
        "`vally COMMAND --help` lists a command's flags, and `vally --version` prints the version.",
    )
    parser.add_argument("-V", "--version", action="version", version=__version__)
    commands = parser.add_subparsers(
        title="commands", metavar="COMMAND", required=True, parser_class=CommandParser
    )
    for name in [name for name in command_names if name in COMMANDS] or COMMANDS:
        command = commands.add_parser(name, help=COMMANDS[name])
        if name in command_names:
            module = importlib.import_module(f"vally.cli.{name}")
            command.description = module.__doc__
            command.set_defaults(handler=module.run_command)
            module.configure_parser(command)
    return parser


def _dispatch_command(argv: Sequence[str]) -> int:
    args = build_parser(argv[:1]).parse_args(argv or ["--help"])
    # Modules are never garbage, so no collection needs to traverse them.
    gc.freeze()
    gc.enable()
    outcome = args.handler(args)
    if not isinstance(outcome, CoroutineType):
        return int(outcome)

    from vally.support.loop import run_command_coroutine

    return run_command_coroutine(outcome)


def report_error(exception: BaseException) -> int:
    """Print the root cause of `exception` to stderr, and return the exit code."""
    error = unwrap_exception_group(exception)
    if isinstance(error, KeyboardInterrupt):
        return 130
    if isinstance(error, BrokenPipeError):
        # The reader closed the pipe. 141 is the shell's exit status for SIGPIPE, and it fails any gate.
        return 141
    if isinstance(error, UnicodeEncodeError):
        text = error.object[max(0, error.start - 100) : error.end + 40]
        error = UserError(f"{text!r} is not UTF-8, so a record cannot hold it. Rename or retype it.")

    from vally.reports.terminal import Terminal

    terminal = Terminal(sys.stderr)
    if diagnostics := getattr(error, "diagnostics", None):
        for diagnostic in diagnostics:
            terminal.print_diagnostic(diagnostic)
    else:
        terminal.print_line((_ERROR_LABELS.get("".join(sys.argv[1:2]), "error"), "red"), f": {error}")
    return 1


def main() -> NoReturn:
    """Run the command in `sys.argv`, and exit with its exit code."""
    # Garbage collection during imports and at exit takes a tenth of a short command's time.
    gc.disable()
    gc.set_threshold(_GC_THRESHOLD_OBJECT_COUNT)
    open_standard_streams()
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        exit_code = _dispatch_command(sys.argv[1:])
        sys.stdout.flush()
    except* (UserError, Failure, OSError, UnicodeEncodeError, KeyboardInterrupt) as group:
        exit_code = report_error(group)
        # Python flushes stdout once more as it exits, which must not fail a second time.
        redirect_to_null(1)
    if "vally.support.user_code" in sys.modules:
        from transports.interpreter_exit import prepare_exit

        prepare_exit(exit_code)
    gc.freeze()
    sys.exit(exit_code)
