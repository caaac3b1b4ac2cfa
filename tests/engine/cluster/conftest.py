"""`make test-cluster` runs these tests on Ray. Otherwise, those that can use a child process as the node."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.conftest import Project
from tests.engine.cluster.nodes import ADDRESS, start_cluster, wait_until

USES_RAY = bool(os.environ.get("VALLY_TEST_CLUSTER"))
# The agent records its start, and blocks until a release file exists. Its last line is its answer.
_BLOCKING_AGENT = """name=$(cat); echo "$NODE" >> {0}/started-$name
sh -c 'until [ -e "$1"/go ] || [ -e "$1/go-$2" ]; do sleep 0.05; done' sh {0} $name; echo done"""


class Driver(Project):
    """Runs the real command, on the cluster if it is given `flags`."""

    def __init__(self, root, sync_directory):
        super().__init__(root)
        self.flags = ["--cluster", ADDRESS if USES_RAY else "local"]
        self.sync_directory = sync_directory
        if USES_RAY:
            self.env |= {"HOME": os.environ["HOME"], "XDG_CACHE_HOME": str(root / "home")}

    def start(self, *args, env=None, **options):
        if USES_RAY or "--cluster" not in args:
            return super().start(*args, env=env, **options)
        command = [sys.executable, "-P", Path(__file__).with_name("without_ray.py"), *map(str, args)]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        return subprocess.Popen(command, cwd=self.root, env=self.env | (env or {}), **(pipes | options))

    start_in_fork = start

    def write_spec(self, command, stimuli, **keys):
        defaults = {"executor": {"name": "command", "config": {"command": command}}} | keys.pop(
            "defaults", {}
        )
        self.write("evals/eval.yaml", {"name": "suite", "defaults": defaults, "stimuli": stimuli, **keys})
        return ["eval", "-e", "evals/eval.yaml"]

    def write_blocking_spec(self, count, **keys):
        graders = [{"type": "output-contains", "config": {"substring": "done"}}]
        stimuli = [{"name": f"s{index}", "prompt": f"s{index}", "graders": graders} for index in range(count)]
        return self.write_spec(_BLOCKING_AGENT.format(self.sync_directory), stimuli, **keys)

    def list_start_nodes(self):
        """Return the node of each agent that has started."""
        return [
            node for path in self.sync_directory.glob("started-*") for node in path.read_text().splitlines()
        ]

    def wait_for_starts(self, count, process):
        wait_until(lambda: len(self.list_start_nodes()) >= count or process.poll() is not None)
        assert process.poll() is None, process.stderr.read().decode()

    def list_agent_processes(self):
        command_lines = (
            (process, " ".join(process.info["cmdline"] or ())) for process in psutil.process_iter(["cmdline"])
        )
        return [process for process, line in command_lines if str(self.sync_directory) in line]

    def find_latest_run(self, parent="vally-results"):
        return max((self.root / parent).iterdir())

    def read_trials(self, run_directory=None):
        paths = (run_directory or self.find_latest_run()).rglob("results.jsonl")
        records = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
        return sorted(
            (record for record in records if record["type"] == "trial-result"),
            key=lambda record: record["itemId"],
        )


@pytest.fixture(scope="session")
def nodes(tmp_path_factory):
    if not USES_RAY:
        pytest.skip("needs Ray: `make test-cluster`")
    with start_cluster(hidden_directory=tmp_path_factory.getbasetemp()) as cluster_nodes:
        yield cluster_nodes


@pytest.fixture
def driver(request, tmp_path):
    if USES_RAY:
        request.getfixturevalue("nodes")
    with tempfile.TemporaryDirectory() as sync_directory:
        yield Driver(tmp_path, Path(sync_directory))
        Path(sync_directory, "go").touch()


@pytest.fixture
def slots():
    return 4 if USES_RAY else 1
