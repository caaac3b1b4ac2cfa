"""Graders of the files in the workspace."""

import os
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from posixpath import basename
from typing import ClassVar, override

from vally.errors import GraderError
from vally.graders.base import Evidence, Grader, Submission, result
from vally.graders.config_checks import INVALID_PATTERN, check_glob, check_pattern, check_substring
from vally.graders.excerpts import format_match_context, format_text_start
from vally.graders.reading import MIB, decode_content, open_binary, open_text, to_printable_path, workspace_of
from vally.graders.text_matchers import RegexMatcher, SubstringMatcher, TextMatcher
from vally.graders.titles import (
    MAX_SHORT_VALUE_LENGTH,
    format_title_pattern,
    format_title_string,
    format_title_text,
)
from vally.records.results import GraderResult
from vally.spec.diagnostics import Problem
from vally.spec.model import GraderEntry, Stimulus
from vally.support.globs import compile_glob, find_files, get_file_mode, walk_files
from vally.support.text import format_name_list

_CHUNK_LENGTH = MIB // 16
_UNDECODABLE_MESSAGE = "not valid UTF-8"
# These limits bound the directory walk and the fuzzy name comparison for a hint.
_MAX_HINT_FILE_COUNT = 2000
_MAX_COMPARED_FILE_COUNT = 200
_IGNORED_DIRECTORIES = frozenset({".git", ".venv", "node_modules", "__pycache__"})


class _FileGrader(Grader, frozen=True, kw_only=True):
    path: str
    negate: bool = False

    @override
    def reads(self) -> set[Evidence]:
        return {"workspace"}

    @override
    def problems(self, entry: GraderEntry, stimulus: Stimulus) -> Iterable[Problem]:
        yield from check_glob(self.path, ("config", "path"))
        if self.negate and (self.path.startswith("/") or ".." in self.path.split("/")):
            message = f"{self.path!r} never matches, so it always passes. Give a relative path without `..`."
            yield Problem(("config", "path"), message, INVALID_PATTERN)

    def _find_matching_files(self, root: str) -> list[str]:
        try:
            return find_files(root, self.path)
        except OSError as error:
            raise GraderError(f"{error.filename} cannot be listed: {error.strerror}") from None

    def _reject_skipped_links(self, root: str, matched_paths: Sequence[str] = ()) -> None:
        """Raise `GraderError` if `negate` is set and the glob reaches a symlink under `root`.

        A symlink whose target is in `matched_paths` is allowed, since that file was searched.
        """
        if not self.negate or not (links := compile_glob(self.path).find_skipped_symlinks(root)):
            return
        real_root = os.path.realpath(root)
        searched_paths = {f"{real_root}/{path}" for path in matched_paths}
        if skipped := [link for link in links if os.path.realpath(f"{root}/{link}") not in searched_paths]:
            raise GraderError(
                f"{self.path!r} leads to symbolic links, which are not followed: "
                f"{to_printable_path(format_name_list(skipped))}. "
                "Name their targets, or narrow `path`."
            )

    def _build_no_file_result(self, root: str) -> GraderResult:
        self._reject_skipped_links(root)
        evidence = f"no file matches {self.path!r}"
        return result(
            self.negate, evidence if self.negate else f"{evidence}; {_format_no_match_hint(root, self.path)}"
        )


class FileExists(_FileGrader, frozen=True, kw_only=True):
    """Passes when a regular file matches the glob `path`."""

    @override
    async def grade(self, submission: Submission) -> GraderResult:
        root = workspace_of(submission)
        matches = [to_printable_path(path) for path in self._find_matching_files(root)]
        grader_result = (
            result(not self.negate, f"found {format_name_list(matches)}")
            if matches
            else self._build_no_file_result(root)
        )
        grader_result.metadata = {"matches": matches}
        return grader_result

    @override
    def title(self) -> str:
        return format_title_text(self.path)


class FileNotExists(FileExists, frozen=True, kw_only=True):
    """Passes when no regular file matches the glob `path`."""

    negate: bool = True


class _FileSearchGrader(_FileGrader, frozen=True, kw_only=True):
    #: A larger file is reported as unreadable.
    max_file_bytes: ClassVar[int]

    @cached_property
    def matcher(self) -> TextMatcher:
        raise NotImplementedError

    def _search_file(self, path: str) -> tuple[str, int]:
        """Search the file at `path`, and return the matching chunk and the match offset in it.

        Return the first chunk and -1 if there is no match.
        """
        raise NotImplementedError

    @override
    async def grade(self, submission: Submission) -> GraderResult:
        label, root = self.matcher.label, workspace_of(submission)
        if not (paths := self._find_matching_files(root)):
            return self._build_no_file_result(root)
        unreadable_files, text = [], ""
        for path in paths:
            try:
                text, start = self._search_file(f"{root}/{path}")
            except OSError as error:
                unreadable_files.append(f"{path} ({error.strerror})")
                continue
            if start >= 0:
                match_evidence = f"{label} found in {to_printable_path(path)}"
                return result(
                    not self.negate,
                    f"{match_evidence}: {format_match_context(text, start)}"
                    if self.negate
                    else match_evidence,
                )
        if unreadable_files:
            raise GraderError(f"could not search {to_printable_path(format_name_list(unreadable_files))}")
        self._reject_skipped_links(root, paths)
        evidence = f"{label} not found in {to_printable_path(format_name_list(paths))}"
        return result(
            self.negate, evidence if self.negate or paths[1:] else f"{evidence}; {format_text_start(text)}"
        )


