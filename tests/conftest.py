import json
import os
import socket
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
import yaml
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


FORK_SERVER_SCRIPT = str(Path(__file__).with_name("fork_server.py"))
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
#: The prefixes of the variables that an interpreter reads only when it starts.
STARTUP_VARIABLE_PREFIXES = ("PYTHON", "LANG", "LC_", "TZ")


@cache
def start_fork_server():
    """Return the socket and the process of this session's fork server, which exits when the socket closes."""
    client_socket, server_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with server_socket:
        command = [sys.executable, "-P", FORK_SERVER_SCRIPT, "server", str(server_socket.fileno())]
        return client_socket, subprocess.Popen(command, env={}, pass_fds=[server_socket.fileno()], **PIPES)


@dataclass
class CommandResult:
    exit_code: int
    stdout: str
    stderr: str

    @property
    def records(self):
        return [json.loads(line) for line in self.stdout.split("\n") if line]


class Project:
    """An empty directory in which the real command runs."""

    def __init__(self, root):
        self.root = root
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": str(root / "home"),
            "TMPDIR": str(root / "tmp"),
            "VALLY_EVENT_LOOP": os.environ.get("VALLY_EVENT_LOOP", "asyncio"),
        }
        for directory in ("home", "tmp"):
            (root / directory).mkdir()

    def write(self, name, content):
        """Write `content` to `name`: text or bytes verbatim, other values as YAML or JSON by extension."""
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if not isinstance(content, str | bytes):
            content = (
                yaml.safe_dump(content, sort_keys=False) if name.endswith(".yaml") else json.dumps(content)
            )
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def start(self, *args, env=None, **options):
        return self._start_python(["-m", "vally", *args], env, **options)

    def _start_python(self, args, env, **options):
        command = [sys.executable, *map(str, args)]
        return subprocess.Popen(command, cwd=self.root, env=self.env | (env or {}), **(PIPES | options))

    def start_in_fork(self, *args, env=None):
        """Start a command that needs no signals, faster than `start`."""
        if any(name.startswith(STARTUP_VARIABLE_PREFIXES) for name in self.env | (env or {})):
            return self.start(*args, env=env)
        fd = start_fork_server()[0].fileno()
        return self._start_python(["-IS", FORK_SERVER_SCRIPT, "client", fd, *args], env, pass_fds=[fd])

    def run(self, *args, stdin=b"", env=None):
        """Run the command to completion. `stdin` is text, bytes, or a list to write as JSON Lines."""
        if isinstance(stdin, list):
            stdin = "".join(json.dumps(row) + "\n" for row in stdin)
        with self.start_in_fork(*args, env=env) as process:
            try:
                stdout, stderr = process.communicate(
                    stdin.encode() if isinstance(stdin, str) else stdin, timeout=120
                )
            finally:
                process.kill()
        assert b"Traceback (most recent call last)" not in stderr, stderr.decode()
        return CommandResult(process.returncode, stdout.decode(), stderr.decode())


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def parametrize_event_loop(project, anyio_backend):
    project.env["VALLY_EVENT_LOOP"] = anyio_backend


def pytest_itemcollected(item):
    """Add the keyword `in_process` to each test that needs no project directory, for `-k`."""
    if "project" not in item.fixturenames:
        item.extra_keyword_matches.add("in_process")
