"""Glob patterns of specs, matched against the POSIX paths of the regular files in a directory tree."""

import fnmatch
import os
import re
import stat
from collections import deque
from collections.abc import Callable, Container, Iterator, Sequence
from functools import lru_cache
from itertools import takewhile

from vally.support.js_regex import PatternError
from vally.support.text import truncate_text

RootPath = str | os.PathLike[str]
_METACHARACTER = re.compile(r"[*?\[{(\\]|^!")
#: A segment that `fnmatch` and picomatch interpret alike.
_SIMPLE_SEGMENT = re.compile(r"(?!\.\.?$)[^\[{(\\!]+")
#: Each picomatch construct that specs use, with its wcmatch equivalent.
_REWRITES = [
    (r"^(!?)\*\*(?=\.\w+$)", r"\1**/*"),  # `**.py` matches in subdirectories.
    (r"(?<![?*+@!\\])(?=\([^()/]*\|[^()/]*\))", "@"),  # `(a|b)` needs no `@`.
    (r"(?<![\\\[])\[([\w.-]+)\]", r"@(\\[\1\\]|[\1])"),  # `[id]` also matches itself.
]


class Glob:
    """A compiled glob pattern with picomatch semantics."""

    def __init__(self, pattern: str) -> None:
        self.pattern = re.sub(r"^(!?)(?:\./)+", r"\1", pattern)
        metacharacter = _METACHARACTER.search(self.pattern)
        #: Whether the pattern has no metacharacters.
        self.is_literal = metacharacter is None
        #: The directory that contains every match. It is empty or ends with a slash.
        self.base_directory = self.pattern[
            : self.pattern.rfind("/", 0, metacharacter.start() if metacharacter else None) + 1
        ]
        self._matcher = _compile_matcher(self.pattern) if metacharacter else None
        segments = self.pattern.split("/")
        is_simple = all(_SIMPLE_SEGMENT.fullmatch(segment) for segment in segments)
        # Necessary conditions of a match, which skip directories and cost less than `_matcher`.
        self._directory_patterns = (
            list(takewhile(lambda segment: "**" not in segment, segments[:-1])) if is_simple else []
        )
        self._name_pattern = segments[-1] if is_simple else "*"

    def is_match(self, path: str) -> bool:
        """Return whether the relative `path` matches the pattern."""
        return path == self.pattern or (self._matcher is not None and self._matcher(path))

    def find_files(self, root: RootPath) -> list[str]:
        """Return the sorted relative paths of the matching regular files under `root`."""
        if self.is_literal:
            return [self.pattern] if stat.S_ISREG(get_file_mode(root, self.pattern)) else []
        if self.base_directory and not stat.S_ISDIR(get_file_mode(root, self.base_directory[:-1])):
            return []
        return sorted(self._iterate_matches(root))

    def find_skipped_symlinks(self, root: RootPath) -> list[str]:
        """Return the symlinks under `root` that `find_files` skips.

        These are matching symlinks to files, or `base_directory` if it traverses a symlink.
        """
        if self.is_literal:
            is_linked = not get_file_mode(root, self.pattern) or stat.S_ISLNK(
                get_file_mode(root, self.pattern)
            )
            return [self.pattern] if is_linked and os.path.isfile(os.path.join(root, self.pattern)) else []
        if self.base_directory and not stat.S_ISDIR(get_file_mode(root, self.base_directory[:-1])):
            return [self.base_directory] if os.path.isdir(os.path.join(root, self.base_directory)) else []
        links = self._iterate_matches(root, links_only=True)
        return sorted(link for link in links if os.path.isfile(os.path.join(root, link)))

    def _iterate_matches(self, root: RootPath, *, links_only: bool = False) -> Iterator[str]:
        paths = walk_files(
            root,
            self.base_directory,
            depth=self._max_depth,
            directory_patterns=self._directory_patterns,
            name_pattern=self._name_pattern,
            links_only=links_only,
        )
        return filter(self.is_match, paths)

    @property
    def _max_depth(self) -> int | None:
        unbounded = "**" in self.pattern or self.pattern.startswith("!")
        return None if unbounded else self.pattern.count("/")


@lru_cache(maxsize=1024)
def compile_glob(pattern: str) -> Glob:
    """Compile and cache `pattern`. Raise `PatternError` if its brace expansion exceeds the limit."""
    return Glob(pattern)


def find_files(root: RootPath, pattern: str) -> list[str]:
    """Return the sorted relative paths of the regular files under `root` that match `pattern`."""
    return compile_glob(pattern).find_files(root)


def walk_files(
    root: RootPath,
    directory: str = "",
    *,
    depth: int | None = None,
    skip: Container[str] = (),
    directory_patterns: Sequence[str] = (),
    name_pattern: str = "*",
    links_only: bool = False,
) -> Iterator[str]:
    """Yield the relative paths of the regular files in `directory` under `root`.

    The traversal is breadth-first, and enters neither symlinks nor directories named in `skip`.
    A path has at most `depth` slashes. Its first directories match the `fnmatch` patterns in
    `directory_patterns`, and its name matches `name_pattern`. With `links_only`, yield symlinks instead of
    files.
    """
    pending, is_matching_name = deque([directory]), _compile_name_pattern(name_pattern)
    while pending:
        directory = pending.popleft()
        level = directory.count("/")
        should_descend = depth is None or level < depth
        is_matching_directory = _compile_name_pattern(
            directory_patterns[level] if level < len(directory_patterns) else "*"
        )
        try:
            entries = os.scandir(os.path.join(root, directory))
        except FileNotFoundError:
            continue
        with entries:
            for entry in entries:
                name = entry.name
                if entry.is_symlink() if links_only else entry.is_file(follow_symlinks=False):
                    if is_matching_name(name):
                        yield directory + name
                elif (
                    should_descend
                    and entry.is_dir(follow_symlinks=False)
                    and name not in skip
                    and is_matching_directory(name)
                ):
                    pending.append(f"{directory}{name}/")


@lru_cache(maxsize=1024)
def _compile_name_pattern(pattern: str) -> Callable[[str], object]:
    return bool if pattern == "*" else re.compile(fnmatch.translate(pattern)).match


def get_file_mode(root: RootPath, path: str) -> int:
    """Return the file mode of `path`, or 0 if a traversal from `root` would not reach it."""
    current_path, mode = os.fspath(root), stat.S_IFDIR
    for name in path.split("/"):
        if name in ("", ".", "..") or "\0" in name or not stat.S_ISDIR(mode):
            return 0
        current_path = f"{current_path}/{name}"
        try:
            mode = os.lstat(current_path).st_mode
        except FileNotFoundError:
            return 0
    return mode


def _compile_matcher(pattern: str) -> Callable[[str], bool]:
    from wcmatch import glob
    from wcmatch._wcparse import PatternLimitException

    translated = pattern
    for construct, replacement in _REWRITES:
        translated = re.sub(construct, replacement, translated)
    flags = glob.GLOBSTAR | glob.BRACE | glob.EXTGLOB | glob.DOTGLOB | glob.FORCEUNIX
    try:
        return glob.compile(translated, flags=flags | glob.NEGATE | glob.NEGATEALL).match
    except (PatternLimitException, RecursionError, re.error) as error:
        raise PatternError(f"the glob {truncate_text(pattern, 80)!r} cannot be used: {error}") from None
