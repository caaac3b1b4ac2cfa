"""The config of the `http` executor, and its conversation with an agent."""

# `init`, `schema` and `completion` need only the config's fields. Python 3.14 ignores this list.
__lazy_modules__ = [
    "httpx2",
    "transports.http_agent",
    "vally.executors.http_agent.client",
    "vally.executors.http_agent.requests",
    "vally.executors.http_agent.responses",
    "vally.support.templates",
]

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal, override

import anyio
import httpx2

from transports.errors import Failure
from transports.http_agent import AgentRequest
from vally.errors import RecordError, UserError
from vally.executors.base import Executor, Feature, Send, Task
from vally.executors.http_agent.client import AgentClient, Exchange
from vally.executors.http_agent.requests import RequestTemplate
from vally.executors.http_agent.responses import AgentResponse
from vally.records.message_formats import Message, parse_messages, parse_usage
from vally.records.message_lists import ReplyRecorder, add_usage
from vally.spec.diagnostics import Diagnostic
from vally.support.clock import get_timestamp
from vally.support.ids import generate_id
from vally.support.json_codec import decode_json, encode_json
from vally.support.json_paths import JsonPathError, compile_json_path
from vally.support.templates import TemplateError

if TYPE_CHECKING:
    from vally.services import Services

_NO_HISTORY_WARNING = Diagnostic(
    "warning",
    "http-history-missing",
    "a stimulus has several turns, but the http executor's request has neither {{ session_id }} nor "
    "{{ messages }}, so the agent cannot relate them. Add one of the two.",
)


class HttpAgent(Executor, frozen=True):
    """The config of a deployed agent.

    `url`, `headers` and `body` are templates. Other strings are JMESPath expressions.
    """

    supports: ClassVar[frozenset[Feature]] = frozenset({"turns", "effort"})
    needs_workspace: ClassVar[bool] = False

    url: str
    method: Literal["POST", "GET", "PUT", "PATCH"] = "POST"
    headers: dict[str, str] = {}
    body: Any = None
    answer: str | None = None
    messages: str | None = None
    usage: str | None = None
    session_id: str | None = None
    error: str | None = None
    idempotent: bool = False

    def __post_init__(self) -> None:
        _ = self.request_template
        if self.answer is None and self.messages is None:
            raise ValueError(
                "set `answer` or `messages` to its path in the response, such as `answer: reply`"
            )
        for name in ("answer", "messages", "usage", "session_id", "error"):
            try:
                if (path := getattr(self, name)) is not None:
                    compile_json_path(path)
            except JsonPathError as error:
                raise ValueError(f"`{name}`: {error}") from None

    @property
    def request_template(self) -> RequestTemplate:
        """The compiled request."""
        return _compile_request(encode_json([self.method, self.url, self.headers, self.body]))

    @property
    @override
    def is_restartable(self) -> bool:
        return self.idempotent

    @override
    async def check(self, services: Services, model: str | None) -> None:
        template = self.request_template
        secrets = template.read_secrets()
        services.secrets.add(secrets.values())
        try:
            template.check_url(secrets)
        except TemplateError as error:
            raise UserError(f"the http executor: {error}.") from None
        if "model" in template.variables and not model:
            raise UserError(
                "the http executor's request has {{ model }}. Pass --model, or set `defaults.model`."
            )

    @override
    @asynccontextmanager
    async def session(self, task: Task) -> AsyncIterator[Send]:
        yield _Conversation(self, task).send_prompt


@lru_cache(maxsize=64)
def _compile_request(settings_json: bytes) -> RequestTemplate:
    # Not stored in the executor, which must remain picklable.
    return RequestTemplate(*decode_json(settings_json))


