import codecs
import json
import re
import signal
import subprocess
import sys

import pytest

from tests.engine.specs import DONE_GRADER, build_spec, build_trial_record, get_run_directory

GRADE = ("grade", "-e", "eval.yaml", "--output", "jsonl")


@pytest.fixture(autouse=True)
def _default_spec(project):
    project.write("eval.yaml", build_spec())


def encode_line(record):
    return json.dumps(record).encode() + b"\n"


def list_passed_flags(result):
    return [record["gradeResult"]["passed"] for record in result.records]


@pytest.mark.usefixtures("parametrize_event_loop")
def test_verdicts_stream_while_stdin_is_open_and_sigint_exits(project):
    with project.start(*GRADE) as process:
        for output in ("done", "gave up"):
            process.stdin.write(encode_line(build_trial_record(output)))
            process.stdin.flush()
            assert json.loads(process.stdout.readline())["gradeResult"]["passed"] is (output == "done")
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert b"Total: 2 records, 1 passed, 1 failed" in process.stderr.read()


@pytest.mark.usefixtures("parametrize_event_loop")
def test_slow_graders_run_concurrently_and_preserve_order(project):
    # The first grader cannot finish until another has.
    command = "if [ -e first ]; then until [ -e ../ended ]; do sleep 0.01; done; else touch ../ended; fi"
    project.write("eval.yaml", build_spec(graders=[{"type": "run-command", "config": {"command": command}}]))
    workspaces = [project.write(name, "").parent for name in ("w/a/first", "w/b/x", "w/c/x")]
    result = project.run(
        *GRADE,
        stdin=[build_trial_record(id=workspace.name, workDir=str(workspace)) for workspace in workspaces],
    )
    assert [record["trajectory"]["id"] for record in result.records] == [
        workspace.name for workspace in workspaces
    ]
    assert list_passed_flags(result) == [True] * 3


@pytest.mark.usefixtures("parametrize_event_loop")
def test_closed_stdout_pipe_exits_without_error_output(project):
    source = project.write("in.jsonl", encode_line(build_trial_record("done" * 500)) * 5000)
    with (
        source.open() as stdin,
        project.start("grade", "-e", "eval.yaml", "--verbose", stdin=stdin) as process,
    ):
        process.stdout.readline()
        process.stdout.close()
        process.wait(60)
        assert process.stderr.read() == b""


@pytest.mark.usefixtures("parametrize_event_loop")
def test_forked_grading_matches_serial_output(project):
    project.write("eval.yaml", build_spec(stimuli=["task", {"name": "bare", "graders": []}]))
    rows = [
        encode_line(build_trial_record("done" * (index % 3) + "." * 900, id=str(index)))
        for index in range(8000)
    ]
    rows[7000], rows[7500] = b"torn\n", encode_line(build_trial_record(stimulus={"name": "bare"}))
    source = project.write("in.jsonl", b"".join(rows))
    serial, parallel = (project.run(*GRADE, source, "--workers", workers) for workers in (1, 4))
    for result in (serial, parallel):
        assert [record["trajectory"]["id"] for record in result.records] == [
            str(index) for index in range(7000)
        ] + ["t" if index == 7500 else str(index) for index in range(7001, 8000)]
    assert sorted(serial.stderr.splitlines()) == sorted(parallel.stderr.splitlines())
    assert "line 7001" in parallel.stderr
    assert "no-graders" in parallel.stderr


@pytest.mark.parametrize("input_kind", ["file", "stdin", "pipe"])
def test_large_file_with_bom_and_crlf_is_graded_with_correct_line_numbers(project, input_kind):
    sizes = [300_000 if index % 500 == 499 else 2000 for index in range(3000)]
    rows = [
        encode_line(build_trial_record("done" + "." * size, id=str(index))).replace(b"\n", b"\r\n")
        for index, size in enumerate(sizes)
    ]
    invalid_indices = [10, 900, 901, 2200, 2998]
    for index in invalid_indices:
        rows[index] = b"\r\n" if index == 900 else b"{torn\r\n"
    data = codecs.BOM_UTF8 + b"".join(rows).rstrip()
    source = project.write("in.jsonl", data)
    with source.open() as file:
        streams = {"stdin": file} if input_kind == "stdin" else {}
        with project.start(*GRADE, *[source] * (input_kind == "file"), **streams) as process:
            stdout, stderr = process.communicate(data if input_kind == "pipe" else None)
    ids = [json.loads(row)["trajectory"]["id"] for row in stdout.splitlines()]
    assert ids == [str(index) for index in range(3000) if index not in invalid_indices]
    assert re.findall(rb"line (\d+): not valid", stderr) == [b"11", b"902", b"2201", b"2999"]


def test_many_logs_are_graded_once_each_in_order(project):
    names = [f"session-{index}" for index in range(12)]
    for name in names:
        lines = [{"type": "session.start", "data": {"sessionId": name}}]
        lines += [{"type": "assistant.message", "data": {"content": "done"}}] * 1000
        project.write(name, b"".join(map(encode_line, lines)).decode())
    project.write("eval.yaml", json.dumps({"name": "logs", "graders": [DONE_GRADER]}))

    result = project.run(*GRADE, *names)

    assert [record["trajectory"]["id"] for record in result.records] == names


