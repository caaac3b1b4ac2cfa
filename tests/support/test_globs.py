import os
import random
import subprocess
import sys
from itertools import product

import pytest

from vally.support.globs import compile_glob, find_files, walk_files
from vally.support.js_regex import PatternError

FILES = [
    ".env",
    "README.md",
    "app/(auth)/in.ts",
    "app/[id]/page.ts",
    "p1.txt",
    "p2.txt",
    "src/a.py",
    "src/lib/b.py",
]


@pytest.fixture
def workspace(tmp_path):
    root = tmp_path / "ws"
    for name in FILES:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    (tmp_path / "outside.txt").touch()
    (root / "link.txt").symlink_to("p1.txt")
    (root / "linked").symlink_to("src")
    (root / "src/loop").symlink_to("..")
    os.mkfifo(root / "pipe.txt")
    return root


@pytest.mark.parametrize(
    ("pattern", "expected_paths"),
    [
        ("README.md", ["README.md"]),
        ("./src/a.py", ["src/a.py"]),
        ("./src/*.py", ["src/a.py"]),
        ("*", [".env", "README.md", "p1.txt", "p2.txt"]),
        ("**/*.py", ["src/a.py", "src/lib/b.py"]),
        ("**/README.md", ["README.md"]),
        ("src/**", ["src/a.py", "src/lib/b.py"]),
        ("*/*/b.py", ["src/lib/b.py"]),
        ("{src/lib/b.py,.env}", [".env", "src/lib/b.py"]),
        ("p{2..4}.txt", ["p2.txt"]),
        ("p[!1].txt", ["p2.txt"]),
        ("p[^1].txt", ["p2.txt"]),
        ("p+([0-9]).txt", ["p1.txt", "p2.txt"]),
        ("!(p1).txt", ["p2.txt"]),
        ("!**/*.{ts,py,txt}", [".env", "README.md"]),
        ("app/[id]/page.ts", ["app/[id]/page.ts"]),
        ("**/[id]/*.ts", ["app/[id]/page.ts"]),
        ("p[23].txt", ["p2.txt"]),
        ("!(p[1]).txt", ["p2.txt"]),
        ("(p1|p3).txt", ["p1.txt"]),
        ("**.py", ["src/a.py", "src/lib/b.py"]),
        ("app/(auth)/*", ["app/(auth)/in.ts"]),
        ("app/(auth)/in.ts", ["app/(auth)/in.ts"]),
        (r"app/\[id\]/*", ["app/[id]/page.ts"]),
    ],
)
def test_find_files_returns_matching_paths(workspace, pattern, expected_paths):
    assert find_files(workspace, pattern) == expected_paths
    assert [name for name in FILES if compile_glob(pattern).is_match(name)] == expected_paths


@pytest.mark.parametrize(
    "pattern",
    [
        *["readme.md", "src", "src/", "p1.txt/x", "link.txt", "pipe.txt", "linked/a.py", "linked/*", ""],
        *["../outside.txt", "../*", "src/../p1.txt", "ROOT/p1.txt", "ROOT/*", "/*", "nowhere/*", "a\0b"],
    ],
)
def test_find_files_returns_only_regular_files_under_root(workspace, pattern):
    assert find_files(workspace, pattern.replace("ROOT", str(workspace))) == []


def test_walk_files_skips_symlinks_and_fifos(workspace):
    assert sorted(walk_files(workspace)) == FILES


def test_compile_glob_rejects_excessive_brace_expansion():
    with pytest.raises(PatternError, match="cannot be used"):
        compile_glob("{1..99999999}")


def test_literal_patterns_import_no_regex_engine():
    script = """
import sys
from vally.support.globs import find_files
from vally.support.js_regex import compile_pattern
find_files(".", "src/a.py"), compile_pattern("bash").search("bash")
print(sorted({"wcmatch", "regex", "regress"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


@pytest.mark.parametrize("seed", range(3))
def test_find_files_equals_matching_every_path(tmp_path, seed):
    names = ["a", "ab", ".a", "b.py", "A", "a\nb", "*", "]"]
    for parts in product(names, repeat=3):
        tmp_path.joinpath(*parts[:2]).mkdir(parents=True, exist_ok=True)
        tmp_path.joinpath(*parts).touch()
    paths, rng = list(walk_files(tmp_path)), random.Random(seed)
    segments = [*names, "**", "a*", "?", "*.py", "**.py", "a**", "?b", "", ".", "{a,ab}", "[ab]", "!a", "*]"]

    for _ in range(100):
        glob = compile_glob("/".join(["*", *rng.choices(segments, k=rng.randint(1, 3))][rng.randrange(2) :]))

        if "//" not in f"/{glob.pattern}" and "/./" not in f"/{glob.pattern}":
            assert glob.find_files(tmp_path) == sorted(filter(glob.is_match, paths)), glob.pattern