class _Conversation:
    """The turns of one trial."""

    def __init__(self, config: HttpAgent, task: Task) -> None:
        self._config, self._task, self._template = config, task, config.request_template
        self._recorder = ReplyRecorder(task.transcript)
        self._history: list[dict[str, str]] = []
        self._has_all_calls = True
        self._session_id: Any = None if config.session_id else generate_id()
        self._secrets = self._template.read_secrets()
        task.services.secrets.add(self._secrets.values())
        if task.stimulus.max_turn_count > 1 and not self._template.variables & {"messages", "session_id"}:
            task.services.notify(_NO_HISTORY_WARNING)

    async def send_prompt(self, prompt: str) -> None:
        transcript = self._task.transcript
        transcript.add("user_message", {"content": prompt}, get_timestamp())
        # Until the response arrives, this turn has no answer and its tool calls are unknown.
        transcript.output, transcript.answer_only = "", True
        self._history.append({"role": "user", "content": prompt})
        response = await self._send_request(self._render_request(prompt))
        self._record_response(prompt, AgentResponse(response, accepts_text=self._config.answer == "@"))
        self._history.append({"role": "assistant", "content": transcript.output or ""})

    def _render_request(self, prompt: str) -> AgentRequest:
        task = self._task
        variables = {
            "prompt": prompt,
            "messages": self._history,
            "session_id": self._session_id,
            "turn": task.transcript.turn,
            "model": task.model,
            "effort": task.effort,
            "stimulus": {"name": task.stimulus.name, "tags": task.stimulus.tags},
            "env": self._secrets,
        }
        try:
            return self._template.render_request(variables)
        except TemplateError as error:
            raise Failure(f"the http executor's request cannot be built: {error}.", "setup") from None

    async def _send_request(self, request: AgentRequest) -> httpx2.Response:
        config, services = self._config, self._task.services
        key = self._template, config.idempotent, self._task.model

        def report_stop(reason: Failure) -> None:
            message = f"{services.secrets.mask(str(reason))} No more requests are sent to it."
            services.notify(Diagnostic("error", "agent-unavailable", message))

        create_client = partial(AgentClient, request.url, config.idempotent, report_stop)
        exchange, deadline = Exchange(request), anyio.current_effective_deadline()
        try:
            return await services.models.send_request(key, create_client, exchange)
        except anyio.get_cancelled_exc_class():
            if exchange.is_in_flight or anyio.current_time() < deadline:
                raise
            # The agent has not received the prompt, so this is not its timeout.
            cause = exchange.last_error or Failure("the rate limit delayed it", "rate-limit")
            raise Failure(f"the request was not accepted within the timeout: {cause}", cause.kind) from None

    def _record_response(self, prompt: str, response: AgentResponse) -> None:
        config, transcript, timestamp = self._config, self._task.transcript, get_timestamp()
        usage = parse_usage(response.select_last_value("usage", config.usage))
        if usage:
            add_usage(transcript, usage, timestamp)
        response.check_error(config.error)
        answer, messages = response.select_text("answer", config.answer), self._select_messages(response)
        if answer is None and not messages:
            name = "answer" if config.answer else "messages"
            raise response.build_failure(f"`{name}: {getattr(config, name)}` selects nothing")
        if usage:
            messages = [Message(message.role, message.events) for message in messages]
        try:
            self._has_all_calls &= self._recorder.record_reply(prompt, messages, answer, timestamp)
        except RecordError as error:
            raise response.build_failure(f"`messages` cannot be read: {error}") from None
        transcript.answer_only = not self._has_all_calls
        if config.usage and not usage:
            raise response.build_failure(
                f"`usage: {config.usage}` selects no object with input_tokens and output_tokens"
            )
        if (session_id := response.select_last_value("session_id", config.session_id)) not in (None, ""):
            self._session_id = session_id
        elif self._session_id is None and self._task.stimulus.max_turn_count > 1:
            raise response.build_failure(f"`session_id: {config.session_id}` selects nothing")

    def _select_messages(self, response: AgentResponse) -> list[Message]:
        value = response.select_value("messages", self._config.messages)
        if isinstance(value, dict) and "messages" not in value:
            value = [value]
        try:
            return [] if value is None else parse_messages(value)
        except RecordError as error:
            raise response.build_failure(f"`messages` cannot be read: {error}") from None
