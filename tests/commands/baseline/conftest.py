import json

import pytest

from tests.git_commands import run_git

#: Prints the last line of each skill that it is given.
AGENT = 'echo answer; for file in "$VALLY_SKILL_DIR"/*/SKILL.md; do tail -n 1 "$file"; done; true\n'
EXECUTOR = {"name": "command", "config": {"command": 'sh "$VALLY_SPEC_DIR/../../agent.sh"'}}


class Repository:
    """A git repository in the project's directory, with the branch `main`."""

    def __init__(self, project):
        self.root, self.write, self.run = project.root, project.write, project.run
        self._env = project.env
        self.run_git("init", "--quiet", "--initial-branch=main")
        self.write(".gitignore", "/home\n/tmp\n")
        self.write("agent.sh", AGENT)
        self.write("README.md", "Skills.\n")

    def run_git(self, *args):
        run_git(self.root, "-c", "protocol.file.allow=always", *args, env=self._env)

    def commit_all_files(self):
        self.run_git("add", "--all")
        self.run_git("commit", "--quiet", "--message=Change")

    def create_branch(self):
        self.commit_all_files()
        self.run_git("switch", "--quiet", "--create", "feature")

    def write_skill(self, name, answer=None, directory="skills"):
        text = f"---\nname: {name}\ndescription: A skill.\n---\n{answer or f'{name}-works'}\n"
        self.write(f"{directory}/{name}/SKILL.md", text)

    def write_eval(self, name, *stimuli, runs=1, **fields):
        """Write a spec with the stimulus `NAME-answers` for the skill `name`, or else with `stimuli`."""
        spec = {
            "name": name,
            "defaults": {"executor": EXECUTOR, "runs": runs},
            "stimuli": list(stimuli) or [self.build_stimulus(name)],
        }
        self.write(f"evals/{name}/eval.yaml", spec | fields)

    def build_stimulus(self, skill, **fields):
        return {
            "name": f"{skill}-answers",
            "prompt": "Answer.",
            "environment": {"skills": [f"../../skills/{skill}"]},
            "graders": [{"type": "output-contains", "config": {"substring": f"{skill}-works"}}],
        } | fields

    def add_skills(self, *names, runs=1):
        for name in names:
            self.write_skill(name)
            self.write_eval(name, runs=runs)

    def find_latest_run(self):
        return max((self.root / "vally-results").iterdir())

    def read_records(self, variant):
        lines = (self.find_latest_run() / variant / "results.jsonl").read_text().splitlines()
        return list(map(json.loads, lines))

    def read_verdicts(self, variant):
        return {record["stimulus"]: record["gradeResult"]["passed"] for record in self.read_records(variant)}


@pytest.fixture
def repository(project):
    return Repository(project)
