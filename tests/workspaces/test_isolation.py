"""An agent receives no answers, cannot hide a change, and leaves no temporary files behind."""

import json
import shutil

import pytest

from transports.errors import Failure
from vally.spec.environment import Environment
from vally.workspaces.fixture_files import list_fixture_files, normalize_paths

SKILL_TEXT = "---\nname: tidy\ndescription: Formats code.\n---\nFormat it.\n"
COPY_ALL = {"files": [{"src": ".", "dest": "."}]}


def build_stimulus(name="a", grader=None, **fields):
    return {"name": name, "prompt": "Go.", "graders": [grader or {"type": "exit-success"}], **fields}


def write_spec(project, command, *stimuli, path="eval.yaml", **defaults):
    executor = {"name": "command", "config": {"command": command}}
    project.write(
        path, {"name": "e", "defaults": {"executor": executor, **defaults}, "stimuli": list(stimuli)}
    )


def run_eval(project, *flags):
    records = project.run("eval", "-e", "eval.yaml", "--output", "jsonl", *flags).records
    return [record for record in records if record["type"] == "trial-result"]


def list_names(source, *args, **options):
    return sorted(name for name, _ in list_fixture_files(source, *args, **options).entries)


@pytest.fixture
def project(tmp_path):
    from tests.conftest import Project

    (tmp_path / "project").mkdir()
    return Project(tmp_path / "project")


@pytest.fixture
def source(project):
    project.write("app/main.py", "")
    return project.root / "app"


@pytest.mark.parametrize(
    "paths",
    [
        ["out/1/run.json", "out/1/journal.jsonl"],
        ["out/1/results.jsonl", "out/1/eval-results.md"],
        ["vally-results/labels.jsonl"],
        [".local/state/vally/signing-key", ".cache/vally/judge-v1/00/verdict"],
        ["debug/.a.vally-workspace", "debug/a/answer.txt"],
    ],
)
@pytest.mark.parametrize("for_grading", [False, True])
def test_fixture_listing_excludes_run_outputs(project, source, paths, for_grading):
    for path in paths:
        project.write(f"app/{path}", "")

    assert list_names(source, for_grading=for_grading) == ["main.py"]


def test_listing_excludes_another_spec_and_its_answers(project, source):
    grading = {"files": [{"src": "../hidden", "dest": "."}]}
    stimulus = build_stimulus(golden_patch={"path": "fix.patch"}, grading_environment=grading)
    write_spec(project, "true", stimulus, path="app/specs/other.yml")
    project.write("app/specs/fix.patch", "")
    project.write("app/hidden/deep/test.py", "")

    assert list_names(source) == ["main.py"]
    assert "hidden/deep/test.py" in list_names(source, for_grading=True)


@pytest.mark.parametrize("text", ["stimuli: [a.png]", "stimuli: [unclosed", b"stimuli: \xff", "a: 1"])
def test_listing_includes_yaml_that_is_not_a_spec(project, source, text):
    project.write("app/config.yaml", text)

    assert list_names(source) == ["config.yaml", "main.py"]


def test_listing_excludes_evals_only_in_a_skill(project, source):
    for path in ("evals/a", "tidy/SKILL.md", "tidy/evals/evals.json", "tidy-workspace/iteration-1/a"):
        project.write(f"app/{path}", "")
    (source / "empty").mkdir()

    assert list_names(source) == ["empty", "evals", "evals/a", "main.py", "tidy", "tidy/SKILL.md"]


def test_listing_excludes_only_the_unreadable_repository_that_contains_a_spec(project, source):
    write_spec(project, "true", build_stimulus(), path="app/evals/eval.yaml")
    project.write("app/.git/HEAD", "")
    project.write("app/library/.git/HEAD", "")

    assert list_names(source) == ["library", "library/.git", "library/.git/HEAD", "main.py"]


def test_exclusion_does_not_apply_to_source_root(source):
    assert list_names(source, normalize_paths([source, source.parent])) == ["main.py"]


def test_answers_of_filtered_stimulus_are_excluded_and_workspace_rebuilds(project, source):
    project.write("app/fix.patch", "")
    grader = {"type": "file-exists", "config": {"path": "main.py"}}
    environment = {"files": [{"src": "app", "dest": "."}]}
    write_spec(
        project,
        "ls -A",
        build_stimulus(grader=grader, tags={"run": "yes"}, agent_environment=environment),
        build_stimulus("b", golden_patch={"path": "app/fix.patch"}, tags={"run": "no"}),
    )

    [trial] = run_eval(project, "--tag", "run=yes")
    regraded = project.run("grade", "-e", "eval.yaml", "--output", "jsonl", stdin=[trial]).records[0]

    assert trial["trajectory"]["output"] == "main.py"
    assert regraded["gradeResult"]["passed"]


def test_retained_workspaces_of_previous_runs_are_excluded(project, source):
    write_spec(project, "find . -type f; touch answer", build_stimulus(agent_environment=COPY_ALL), runs=2)
    project.env["TMPDIR"] = str(project.root.parent / "tmp")

    trials = run_eval(project, "--workspace", "first") + run_eval(project, "--workspace", "second")

    assert [trial["trajectory"]["output"] for trial in trials] == ["./app/main.py"] * 4


