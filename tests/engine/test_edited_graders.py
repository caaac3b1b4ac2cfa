"""A resumed run does not mix the verdicts of two versions of a grader."""

import json

import pytest

from tests.engine.specs import build_spec, get_run_directory, read_stored_records, read_words
from vally.engine.planning.dependencies import find_script_paths

AGENT = 'echo $VALLY_STIMULUS >> "$HOME/executed"; echo done'
PYTHON_PLUGIN = """
from vally.graders.base import Grader, result

class Check(Grader, frozen=True):
    async def grade(self, submission):
        return result(True, "first")

    def reads(self):
        return {"output"}

GRADERS = {"python-check": Check}
"""
JAVASCRIPT_PLUGIN = """
import { evidence } from "./helper.mjs";
export function registerGraders(registry) {
  registry.register({ metadata: { name: "js-check" }, grade: () => ({ passed: true, score: 1, evidence }) });
}
"""
EVAL = ("eval", "-e", "eval.yaml")


def build_command_grader(command, **keys):
    return {"type": "run-command", "config": {"command": command}, **keys}


def resume_run(project, *flags):
    return project.run(*EVAL, "--resume", "--run", get_run_directory(project).name, *flags)


def remove_stored_hash(project, title):
    path = get_run_directory(project) / "run.json"
    manifest = json.loads(path.read_text())
    del manifest["plans"][0]["fixtures"]["a"][title]
    path.write_text(json.dumps(manifest))


def test_edited_graders_with_verdicts_are_rejected_and_rerun_with_allow_changed_flag(project):
    files = {
        "plugin.py": PYTHON_PLUGIN,
        "helper.mjs": 'export const evidence = "first";',
        "check.sh": 'test -e built && echo first >> "$HOME/graded"',
        "expected.txt": "first",
    }
    for name, content in (files | {"plugin.mjs": JAVASCRIPT_PLUGIN}).items():
        project.write(name, content)
    old_script, broken_script = project.write("old.sh", ""), project.write("broken.sh", "kill -9 $$")
    graders = [
        {"type": "python-check"},
        {"type": "js-check"},
        build_command_grader("touch built"),
        {"type": "program", "config": {"program": "sh", "args": [f"{project.root}/check.sh"]}},
        build_command_grader("true", inputs=["expected.txt"]),
        build_command_grader('echo reader >> "$HOME/graded"'),
        build_command_grader(f". {old_script}"),
        build_command_grader(f". {broken_script}"),
    ]
    project.write("eval.yaml", build_spec(AGENT, "a", graders))
    plugin_flags = ("--grader-plugin", "plugin.py", "--grader-plugin", "./plugin.mjs")
    project.run(*EVAL, *plugin_flags)
    for name, content in files.items():
        project.write(name, content.replace("first", "second"))
    broken_script.write_text("")
    remove_stored_hash(project, "grader 6")

    rejected = resume_run(project, *plugin_flags)
    allowed = resume_run(project, *plugin_flags, "--allow-changed")

    assert rejected.exit_code == 1
    assert [name for name in files if name not in rejected.stderr] == []
    assert "broken.sh" not in rejected.stderr
    assert "old.sh" not in rejected.stderr
    assert allowed.exit_code == 0
    assert f"does not record whether these changed: {old_script}." in allowed.stderr
    grade = read_stored_records(project)[0]["gradeResult"]
    assert grade["passed"]
    assert [detail["evidence"] for detail in grade["details"][:2]] == ["second", "second"]
    assert read_words(project.root / "home/graded") == ["first", "reader", "second", "reader"]
    assert read_words(project.root / "home/executed") == ["a"]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"command": "python3 ROOT/check.py >> ROOT/log.txt"}, ["check.py"]),
        ({"command": "cd ROOT && python3 check.py"}, ["check.py"]),
        ({"command": "PYTHONPATH=ROOT python3 -m check"}, ["check.py"]),
        ({"command": 'python3 "$CHECKS"/check.py', "env": {"CHECKS": "ROOT"}}, ["check.py"]),
        ({"command": "python3 ${HOME}/check.py; ~/verify"}, ["check.py", "verify"]),
        ({"command": "sh 'ROOT/my check.sh' # it's quoted"}, ["my check.sh"]),
        ({"program": "/bin/sh", "args": ["ROOT/my check.sh"]}, ["my check.sh"]),
        ({"command": "python3 check.py ROOT/missing.py"}, []),
    ],
)
def test_scripts_are_found_in_grader_config(tmp_path, monkeypatch, config, expected):
    for name in ("check.py", "my check.sh", "log.txt"):
        (tmp_path / name).touch()
    (tmp_path / "verify").write_text("#!/bin/sh")
    monkeypatch.setenv("HOME", str(tmp_path))

    paths = find_script_paths(json.loads(json.dumps(config).replace("ROOT", str(tmp_path))))

    assert paths == [str(tmp_path / name) for name in expected]


def test_resume_after_grader_error_repeats_the_build_that_the_grader_reads(project):
    script = project.write("check.sh", "kill -9 $$")
    graders = [build_command_grader("touch built"), build_command_grader(f". {script}")]
    project.write("eval.yaml", build_spec(AGENT, "a", graders))
    project.run(*EVAL)
    script.write_text("test -e built")

    resume_run(project)

    assert read_stored_records(project)[0]["gradeResult"]["passed"]
