"""The files of a trial. The attempt directory without a suffix belongs to the trial's record."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from transports.errors import Failure
from transports.journal import replace_file
from vally.engine.plan import PlannedTrial
from vally.engine.session import Session
from vally.records.metrics import find_last_answer
from vally.records.results import TrialResult
from vally.records.trajectory import Event, Trajectory
from vally.support.clock import get_timestamp
from vally.support.json_codec import encode_indented_json, encode_json
from vally.workspaces.filesystem import run_tree_operation

PATCH_FILE = "workspace.patch"
EVENT_LOG_FILE = "events.jsonl"
_DISK_ERRORS = frozenset({errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EROFS})


class TrialFiles:
    """Writes the files of trials into `run_directory`."""

    def __init__(self, session: Session, run_directory: Path) -> None:
        self._session = session
        self._run_directory = run_directory

    def save_file(self, trial: PlannedTrial, name: str, content: bytes) -> None:
        """Write `content` atomically to the file `name` in the directory of `trial`.

        Raises:
            Failure: The file cannot be written. The kind is `storage`.
        """
        path = self._run_directory.joinpath(trial.directory, name)
        try:
            if not os.path.isdir(directory := os.path.dirname(path)):
                os.makedirs(directory, exist_ok=True)
        except OSError as error:
            raise Failure(f"cannot write {path}: {error.strerror}", "storage") from error
        replace_file(path, content, sync=False)

    async def save_artifacts(self, trial: PlannedTrial, workspace: Path) -> None:
        """Copy the stimulus's artifacts from `workspace`, with secrets masked."""
        from vally.workspaces.artifacts import collect_artifacts

        assert trial.case.stimulus.artifacts is not None
        mask = self._session.services.secrets.mask_bytes
        destination = self._run_directory / trial.directory / "artifacts"
        with wrap_save_errors("the artifacts"):
            await run_tree_operation(
                [workspace], collect_artifacts, workspace, trial.case.stimulus.artifacts, destination, mask
            )

    def save_metadata(self, trial: PlannedTrial, result: TrialResult, started_at: str) -> None:
        """Write `metadata.json`. A failure drains the run, and is not raised."""
        metadata = {
            "evalName": result.eval_name,
            "evalFilePath": result.eval_file_path,
            "variant": result.variant,
            "stimulusName": result.stimulus,
            "trialId": result.item_id,
            "executorName": trial.plan.executor_name,
            "model": result.model,
            "trialIndex": trial.index,
            "status": result.status,
            "error": result.error,
            "trajectoryId": result.trajectory and result.trajectory.id,
            "startedAt": started_at,
            "completedAt": get_timestamp(),
        }
        document = encode_indented_json({key: value for key, value in metadata.items() if value is not None})
        self._save_redundant_file(trial, "metadata.json", self._session.services.secrets.mask_json(document))

    def save_missing_event_log(self, trial: PlannedTrial, trajectory: Trajectory) -> None:
        """Write the events of `trajectory` to `events.jsonl`, unless the executor has written that file.

        A failure drains the run, and is not raised.
        """
        if os.path.lexists(self._run_directory / trial.directory / EVENT_LOG_FILE):
            return
        events = trajectory.events
        if trajectory.output and trajectory.output != find_last_answer(events):
            events = [*events, Event("assistant_message", {"content": trajectory.output})]
        mask = self._session.services.secrets.mask_json
        lines = [mask(encode_json(event)) + b"\n" for event in events]
        self._save_redundant_file(trial, EVENT_LOG_FILE, b"".join(lines))

    def _save_redundant_file(self, trial: PlannedTrial, name: str, content: bytes) -> None:
        try:
            self.save_file(trial, name, content)
        except Failure as error:
            # The trial's record has the same data, so it stays valid.
            self._session.report_save_failure(error)


@contextmanager
def wrap_save_errors(description: str) -> Iterator[None]:
    """Convert a `Failure` or `OSError` in the block to a `Failure` that names `description`.

    Its kind is `storage` for a disk error. The agent may have caused any other error, such as
    a diff over the size limit.
    """
    try:
        yield
    except (Failure, OSError) as error:
        message = f"{description} could not be saved: {error}"
        raise Failure(message, "storage" if _is_disk_error(error) else "other") from error


def _is_disk_error(error: BaseException | None) -> bool:
    if isinstance(error, OSError):
        return error.errno in _DISK_ERRORS
    return isinstance(error, Failure) and (error.kind == "storage" or _is_disk_error(error.__cause__))


def find_backup_path(directory: Path) -> Path:
    """Return the first path `<directory>__attempt-N` that does not exist."""
    paths = (directory.with_name(f"{directory.name}__attempt-{number}") for number in count(1))
    return next(path for path in paths if not path.exists())


def rotate_directory(directory: Path) -> None:
    """Rename `directory` to a backup path if it has files, and leave an empty directory at its path."""
    if directory.is_dir() and any(directory.iterdir()):
        directory.rename(find_backup_path(directory))
    directory.mkdir(parents=True, exist_ok=True)
