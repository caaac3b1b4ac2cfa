"""A private git repository outside the workspace, which stores and compares its file contents.

It has no work tree and reads only its own configuration, so neither the user's configuration nor
anything that an agent writes can change a diff or cause git to run a program.
"""

import errno
import hashlib
import os
import re
import signal
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from transports import process
from transports.errors import Failure
from vally.workspaces.filesystem import convert_errors_to_failure, run_tree_operation

#: Each path's git mode and blob id.
Tree = Mapping[str, tuple[str, str]]

MAX_DIFF_BYTES = 128 * 2**20
_TIMEOUT_SECONDS = 300
#: More files than this are stored in packs, because each loose object costs an inode and a disk block.
_MAX_LOOSE_FILE_COUNT = 100
#: The content that is buffered in memory for one pack.
_PACK_BYTES = 4 * 2**20
#: The content that stays in memory until a diff needs it, so that a small snapshot starts no process.
_MAX_DEFERRED_BYTES = 2**18
_CREATION_ERROR = "could not create the temporary repository for diffs"
#: `HEAD` is last, because its existence marks the repository as complete.
_INITIAL_FILES = {
    "config": "[core]\nquotepath = false\ncompression = 0\nfsync = none\n",
    "info/attributes": "* -text -filter -ident -working-tree-encoding\n",
    "HEAD": "ref: refs/heads/main\n",
}
_WRITE_ERRORS = [
    os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS)
] + ["write error. Out of diskspace"]  # Git's text for ENOSPC in a pack.
_NEEDS_ESCAPE = re.compile(r'["\\\x00-\x1f]')


def quote_path(path: str) -> str:
    """Quote `path` in the C style that git accepts on an input line."""
    return '"' + _NEEDS_ESCAPE.sub(lambda match: f"\\{ord(match[0]):03o}", path) + '"'


def _build_repository_env(repository: Path, index: Path) -> dict[str, str]:
    """Return the git environment variables that select `index` and the objects of `repository`.

    The repository's configuration and hooks are not used, because the agent controls them.
    """
    return {
        "GIT_OBJECT_DIRECTORY": str(repository / "objects"),
        "GIT_SHALLOW_FILE": str(repository / "shallow"),
        "GIT_INDEX_FILE": str(index),
    }


def _read_file(path: str) -> bytes:
    # A background process may have replaced the file with a FIFO or a symlink since it was listed.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    try:
        size, content = os.fstat(descriptor).st_size, b""
        while len(content) < size and (chunk := os.read(descriptor, size - len(content))):
            content += chunk
    finally:
        os.close(descriptor)
    return content


def _format_blob_command(content: bytes) -> bytes:
    return b"blob\nmark :1\ndata %d\n%b\n" % (len(content), content)


def _read_blob_commands(root: Path, names: Iterator[str]) -> bytes:
    """Consume `names` up to `_PACK_BYTES`, and return `git fast-import` input that prints each blob id."""
    commands = bytearray()
    for name in names:
        commands += _format_blob_command(_read_file(f"{root}/{name}")) + b"get-mark :1\n"
        if len(commands) >= _PACK_BYTES:
            break
    return bytes(commands)


def _is_write_failure(result: process.ProcessResult) -> bool:
    """Return whether git failed to write to the disk.

    Git exits with 128 for every fatal error, and ends the message with the `strerror` text.
    """
    lines = result.stderr.text.splitlines() if result.code else []
    return result.code == -signal.SIGXFSZ or any(line.endswith(tuple(_WRITE_ERRORS)) for line in lines)