def test_fork_pool_grades_multiple_large_files_in_order(project):
    ids = [[f"{name}{index}" for index in range(2000)] for name in "abc"]
    files = [
        project.write(
            file_ids[0], b"".join(encode_line(build_trial_record("." * 2000, id=id)) for id in file_ids)
        )
        for file_ids in ids
    ]
    assert [record["trajectory"]["id"] for record in project.run(*GRADE, *files).records] == [
        id for file_ids in ids for id in file_ids
    ]


@pytest.mark.parametrize(
    "ending",
    [
        '"trajectory":T}',
        '"trajectory": T } ',
        '"trajectory":T,"later":{"a":1}}',
        '"inner":{"trajectory":{}},"trajectory":T}',
        '"a\\"trajectory":{},"trajectory":T}',
        '"trajectory":{},"trajectory":T}',
    ],
)
def test_record_keys_are_preserved_for_any_trajectory_position(project, ending):
    start = '{"type":"trial-result","status":"success","gradeResult":null,"runId":"r",'
    record = start + ending.replace("T", json.dumps(build_trial_record()["trajectory"]))
    result = project.run(*GRADE, stdin=f"{record}\n".encode())
    assert list_passed_flags(result) == [True]
    assert result.records[0] | {"gradeResult": None} == json.loads(record)


def test_unwritable_stdout_exits_1_and_reports_cause(project):
    with open("/dev/full", "wb") as full, project.start(*GRADE, stdout=full) as process:
        _, stderr = process.communicate(encode_line(build_trial_record()))
    assert process.returncode == 1
    assert b"cannot write to stdout: No space left" in stderr


def test_invalid_lines_are_reported_and_valid_lines_are_graded(project):
    deeply_nested_line = b'{"type":"trial-result","x":' + b"[" * 10**6 + b"]" * 10**6 + b"}\n"
    result = project.run(
        *GRADE,
        stdin=b'{"torn\n'
        + encode_line(build_trial_record())
        + deeply_nested_line
        + encode_line({"hello": 1})
        + encode_line(build_trial_record("no")),
    )
    assert result.exit_code == 1
    assert list_passed_flags(result) == [True, False]
    for message in (
        "line 1: not valid JSON",
        "line 3: the JSON is nested too deeply",
        "line 4: this is no trial",
    ):
        assert message in result.stderr


def test_integral_floats_are_accepted_as_counts(project):
    graders = [
        {"type": kind, "config": {"max": 2}} for kind in ("tool-call-count", "token-budget", "step-count")
    ]
    project.write("eval.yaml", build_spec(graders=graders))
    metrics = {"toolCallCount": 2.0, "toolCallBreakdown": {"bash": 2.0}, "tokenUsage": {"totalTokens": 3.0}}
    events = [{"type": "turn_start", "turn": 0.0}, *[{"type": "tool_call", "data": {"toolName": "bash"}}] * 2]
    result = project.run(*GRADE, stdin=[build_trial_record(metrics=metrics, events=events)])
    assert result.exit_code == 0
    assert [detail["passed"] for detail in result.records[0]["gradeResult"]["details"]] == [True, False, True]


def test_lone_surrogate_is_graded_and_round_trips(project):
    result = project.run(*GRADE, stdin=[build_trial_record("done \ud83d", vendor={"a": "\\ud83d"})])
    assert list_passed_flags(result) == [True]
    assert (
        result.records[0]["trajectory"]
        == build_trial_record("done \ud83d", vendor={"a": "\\ud83d"})["trajectory"]
    )


def test_grade_reads_trajectory_files_and_utf16(project):
    project.write(
        "a.json",
        json.dumps(build_trial_record()["trajectory"], indent=2).replace("\n", "\r\n").encode("utf-16"),
    )
    project.write("b.jsonl", encode_line(build_trial_record("no")))
    assert list_passed_flags(project.run(*GRADE, "a.json", "b.jsonl")) == [True, False]


def test_escape_sequences_in_agent_output_are_not_printed(project):
    result = project.run(
        "grade", "-e", "eval.yaml", stdin=[build_trial_record("\x1b]0;title\x07\x1b[2J\nTotal: 9 passed")]
    )
    assert "\x1b" not in result.stdout
    assert [text for text in result.stdout.splitlines() if text.startswith("Total")] == [
        "Total: 1 record, 1 failed"
    ]


def test_no_color_variable_overrides_force_color_variable(project):
    runs = [
        project.run(
            "grade",
            "-e",
            "eval.yaml",
            stdin=[build_trial_record()],
            env={"FORCE_COLOR": "1", "NO_COLOR": no_color},
        )
        for no_color in ("", "1")
    ]
    assert ["\x1b[32mPASSED" in result.stdout for result in runs] == [True, False]