@pytest.mark.parametrize("flags", [(), ("--in-place", "--workspace", "app")])
def test_command_agent_reads_skill_outside_workspace(project, source, flags):
    project.write("skills/tidy/SKILL.md", SKILL_TEXT)
    project.write("skills/tidy/evals/evals.json", "{}")
    grader = {"type": "file-exists", "config": {"path": "**/*.md"}}
    write_spec(project, 'ls "$VALLY_SKILL_DIR/tidy"', build_stimulus(grader=grader))

    [trial] = run_eval(project, "--skill-dir", "skills", *flags)

    assert trial["trajectory"]["output"] == "SKILL.md"
    assert not trial["gradeResult"]["passed"]


def test_truncated_answer_is_an_error(project):
    write_spec(project, "yes filler | head -c 17000000", build_stimulus())

    [trial] = run_eval(project)

    assert trial["status"] == "error"
    assert "over 16 MiB" in trial["error"]


@pytest.mark.parametrize(("answer", "expected"), [("done", True), ('{"output": "done", "events": []}', None)])
def test_tool_calls_are_unknown_for_plain_text_answer(project, answer, expected):
    write_spec(project, f"echo '{answer}'", build_stimulus())

    [trial] = run_eval(project)

    assert trial["trajectory"].get("answerOnly") is expected


@pytest.mark.anyio
@pytest.mark.parametrize(
    "script",
    [
        "mkdir out; echo '*' > out/.gitignore; touch out/leak",
        "echo '*' > .gitignore; touch leak",
        "git init -q out; echo '*' > out/.git/info/exclude; touch out/leak",
    ],
)
async def test_ignore_rules_of_agent_do_not_apply(harness, script):
    assert "leak" in (await harness.compute_script_diff("echo '*.log' > .gitignore", script)).text


@pytest.mark.anyio
async def test_ignore_rules_of_agent_do_not_apply_to_later_turn(harness):
    async with harness.prepare_workspace() as workspace:
        await harness.run_agent_script(workspace, "echo '*' > .gitignore")
        await workspace.compute_turn_diff()
        await harness.run_agent_script(workspace, "touch leak")

        assert "leak" in (await workspace.compute_turn_diff()).text


@pytest.mark.anyio
@pytest.mark.parametrize("script", ["mkfifo pipe", "mkdir -p out/.git; touch out/.git/leak"])
async def test_diff_marks_change_that_git_cannot_represent(harness, script):
    assert "\n[cut: " in (await harness.compute_script_diff("true", script)).text


@pytest.mark.anyio
async def test_temporary_files_are_removed_after_trial(harness, host_root):
    await harness.compute_script_diff("echo a > before", "echo b > after")

    remaining_names = [path.name for path in (host_root / "tmp").rglob("*") if path.is_file()]
    # The run's workspaces share the configuration of one empty repository.
    assert sorted(remaining_names) == ["HEAD", "attributes", "config"]


@pytest.mark.anyio
@pytest.mark.parametrize(
    "message", ["unable to write: No space left on device", "sha1 file 'pack' write error. Out of diskspace"]
)
async def test_full_temporary_disk_is_a_storage_failure(harness, host_root, monkeypatch, message):
    git = host_root / "home/git"
    git.write_text(f'#!/bin/sh\necho "fatal: {message}" >&2; exit 128\n')
    git.chmod(0o755)
    async with harness.prepare_workspace() as workspace:
        (workspace.path / "answer").write_text("42")
        with monkeypatch.context() as patch:
            patch.setenv("PATH", str(git.parent))
            with pytest.raises(Failure) as raised:
                await workspace.compute_diff()

    assert raised.value.kind == "storage"


@pytest.mark.anyio
async def test_rebuild_does_not_require_external_skills(harness):
    harness.run_shell("mkdir tidy; touch tidy/SKILL.md")
    skills = [harness.spec_dir / "tidy"]
    async with harness.prepare_workspace(skills=skills) as workspace:
        await harness.run_agent_script(workspace, "touch answer")
        patch = (await workspace.compute_diff()).patch
    shutil.rmtree(skills[0])

    async with harness.manager.rebuild_workspace(
        Environment(), harness.spec_dir, patch, skills=skills
    ) as rebuilt:
        assert harness.run_shell("ls", rebuilt.path) == "answer\n"


@pytest.mark.anyio
async def test_version_1_patch_rebuilds_with_skill_inside_workspace(harness):
    harness.run_shell("mkdir -p tidy/evals; touch tidy/SKILL.md tidy/evals/evals.json")
    # Version 1 computed this digest of the skill's two files and .gitignore.
    manifest = json.dumps({"digest": "eb0ebcdbd098dd24b2d238932752443c6efa9d7125feb127f6196f2c84394132"})
    patch = (
        f"# vally workspace: {manifest}\n"
        "diff --git a/.gitignore b/.gitignore\nnew file mode 100644\n"
        "--- /dev/null\n+++ b/.gitignore\n@@ -0,0 +1 @@\n+out\n"
    )

    async with harness.manager.rebuild_workspace(
        Environment(), harness.spec_dir, patch.encode(), skills=[harness.spec_dir / "tidy"]
    ) as rebuilt:
        assert (rebuilt.path / "tidy/evals/evals.json").is_file()