class GitObjectStore:
    """The git objects of one workspace. Its directories are created on first use.

    Args:
        repository: A bare repository without objects or refs, which stores can share.
        path: The directory of this store's objects.
    """

    def __init__(self, repository: Path, path: Path) -> None:
        self._repository = repository
        self._path = path
        #: The content of the blobs that only `commit_trees` writes to the repository, by id.
        self._deferred_blobs: dict[str, bytes] = {}

    async def add_blobs(self, root: Path, files: Sequence[str], links: Sequence[str]) -> dict[str, str]:
        """Store the content of `files` and the targets of `links`, and return the blob id of each."""
        blob_ids = {name: self._defer_blob(os.fsencode(os.readlink(root / name))) for name in links}
        if len(files) > _MAX_LOOSE_FILE_COUNT:
            return blob_ids | await self._add_packed_blobs(root, files)
        free_bytes = _MAX_DEFERRED_BYTES - sum(map(len, self._deferred_blobs.values()))
        if files and sum(os.lstat(f"{root}/{name}").st_size for name in files) > free_bytes:
            return blob_ids | await self._add_loose_blobs(root, files)
        return blob_ids | {name: self._defer_blob(_read_file(f"{root}/{name}")) for name in files}

    def _defer_blob(self, content: bytes) -> str:
        """Retain `content` in memory, and return the id that git gives it."""
        blob_id = hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False).hexdigest()
        self._deferred_blobs[blob_id] = content
        return blob_id

    async def _add_packed_blobs(self, root: Path, files: Sequence[str]) -> dict[str, str]:
        blob_ids, remaining_files = list[str](), iter(files)
        while commands := await run_tree_operation([root], _read_blob_commands, root, remaining_files):
            output = await self._run_git_on_objects("fast-import", "--quiet", "--depth=0", stdin=commands)
            blob_ids += output.decode().split()
        return dict(zip(files, blob_ids, strict=True))

    async def _add_loose_blobs(self, root: Path, files: Sequence[str]) -> dict[str, str]:
        listing = os.fsencode("".join(quote_path(f"{root}/{name}") + "\n" for name in files))
        ids = await self._run_git_on_objects(
            "hash-object", "-w", "--no-filters", "--stdin-paths", stdin=listing
        )
        return dict(zip(files, ids.decode().split(), strict=True))

    async def find_ignored_paths(self, rules: Mapping[str, bytes], names: Collection[str]) -> set[str]:
        """Return the paths in `names` that `rules` excludes.

        `rules` maps the path of each `.gitignore` to its content.
        """
        if not rules or not names:
            return set()
        # Git receives only copies of the rules: it would hang on a FIFO and stop at a nested repository.
        with self._create_staging_directory() as staging_directory:
            for rule_path, content in rules.items():
                (staged_path := Path(staging_directory, rule_path)).parent.mkdir(parents=True, exist_ok=True)
                staged_path.write_bytes(content)
            listing = os.fsencode("".join(f"./{name}\0" for name in names))
            args = ("check-ignore", "--no-index", "--stdin", "-z")
            output = await self._run_git(
                *args, stdin=listing, work_tree=Path(staging_directory), allowed_exit_code=1
            )
        return {name.removeprefix("./") for name in os.fsdecode(output).split("\0") if name}

    async def commit_trees(self, trees: Sequence[Tree]) -> list[str]:
        """Write each of `trees` as a commit, and return the commit ids."""
        lines = []
        deferred_ids = self._deferred_blobs.keys() & {blob for tree in trees for _, blob in tree.values()}
        blob_commands = b"".join(_format_blob_command(self._deferred_blobs[blob]) for blob in deferred_ids)
        for mark, tree in enumerate(trees, 1):
            lines += ["commit refs/tree", f"mark :{mark}", "committer vally <> 0 +0000", "data 0"]
            lines += [f"M {mode} {blob} {quote_path(name)}" for name, (mode, blob) in tree.items()]
            # The reset leaves no ref behind, so that trials never wait for each other.
            lines += ["", f"get-mark :{mark}", "reset refs/tree", ""]
        commands = blob_commands + os.fsencode("\n".join(lines) + "\n")
        ids = await self._run_git_on_objects("fast-import", "--quiet", stdin=commands)
        return ids.decode().split()

    async def diff_commits(self, commit_ids: Sequence[str], *options: str) -> bytes:
        """Return the patch between the two `commit_ids`. `options` are passed to `git diff-tree`."""
        return await self._run_git_on_objects("diff-tree", "--patch", *options, *commit_ids)

    async def apply_patch(self, patch: bytes, root: Path) -> None:
        """Apply `patch` to the directory `root` atomically, or raise `Failure`."""
        await self._run_git("apply", "--whitespace=nowarn", stdin=patch, work_tree=root, timeout=60)

    async def unpack_objects(self, objects: Mapping[str, bytes]) -> bytes:
        """Return the decompressed content of the git object files in `objects`.

        The keys are paths relative to another repository's `objects` directory.
        """
        with self._create_staging_directory() as staging_directory:
            for name, data in objects.items():
                (staged_path := Path(staging_directory, name)).parent.mkdir(exist_ok=True)
                staged_path.write_bytes(data)
            args = ("cat-file", "--batch-all-objects", "--batch", "--unordered")
            return await self._run_git(*args, extra_env={"GIT_OBJECT_DIRECTORY": staging_directory})

    async def require_objects(self, repository: Path, index: Path, tips: Iterable[bytes]) -> None:
        """Raise `Failure` if `repository` lacks an object that is reachable from `tips` or `index`."""
        args = ("rev-list", "--quiet", "--objects", "--indexed-objects", "--stdin")
        listing = b"".join(tip + b"\n" for tip in tips)
        await self._run_git(*args, stdin=listing, extra_env=_build_repository_env(repository, index))

    async def list_index_entries(self, repository: Path, index: Path) -> bytes:
        """Return the entries of `index` as `git ls-files --stage` prints them."""
        return await self._run_git(
            "ls-files", "--stage", "-z", extra_env=_build_repository_env(repository, index)
        )

    async def is_index_clean(self, repository: Path, index: Path, commit: str) -> bool:
        """Return whether `index` equals `commit` and has no flag such as `--skip-worktree`."""
        env = _build_repository_env(repository, index)
        if await self._run_git("diff-index", "--cached", "--name-only", commit, extra_env=env):
            return False
        return not re.search(rb"(^|\0)[^H\0]", await self._run_git("ls-files", "-v", "-z", extra_env=env))

    async def refresh_index(self, repository: Path, index: Path, work_tree: Path) -> None:
        """Update the file timestamps in `index` from `work_tree`."""
        args = ("update-index", "-q", "--unmerged", "--ignore-submodules", "--refresh")
        if index.is_file():
            await self._run_git(
                *args,
                work_tree=work_tree,
                allowed_exit_code=1,
                extra_env=_build_repository_env(repository, index),
            )

    def _create_staging_directory(self) -> tempfile.TemporaryDirectory[str]:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(dir=self._path.parent)

    def _create_repository(self) -> None:
        for directory in ("objects", "refs", "info"):
            (self._repository / directory).mkdir(parents=True, exist_ok=True)
        for name, content in _INITIAL_FILES.items():
            (self._repository / name).write_text(content)

    async def _run_git_on_objects(self, *args: str, stdin: bytes = b"") -> bytes:
        with convert_errors_to_failure(_CREATION_ERROR):
            self._path.mkdir(parents=True, exist_ok=True)
        return await self._run_git(*args, stdin=stdin, extra_env={"GIT_OBJECT_DIRECTORY": str(self._path)})

    async def _run_git(
        self,
        *args: str,
        stdin: bytes = b"",
        work_tree: Path | None = None,
        allowed_exit_code: int = 0,
        timeout: float = _TIMEOUT_SECONDS,
        extra_env: Mapping[str, str] | None = None,
    ) -> bytes:
        if not (self._repository / "HEAD").exists():
            with convert_errors_to_failure(_CREATION_ERROR):
                self._create_repository()
        env = {
            "PATH": os.environ.get("PATH", os.defpath),
            "GIT_DIR": str(self._repository),
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_ATTR_NOSYSTEM": "1",
            "GIT_FLUSH": "0",
            **(extra_env or {}),
        }
        location_option = f"--work-tree={work_tree}" if work_tree else "--bare"
        result = await process.run_process(
            ["git", location_option, *args],
            cwd=work_tree or self._repository,
            env=env,
            stdin=stdin,
            timeout=timeout,
            limit=MAX_DIFF_BYTES,
        )
        if _is_write_failure(result):
            raise Failure(
                f"`git {args[0]}` could not write to the temporary disk: "
                f"{result.stderr.text.strip() or result.exit_description}. Free space on it, or set TMPDIR.",
                "storage",
            )
        if result.code != allowed_exit_code:
            result.require_success(f"`git {args[0]}`")
        if result.stdout.dropped_bytes:
            raise Failure(
                f"the diff is over {MAX_DIFF_BYTES >> 20} MiB. "
                "List generated files in a .gitignore from setup."
            )
        return result.stdout.data
