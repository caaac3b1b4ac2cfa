"""Lookups in an open store, and the error that a failed lookup raises."""

import sqlite3
from http import HTTPStatus
from typing import NamedTuple

from vally.viewer.blocks import unpack_block

Store = sqlite3.Connection


class LoadedTrial(NamedTuple):
    """A trial's table row, complete record and diff files."""

    row: sqlite3.Row
    record: bytes
    diffs: dict[str, str]


class ApiError(Exception):
    """A request error, with the HTTP status and the body that the API returns."""

    def __init__(self, status: int, code: str, message: str, details: object = None) -> None:
        super().__init__(message)
        self.status = status
        self.error = {"code": code, "message": message} | ({"details": details} if details else {})


def build_mean_sql(expression: str) -> str:
    """Return SQL for the mean of `expression` over the trials whose agent completed, or else NULL.

    The tokens and time of an aborted attempt would make a crash look like an efficiency gain.
    """
    return f"avg(iif(status = 'success', {expression}, NULL))"


def build_not_found_error(resource: str) -> ApiError:
    """Return a 404 error for `resource`."""
    return ApiError(404, "not_found", f"{resource} not found")


def get_run_key(store: Store, run_id: str) -> int:
    """Return the primary key of the run `run_id`. Raise `ApiError` if it does not exist or is ambiguous.

    `run_id` may be the run's name with or without its disambiguating suffix, even if the stored ID has no
    suffix.
    """
    if row := store.execute("SELECT key FROM runs WHERE id = ?", [run_id]).fetchone():
        return int(row[0])
    rows = store.execute(
        """SELECT key, id FROM runs WHERE name = ?1
        OR name = ?2 AND name || '~' || json_extract(CAST(bookmark AS TEXT), '$.id_suffix') = ?1""",
        [run_id, run_id.rpartition("~")[0]],
    ).fetchall()
    if len(rows) > 1:
        run_ids = ", ".join(sorted(row[1] for row in rows))
        raise ApiError(409, "conflict", f"Several runs are named {run_id}. Use one of these IDs: {run_ids}")
    if not rows:
        raise build_not_found_error("Run")
    return int(rows[0][0])


def find_run_key(store: Store, run_id: str) -> int | None:
    """Return the primary key of the run `run_id`, or `None` if it does not exist."""
    try:
        return get_run_key(store, run_id)
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        return None


def read_digest(store: Store, run_id: str, name: str) -> bytes:
    """Return the JSON document `name` that was computed when the run was ingested."""
    query = "SELECT json FROM digests WHERE run = ? AND name = ?"
    return bytes(store.execute(query, [get_run_key(store, run_id), name]).fetchone()[0])


def find_trial(store: Store, outcome_id: str) -> LoadedTrial:
    """Load the trial `outcome_id`. Raise `ApiError` if it does not exist.

    `outcome_id` is `<run>:<trial ID>`, or `<run>:<line index>` as in Microsoft Vally's API.
    """
    run_id, _, trial_id = outcome_id.rpartition(":")
    index, column = ("", "line") if trial_id.isdigit() else ("INDEXED BY trials_by_id", "trial_id")
    row = store.execute(
        f"""SELECT runs.id AS run_id, trials.*, records FROM trials {index}
        JOIN runs ON runs.key = run JOIN blocks ON blocks.key = block WHERE run = ? AND {column} = ?""",
        [find_run_key(store, run_id), trial_id],
    ).fetchone()
    if row is None:
        raise build_not_found_error("Outcome")
    return LoadedTrial(row, *unpack_block(row["records"])[row["place"]])