def test_spec_without_judges_imports_no_model_client(project):
    result = project.run(*GRADE, stdin=[build_trial_record()], env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {text.rpartition("|")[2].strip() for text in result.stderr.splitlines()}
    assert "msgspec" in imported
    assert not imported & {"openai", "httpx2", "tenacity", "rich", "regex", "genai_prices"}


class TestRemovedWorkspace:
    @pytest.fixture(autouse=True)
    def _finished_run(self, project):
        graders = [
            DONE_GRADER,
            {
                "type": "run-command",
                "config": {"command": r"printf '\0\377' | cmp - blob && grep -q seed seed.txt"},
            },
            {"type": "file-not-exists", "config": {"path": "old.txt"}},
            {"type": "diff-contains", "config": {"value": "blob"}},
        ]
        files = [{"src": "seed.txt", "dest": name} for name in ("seed.txt", "old.txt")]
        self.spec = build_spec(
            r"printf '\0\377' > blob; rm old.txt; echo done",
            graders=graders,
            agent_environment={"files": files},
        )
        project.write("seed.txt", "seed\n")
        project.write("eval.yaml", self.spec)
        assert project.run("eval", "-e", "eval.yaml", "--require-pass").exit_code == 0

    def test_workspace_is_rebuilt_after_run_directory_moves(self, project):
        records = (get_run_directory(project) / "results.jsonl").read_bytes()
        assert list_passed_flags(project.run(*GRADE, stdin=records)) == [True]
        get_run_directory(project).rename(project.root / "moved")
        assert list_passed_flags(project.run(*GRADE, "moved")) == [True]

    def test_changed_setup_causes_grader_error_instead_of_failure(self, project):
        self.spec["agent_environment"]["commands"] = ["touch extra"]
        project.write("eval.yaml", self.spec)
        result = project.run(*GRADE, get_run_directory(project))
        assert result.exit_code == 1
        assert [detail.get("status") for detail in result.records[0]["gradeResult"]["details"]] == [
            None,
            "error",
            "error",
            None,
        ]
        assert "`commands` has changed" in result.stderr


def test_malformed_field_is_error_only_if_grader_reads_it(project):
    graders = [DONE_GRADER, {"type": "token-budget", "config": {"max": 9}}, {"type": "completed"}]
    project.write("eval.yaml", build_spec(graders=graders))
    usage = {"inputTokens": 1, "outputTokens": 1, "cacheReadTokens": None}
    unread_field_record = build_trial_record(
        events=[{"type": "turn_end", "timestamp": 1767225600, "data": {"size": "HUGE"}}],
        metadata={"model": None},
        metrics={"tokenUsage": usage, "wallTimeMs": "3s"},
        diff=7,
    )
    read_field_record = build_trial_record(metrics={"tokenUsage": usage | {"inputTokens": "many"}})
    stdin = (
        encode_line(unread_field_record).replace(b'"HUGE"', b"1e999")
        + encode_line(read_field_record)
        + encode_line(build_trial_record(output=7))
    )
    result = project.run(*GRADE, stdin=stdin)
    first, second = result.records
    assert first["gradeResult"]["passed"]
    assert first["trajectory"]["metrics"] == unread_field_record["trajectory"]["metrics"]
    assert second["gradeResult"]["status"] == "error"
    assert "line 3" in result.stderr


def test_nan_and_infinity_are_decoded_as_null(project):
    record = build_trial_record(
        'done "NaN" \\', events=[{"type": "custom", "data": [float("nan"), float("-inf")]}]
    )
    printed = project.write("printed.json", record["trajectory"])
    project.write("eval.yaml", build_spec(f"cat {printed}"))
    graded = project.run(*GRADE, stdin=[record, record["trajectory"]]).records
    executed = project.run("eval", *GRADE[1:]).records[0]
    assert len(graded) == 2
    for output_record in [*graded, executed]:
        assert output_record["gradeResult"]["passed"]
        assert output_record["trajectory"]["output"] == record["trajectory"]["output"]
        assert output_record["trajectory"]["events"][0]["data"] == [None, None]


def test_batch_that_exceeds_its_time_slice_is_split_between_forks_in_order(project):
    rows = [encode_line(build_trial_record(id=str(index))) for index in range(25)]
    rows[17] = b"torn\n"
    source = project.write("in.jsonl", b"".join(rows))
    script = """
from vally.cli.main import main
from vally.engine.streaming import stages
stages._TIME_SLICE_SECONDS = stages._FORK_THRESHOLD_SECONDS = 0
main()
"""

    result = subprocess.run(
        [sys.executable, "-c", script, *GRADE, source], cwd=project.root, capture_output=True, text=True
    )

    ids = [json.loads(line)["trajectory"]["id"] for line in result.stdout.splitlines()]
    assert ids == [str(index) for index in range(25) if index != 17]
    assert "line 18: not valid" in result.stderr
    assert "Total: 25 records, 24 passed, 1 error" in result.stderr
    assert result.returncode == 1
