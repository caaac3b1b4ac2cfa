"""Runs git in the repositories that tests create."""

import subprocess


def run_git(directory, *arguments, env=None):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    argv = ["git", *identity, *map(str, arguments)]
    subprocess.run(argv, cwd=directory, env=env, check=True, capture_output=True)