class FileContains(_FileSearchGrader, frozen=True, kw_only=True):
    """Passes when some file that matches the glob `path` includes `value`."""

    max_file_bytes: ClassVar[int] = 1024 * MIB
    value: str

    @cached_property
    @override
    def matcher(self) -> TextMatcher:
        return SubstringMatcher(self.value)

    @override
    def problems(self, entry: GraderEntry, stimulus: Stimulus) -> Iterable[Problem]:
        yield from super().problems(entry, stimulus)
        yield from check_substring(self.value, ("config", "value"))

    @override
    def title(self) -> str:
        return (
            f"{format_title_text(self.path, MAX_SHORT_VALUE_LENGTH)} "
            f"{format_title_string(self.value, MAX_SHORT_VALUE_LENGTH)}"
        )

    @override
    def _search_file(self, path: str) -> tuple[str, int]:
        with open_text(path, self.max_file_bytes) as file:
            first_chunk = window = file.read(_CHUNK_LENGTH)
            is_undecodable = False
            while (start := self.matcher.find_match_offset(window)) < 0:
                is_undecodable = is_undecodable or self.matcher.has_relevant_decoding_error(window)
                if not (chunk := file.read(_CHUNK_LENGTH)):
                    if is_undecodable and "\0" not in first_chunk:
                        raise OSError(0, _UNDECODABLE_MESSAGE)
                    return first_chunk, -1
                window = window[-len(self.value) :] + chunk
        return window, start


class FileNotContains(FileContains, frozen=True, kw_only=True):
    """Passes when no file that matches the glob `path` includes `value`."""

    negate: bool = True


class FileMatches(_FileSearchGrader, frozen=True, kw_only=True):
    """Passes when `pattern` matches some file that matches the glob `path`."""

    max_file_bytes: ClassVar[int] = 64 * MIB
    pattern: str

    @cached_property
    @override
    def matcher(self) -> TextMatcher:
        return RegexMatcher(self.pattern)

    @override
    def problems(self, entry: GraderEntry, stimulus: Stimulus) -> Iterable[Problem]:
        yield from super().problems(entry, stimulus)
        yield from check_pattern(self.pattern, ("config", "pattern"))

    @override
    def title(self) -> str:
        return (
            f"{format_title_text(self.path, MAX_SHORT_VALUE_LENGTH)} "
            f"{format_title_pattern(self.pattern, MAX_SHORT_VALUE_LENGTH)}"
        )

    @override
    def _search_file(self, path: str) -> tuple[str, int]:
        with open_binary(path, self.max_file_bytes) as file:
            text = decode_content(file.read()).replace("\r\n", "\n")
        if (start := self.matcher.find_match_offset(text)) < 0 and self.matcher.has_relevant_decoding_error(
            text
        ):
            raise OSError(0, _UNDECODABLE_MESSAGE)
        return text, start


class FileNotMatches(FileMatches, frozen=True, kw_only=True):
    """Passes when `pattern` matches no file that matches the glob `path`."""

    negate: bool = True


def _format_no_match_hint(root: str, pattern: str) -> str:
    """Explain why the glob `pattern` matches no file under `root`, and suggest similar paths."""
    pattern = compile_glob(pattern).pattern
    if pattern.startswith("/") or ".." in pattern.split("/"):
        return "a path must be relative to the workspace, and stay inside it"
    files: list[str] = []
    with suppress(OSError):
        if mode := get_file_mode(root, path := pattern.rstrip("/")):
            return _format_file_type_hint(mode, path)
        files.extend(islice(walk_files(root, skip=_IGNORED_DIRECTORIES), _MAX_HINT_FILE_COUNT))
    if not files:
        return "the workspace has no files"
    compared_files = files[:_MAX_COMPARED_FILE_COUNT]
    if similar_paths := _find_paths_by_basename(pattern, files) or _find_similar_paths(
        pattern, compared_files
    ):
        return to_printable_path(f"near misses: {format_name_list(similar_paths)}")
    shallow_first = sorted(files, key=lambda path: (path.count("/"), path))
    return to_printable_path(f"the workspace has {format_name_list(shallow_first)}")


def _format_file_type_hint(mode: int, path: str) -> str:
    if stat.S_ISDIR(mode):
        return f"it is a directory, whose files '{path}/**' would match"
    if stat.S_ISREG(mode):
        return f"near misses: {path}"
    return f"it is {'a symbolic link' if stat.S_ISLNK(mode) else 'a special file'}, which never counts"


def _find_paths_by_basename(pattern: str, files: list[str]) -> list[str]:
    """Return the `files` that would match `pattern` in another directory or letter case."""
    name = basename(pattern).lower()
    if not name.strip("*"):
        return []
    glob = compile_glob(name)
    return sorted(path for path in files if glob.is_match(basename(path).lower()))


def _find_similar_paths(pattern: str, files: list[str]) -> list[str]:
    from difflib import get_close_matches

    names = get_close_matches(basename(pattern), {basename(path) for path in files}, n=3, cutoff=0.7)
    return [path for name in names for path in sorted(files) if basename(path) == name]
