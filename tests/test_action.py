"""The GitHub Action's steps run locally, and the manual's workflow passes actionlint."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import yaml

from tests.git_commands import run_git
from tests.test_docs import ROOT, parse_code_blocks

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
# pip builds the checkout with this environment's packages, and needs no index.
OFFLINE_INSTALL = {
    "PIP_NO_INDEX": "1",
    "PIP_NO_DEPS": "1",
    "PIP_IGNORE_INSTALLED": "1",
    "PIP_NO_COMPILE": "0",
    "PIP_NO_BUILD_ISOLATION": "0",
    "PYTHONPATH": sysconfig.get_path("purelib"),
}
SPEC = {
    "name": "greeting",
    "defaults": {"executor": {"name": "command", "config": {"command": "cat greeter/SKILL.md"}}},
    "agent_environment": {"skills": ["../skills/greeter"]},
    "stimuli": [
        {
            "name": "greets",
            "prompt": "p",
            "graders": [{"type": "output-contains", "config": {"substring": "Hello"}}],
        }
    ],
}


def run_step(project, step, inputs):
    """Run `step` as GitHub's runner does, and return its exit code."""
    context = {
        f"inputs.{name}": inputs.get(name, value["default"]) for name, value in ACTION["inputs"].items()
    }
    context["steps.python.outputs.python-path"] = sys.executable
    variables = {
        name: re.sub(r"\$\{\{ (\S+) }}", lambda match: context[match[1]], value)
        for name, value in step["env"].items()
    }
    files = {name: project.root / name for name in ("GITHUB_PATH", "GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY")}
    for path in files.values():
        path.touch()
    env = project.env | OFFLINE_INSTALL | variables | files
    env |= {"RUNNER_TEMP": project.env["TMPDIR"], "GITHUB_ACTION_PATH": ROOT}
    env["PATH"] = os.pathsep.join([*files["GITHUB_PATH"].read_text().split(), env["PATH"]])
    command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
    return subprocess.run(command, cwd=project.root / "repository", env=env).returncode


def test_action_installs_vally_and_summarizes_a_regression(project):
    repository, summary = project.root / "repository", project.root / "GITHUB_STEP_SUMMARY"
    project.write("repository/evals/eval.yaml", SPEC)
    project.write("repository/skills/greeter/SKILL.md", "Hello")
    for arguments in (["init", "-b", "main"], ["add", "."], ["commit", "-m", "base"]):
        run_git(repository, *arguments)
    _, install, compare = ACTION["runs"]["steps"]
    inputs = {"base": "main", "eval-spec": "evals", "args": "--runs 3 --label 'a $(label)'"}

    assert run_step(project, install, inputs) == 0
    assert Path(project.env["TMPDIR"], "vally-bin/vally").exists()

    assert run_step(project, compare, inputs) == 0
    assert "❌" not in summary.read_text()

    project.write("repository/skills/greeter/SKILL.md", "Goodbye")
    assert run_step(project, compare, inputs) == 1
    assert "| greets | 3/3 → 0/3, regressed" in summary.read_text()

    assert run_step(project, compare, inputs | {"base": "missing"}) == 1
    assert "vally ended without a comparison" in summary.read_text()


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_documented_workflow_passes_actionlint(project):
    [workflow] = [
        block.text for block in parse_code_blocks(ROOT / "docs/guides/ci.md") if "\njobs:" in block.text
    ]
    project.write(".github/workflows/evals.yml", workflow)
    project.write(".github/vally/action.yml", (ROOT / "action.yml").read_text())
    run_git(project.root, "init")

    result = subprocess.run(["actionlint"], cwd=project.root, capture_output=True, text=True)

    assert result.stdout + result.stderr == ""
    assert result.returncode == 0
