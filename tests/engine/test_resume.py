"""After any interruption, no finished trial is lost, executed twice or counted twice."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.engine.specs import (
    DONE_GRADER,
    build_spec,
    get_run_directory,
    read_stored_records,
    read_words,
    wait_until,
)

EVAL = ("eval", "-e", "eval.yaml", "--workers", "1")
LOG_EXECUTION = 'echo $VALLY_STIMULUS >> "$VALLY_SPEC_DIR/paid"; '
WAIT_FOR_RELEASE = 'echo $$ > "{0}/pid"; until [ -e "{0}/go" ]; do sleep 0.01; done'
#: `b` waits for the file `go`.
BLOCKING_AGENT = (
    LOG_EXECUTION
    + f"if [ $VALLY_STIMULUS = b ]; then {WAIT_FOR_RELEASE.format('$VALLY_SPEC_DIR')}; fi; echo done"
)


def read_execution_log(project):
    # The specs in `stored/` write to this file name.
    return "".join(read_words(project.root / "paid"))


def list_graded_stimuli(project):
    return sorted(record["stimulus"] for record in read_stored_records(project) if record.get("gradeResult"))


def start_blocked_run(project, *flags):
    process = project.start(*EVAL, *flags, start_new_session=True)
    wait_until(lambda: read_words(project.root / "pid") or process.poll() is not None)
    assert process.poll() is None, process.stderr.read()
    return process, psutil.Process(int(read_words(project.root / "pid")[0]))


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def interrupt_process(process, signal_number=signal.SIGINT):
    os.killpg(process.pid, signal_number)
    assert b"interrupted" in process.stderr.readline()


@pytest.mark.usefixtures("parametrize_event_loop")
class TestSignals:
    @pytest.fixture(autouse=True)
    def _spec_file(self, project):
        project.write("eval.yaml", build_spec(BLOCKING_AGENT, "abc"))

    def test_first_sigint_drains_running_trial(self, project):
        process, _ = start_blocked_run(project)
        interrupt_process(process)
        project.write("go", "")
        _, stderr = process.communicate()
        assert process.returncode == 130
        assert list_graded_stimuli(project) == ["a", "b"]
        assert b"use --resume to continue" in stderr
        assert read_stored_records(project)[-1]["passed"] is False
        assert "did not finish" in (get_run_directory(project) / "eval-results.md").read_text()

        assert project.run(*EVAL, "--resume", "--require-pass").exit_code == 0
        assert read_execution_log(project) == "abc"
        assert list_graded_stimuli(project) == ["a", "b", "c"]

    def test_second_sigint_cancels_running_trial(self, project):
        process, agent = start_blocked_run(project)
        interrupt_process(process)
        os.killpg(process.pid, signal.SIGINT)
        process.communicate()
        assert process.returncode == 130
        assert list_graded_stimuli(project) == ["a"]
        assert has_exited(agent) is True

    def test_sigterm_cancels_after_the_shutdown_timeout(self, project):
        process, agent = start_blocked_run(project, "--shutdown-timeout", "100ms")
        interrupt_process(process, signal.SIGTERM)
        process.communicate()
        assert process.returncode == 143
        assert list_graded_stimuli(project) == ["a"]
        assert has_exited(agent) is True

    def test_sigkill_terminates_agent_and_resume_repeats_only_running_trial(self, project):
        process, agent = start_blocked_run(project)
        assert "another process" in project.run(*EVAL, "--resume").stderr
        process.kill()
        process.communicate()
        wait_until(lambda: has_exited(agent) and not list((project.root / "tmp").iterdir()))
        project.write("go", "")
        assert project.run(*EVAL, "--resume").exit_code == 0
        assert read_execution_log(project) == "abbc"
        assert list_graded_stimuli(project) == ["a", "b", "c"]


def test_resume_grades_executed_trial_without_rerunning_agent(project):
    grader = {
        "type": "run-command",
        "config": {"command": WAIT_FOR_RELEASE.format(project.root) + "; grep -q made file"},
    }
    project.write("eval.yaml", build_spec(LOG_EXECUTION + "echo made > file", "a", [grader]))
    process, _ = start_blocked_run(project)
    process.kill()
    process.communicate()
    project.write("go", "")
    assert project.run(*EVAL, "--resume", "--require-pass").exit_code == 0
    assert read_execution_log(project) == "a"
    assert list_graded_stimuli(project) == ["a"]


def test_resume_repeats_only_errored_grader_unless_rerun_flag_is_set(project):
    logging_grader = {"type": "run-command", "config": {"command": f'echo g >> "{project.root}/paid"'}}
    missing_grader = {"type": "program", "config": {"program": str(project.root / "missing")}}
    project.write("eval.yaml", build_spec(LOG_EXECUTION + "echo done", "a", [missing_grader, logging_grader]))
    for flags, expected_log in (([], "ag"), (["--resume"], "ag"), (["--resume", "--rerun", "error"], "agag")):
        assert project.run(*EVAL, *flags).exit_code == 1
        assert read_execution_log(project) == expected_log


FLAKY_AGENT = (
    LOG_EXECUTION
    + 'test -e "$VALLY_SPEC_DIR/go" && echo done || '
    + "case $VALLY_STIMULUS in a) echo done;; b) exit 1;; c) echo no;; esac"
)


def test_resume_retries_errors_and_retries_failures_only_with_rerun_flag(project):
    project.write("eval.yaml", build_spec(FLAKY_AGENT, "abc"))
    assert project.run(*EVAL, "--label", "nightly", "--run-id", "r1").exit_code == 1
    project.write("go", "")
    assert project.run(*EVAL, "--resume").exit_code == 0
    assert read_execution_log(project) == "abcb"

    result = project.run(*EVAL, "--resume", "--rerun", "failed", "--require-pass")
    assert result.exit_code == 0
    assert read_execution_log(project) == "abcbc"
    assert "1 trial failed and ran again" in result.stdout
    assert {record["runId"] for record in read_stored_records(project)} == {"r1"}
    assert json.loads((get_run_directory(project) / "run.json").read_text())["label"] == "nightly"


def test_resume_rejects_changed_spec_without_fresh_flag(project):
    project.write("eval.yaml", build_spec(FLAKY_AGENT, "abc"))
    project.run(*EVAL)
    project.write("eval.yaml", build_spec(FLAKY_AGENT, ["a", {"name": "b", "prompt": "Other."}, "d"]))
    result = project.run(*EVAL, "--resume")
    assert result.exit_code == 1
    assert read_execution_log(project) == "abc"
    assert (
        "stimulus 'b' changed; suite: stimulus 'c' was removed; suite: stimulus 'd' is new" in result.stderr
    )
    project.write("go", "")
    assert project.run(*EVAL, "--resume", "--fresh").exit_code == 0
    assert read_execution_log(project) == "abcabd"
    assert list_graded_stimuli(project) == ["a", "b", "d"]


FIXTURES = {
    "name": "task",
    "environment": {"files": [{"src": "data", "dest": "data"}], "skills": ["tidy"]},
    "grading_environment": {"files": [{"src": "hidden.txt", "dest": "hidden.txt"}]},
}


class TestFixtures:
    @pytest.fixture(autouse=True)
    def _spec_file(self, project):
        project.write("eval.yaml", build_spec(FLAKY_AGENT, [FIXTURES | {"name": name} for name in "ab"]))
        project.write("tidy/SKILL.md", "---\nname: tidy\ndescription: Tidies up.\n---\nold")
        for name in ("hidden.txt", *(f"data/{number:03}" for number in range(600))):
            project.write(name, "old")

    @pytest.mark.parametrize(
        ("edited", "named"),
        [("data/599", "fixture data"), ("tidy/SKILL.md", "skill tidy"), ("hidden.txt", "file hidden.txt")],
    )
    def test_resume_rejects_changed_content_and_ignores_mtime(self, project, edited, named):
        project.run(*EVAL)
        project.write("go", "")
        path, original_records = project.root / edited, read_stored_records(project)
        content, status = path.read_text(), path.stat()
        manifest = (get_run_directory(project) / "run.json").read_bytes()
        path.write_text(content.replace("old", "new"))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        result = project.run(*EVAL, "--resume")
        assert result.exit_code == 1
        assert read_execution_log(project) == "ab"
        assert read_stored_records(project) == original_records
        assert f"{named} changed" in result.stderr
        assert (get_run_directory(project) / "run.json").read_bytes() == manifest
        path.write_text(content)
        assert project.run(*EVAL, "--resume").exit_code == 0
        assert read_execution_log(project) == "abb"

    def test_fixtures_changed_warning_persists_after_allow_changed_flag(self, project):
        project.run(*EVAL)
        project.write("data/more", "")
        for flags, expected_log in ((["--allow-changed"], "abb"), ([], "abbb")):
            project.run(*EVAL, "--resume", *flags)
            assert read_execution_log(project) == expected_log
            assert "fixtures-changed" in (get_run_directory(project) / "eval-results.md").read_text()
        assert "fixtures-changed" not in project.run(*EVAL, "--resume", "--fresh").stderr

    def test_fixture_may_change_if_all_its_trials_errored(self, project):
        project.write("eval.yaml", build_spec("grep new data/000 && echo done", [FIXTURES]))
        assert project.run(*EVAL).exit_code == 1
        project.write("data/000", "new")
        assert project.run(*EVAL, "--resume", "--require-pass").exit_code == 0

    def test_grading_script_may_change_after_grader_error(self, project):
        graders = [DONE_GRADER, {"type": "program", "config": {"program": "sh", "args": ["hidden.txt"]}}]
        project.write("eval.yaml", build_spec("echo done", [FIXTURES], graders))
        project.write("hidden.txt", "echo '{torn'")
        assert project.run(*EVAL).exit_code == 1
        project.write("hidden.txt", "true")
        assert project.run(*EVAL, "--resume", "--require-pass").exit_code == 0

    def test_redirected_stdout_in_fixture_is_excluded_from_hash(self, project):
        for flags in ([], ["--resume"]):
            with (
                open(project.root / "data/log", "ab") as log,
                project.start(*EVAL, *flags, stdout=log) as process,
            ):
                process.communicate()
            project.write("go", "")
        assert process.returncode == 0
        assert read_execution_log(project) == "abb"

    def test_setup_and_run_output_in_fixture_do_not_block_resume(self, project):
        hooks = {"setup": ["echo built > data/built"]}
        project.write(
            "eval.yaml", build_spec(FLAKY_AGENT, [FIXTURES | {"name": name} for name in "ab"], hooks=hooks)
        )
        flags = (*EVAL, "--output-dir", "data/out")
        project.run(*flags)
        project.write("go", "")
        assert project.run(*flags, "--resume").exit_code == 0
        assert read_execution_log(project) == "abb"

    def test_run_without_fixture_hashes_resumes_with_warning(self, project):
        project.run(*EVAL)
        manifest = json.loads((path := get_run_directory(project) / "run.json").read_text())
        del manifest["plans"][0]["fixtures"]
        path.write_text(json.dumps(manifest))
        assert "fixtures-unknown" in project.run(*EVAL, "--resume").stderr
        assert read_execution_log(project) == "abb"


def test_resume_rejects_moved_worktree_ref(project):
    commit = "git init -q app; git -C app -c user.name=t -c user.email=t@t commit -qm x --allow-empty"
    environment = {"git": {"type": "worktree", "source": "app", "ref": "HEAD"}}
    project.write("eval.yaml", build_spec(FLAKY_AGENT, "ab", environment=environment))
    for flags in ([], ["--resume"]):
        subprocess.run(commit, shell=True, cwd=project.root, env=project.env, check=True)
        result = project.run(*EVAL, *flags)
    assert "git ref HEAD of app changed" in result.stderr
    assert read_execution_log(project) == "ab"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_interrupted_rerun_preserves_previous_workspace_patch(project, number):
    wait_command = WAIT_FOR_RELEASE.format(project.root)
    rerun_command = f'if [ -e "{project.root}/again" ]; then echo second > file; {wait_command}; fi; '
    first_run_grader = {"type": "file-contains", "config": {"path": "file", "value": "first"}}
    project.write(
        "eval.yaml", build_spec(rerun_command + "echo first > file", "a", [first_run_grader, DONE_GRADER])
    )
    project.run(*EVAL, "--workspace", "kept")
    project.write("again", "")
    flags = ("--resume", "--rerun", "failed", "--workspace", "kept", "--shutdown-timeout", "0s")
    process, _ = start_blocked_run(project, *flags)
    process.send_signal(number)
    process.communicate()

    run_directory = get_run_directory(project)
    project.run("regrade", run_directory, "--all", "--output-dir", "regraded")
    (results,) = project.root.glob("regraded/*/results.jsonl")
    details = json.loads(results.read_text().splitlines()[0])["gradeResult"]["details"]
    assert [detail["passed"] for detail in details] == [True, False]
    if number == signal.SIGKILL:
        project.run(*EVAL, "--resume", "--run", run_directory.name)
    patch = read_stored_records(project)[0]["savedWorkspace"]["patch"]
    assert patch.endswith("/0/workspace.patch")
    assert "+first" in (run_directory / patch).read_text()


def test_truncated_last_journal_line_is_dropped_and_corrupt_line_is_rejected(project):
    project.write("eval.yaml", build_spec(FLAKY_AGENT, "abc"))
    project.run(*EVAL)
    journal = get_run_directory(project) / "journal.jsonl"
    content = journal.read_bytes()
    journal.write_bytes(content.replace(b'"graded"', b'"gra', 1))
    assert "journal.jsonl: line 2 is corrupt" in project.run(*EVAL, "--resume").stderr
    journal.write_bytes(content[:-20])
    project.run(*EVAL, "--resume")
    assert read_execution_log(project) == "abcb"
    assert list_graded_stimuli(project) == ["a", "c"]


def test_run_flag_requires_resume_flag_and_existing_run(project):
    project.write("eval.yaml", build_spec())
    assert "--run needs --resume" in project.run(*EVAL, "--run", "x").stderr
    assert "there is no run 'x'" in project.run(*EVAL, "--resume", "--run", "x").stderr
    assert "no unfinished run" in project.run(*EVAL, "--resume").stderr


class TestBudget:
    @pytest.fixture(autouse=True)
    def _spec_file(self, project):
        usage = {
            "type": "token_usage",
            "data": {"inputTokens": 900, "outputTokens": 100, "model": "home-made"},
        }
        project.write("answer.json", {"output": "done", "events": [usage]})
        project.write(
            "eval.yaml",
            build_spec(
                LOG_EXECUTION + 'cat "$VALLY_SPEC_DIR/answer.json"', "abcde", defaults={"model": "home-made"}
            ),
        )

    def test_token_limit_applies_across_resumes_and_fails_run(self, project):
        result = project.run(*EVAL, "--max-tokens", "2000")
        assert result.exit_code == 1
        assert read_execution_log(project) == "ab"
        assert "--max-tokens 2000 is reached" in result.stderr
        assert project.run(*EVAL, "--resume", "--max-tokens", "2000").exit_code == 1
        assert read_execution_log(project) == "ab"
        assert project.run(*EVAL, "--resume", "--max-tokens", "9000").exit_code == 0
        assert read_execution_log(project) == "abcde"
        assert read_stored_records(project)[-1]["spent"] == {"agent": {"tokens": 5000, "costUsd": None}}

    def test_max_cost_flag_requires_model_price(self, project):
        assert "--price home-made=IN,OUT" in project.run(*EVAL, "--max-cost", "0.005").stderr
        assert read_execution_log(project) == ""
        result = project.run(*EVAL, "--max-cost", "0.005", "--price", "home-made=1,10")
        assert result.exit_code == 1
        assert read_execution_log(project) == "abc"


def test_max_errors_flag_stops_run_after_consecutive_errors(project):
    project.write("eval.yaml", build_spec(LOG_EXECUTION + "exit 1", "abcdef"))
    result = project.run(*EVAL, "--max-errors", "3")
    assert result.exit_code == 1
    assert read_execution_log(project) == "abc"
    assert "3 errors in a row" in result.stderr


STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("version", sorted(path.name for path in STORED.glob("v*")))
def test_every_stored_format_version_is_graded_and_resumed(project, version):
    shutil.copytree(STORED / version, project.root, dirs_exist_ok=True)
    (project.root / "stored-results").rename(project.root / "vally-results")
    regraded = project.run("grade", "-e", "eval.yaml", "--output", "jsonl", get_run_directory(project))
    assert [(record["gradeResult"] or {}).get("score") for record in regraded.records] == [1, 0.5, None]
    result = project.run(*EVAL, "--resume")
    assert result.exit_code == 0
    assert read_execution_log(project) == "c"
    assert list_graded_stimuli(project) == ["a", "b", "c"]


def test_resume_rejects_newer_format_version(project):
    project.write("eval.yaml", build_spec())
    project.write("vally-results/new/run.json", {"formatVersion": 99})
    assert "Upgrade" in project.run(*EVAL, "--resume", "--run", "new").stderr


def test_resume_with_jsonl_output_updates_existing_results_file(project):
    project.write("eval.yaml", build_spec('cat "$VALLY_SPEC_DIR/answer"'))
    project.run(*EVAL)
    project.write("answer", "done")

    result = project.run(*EVAL, "--resume", "--run", get_run_directory(project).name, "--output", "jsonl")

    assert json.loads(result.stdout.splitlines()[0])["status"] == "success"
    assert read_stored_records(project)[0]["status"] == "success"
