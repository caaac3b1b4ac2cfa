"""Reads the subagent logs that Claude Code saves in a sibling directory of a session's log."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transports.compressed_files import remove_compression_suffix
from vally.errors import RecordError
from vally.records.external_formats import feed_log_lines
from vally.records.framing import read_json_frames

type _LineHandler = Callable[[dict[str, Any]], None]

# Claude Code's own side requests are saved in the same directory.
_SUBAGENT_FILE_NAME = re.compile(r"agent-(?!a(?:compact|prompt_suggestion|side_question)-)(.+)\.jsonl")


class SubagentLogs:
    """The files in `<session>/subagents/` for the log `<session>.jsonl` at `log_path`. Each is read once."""

    def __init__(self, log_path: Path | None) -> None:
        self._unread_paths: dict[str, Path] = {}
        self._read_agent_ids: set[str] = set()
        if log_path:
            directory = remove_compression_suffix(log_path).with_suffix("") / "subagents"
            for path in sorted(directory.rglob("agent-*")):
                if name := _SUBAGENT_FILE_NAME.fullmatch(remove_compression_suffix(path).name):
                    self._unread_paths.setdefault(name[1], path)

    def has_read_log(self, agent_id: str) -> bool:
        """Return whether the log of the subagent `agent_id` was read."""
        return agent_id in self._read_agent_ids

    def read_log(self, agent_id: str, call_id: str | None, feed_line: _LineHandler) -> None:
        """Feed the lines of the subagent `agent_id`, which the tool call `call_id` launched."""
        if not (path := self._unread_paths.pop(agent_id, None)):
            return
        self._read_agent_ids.add(agent_id)
        # Without a call, the lines follow the session's last line, so their times would shorten wall time.
        overrides = {"parent_tool_use_id": call_id or agent_id} | ({} if call_id else {"timestamp": None})
        try:
            feed_log_lines(lambda line: feed_line(line | overrides), read_json_frames(path))
        except OSError as error:
            raise RecordError(f"cannot read the subagent log {path}: {error.strerror}") from None
        except RecordError as error:
            raise RecordError(f"{path}: {error}") from None

    def read_remaining_logs(self, feed_line: _LineHandler) -> int:
        """Feed the logs that no tool result refers to, as after an interruption, and return their count."""
        for agent_id in (agent_ids := list(self._unread_paths)):
            self.read_log(agent_id, None, feed_line)
        return len(agent_ids)
