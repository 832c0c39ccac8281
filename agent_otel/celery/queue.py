"""The caller's `send`, and the worker's task."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import attrs
from celery import signals
from celery.exceptions import Reject
from opentelemetry import trace

from agent_otel.agent import Agent
from agent_otel.celery import wire
from agent_otel.core.codec import Json
from agent_otel.core.errors import AgentError, ConfigurationError, ConversationBusy
from agent_otel.runtime.concurrency.bridge import run_sync
from agent_otel.runtime.context import RunContext, check_options
from agent_otel.runtime.run import current, new_id
from agent_otel.telemetry import failure, spans
from agent_otel.telemetry.setup import flush

if TYPE_CHECKING:
    from celery import Celery
    from celery.result import AsyncResult

    from agent_otel.runtime.journal import ConversationStore

TASK = "agent_otel.run"
_OPTIONS = frozenset({"attributes", "capture_content", "conversation_id", "decisions", "deps"})
_BUSY_PAUSE = 1.0  # Seconds in the queue for a run whose conversation is held by another.


@attrs.frozen
class QueuedRun:
    """A run that a worker will do. `task` is Celery's own handle."""

    invocation_id: str
    task: AsyncResult

    def get(self, timeout: float | None = None) -> dict[str, Any]:
        """Wait for the result, as JSON data. Needs a result backend."""
        if self.task.ignored:
            raise ConfigurationError("Celery keeps no result to get: turn task_ignore_result off.")
        try:
            return dict(self.task.get(timeout))
        except wire.Refused as refused:
            raise refused.original() from None


class AgentQueue:
    """Make one in a module that callers and workers both import. Only workers need `agents`.

    `prepare(agent, deps)` gives the agent for one task, such as a tenant's copy. A durable run is
    given up once `max_attempts` workers have died or stopped while they held its message.
    """

    def __init__(
        self,
        app: Celery,
        agents: Iterable[Agent[Any]] = (),
        *,
        prepare: Callable[[Agent[Any], Any], Agent[Any]] | None = None,
        max_attempts: int = 5,
    ) -> None:
        self._agents: dict[str, Agent[Any]] = {}
        for agent in agents:
            if self._agents.setdefault(agent.name, agent) is not agent:
                raise ConfigurationError(f"Two agents are named {agent.name!r}: rename one.")
        if type(max_attempts) is not int or max_attempts < 1:
            raise ConfigurationError(f"max_attempts is a number from 1, not {max_attempts!r}.")
        if TASK in app.tasks:
            raise ConfigurationError("A Celery app takes one AgentQueue: give it all the agents.")
        self._prepare = prepare
        self._max_attempts = max_attempts

        def run(name: str, prompt: str | None, options: Json, attempt: int = 1) -> Json:
            return self._work(name, prompt, options, attempt)

        # These hold whatever the app's defaults are.
        self._task = app.task(
            run,
            name=TASK,
            Request="agent_otel.celery.delivery:Delivery",
            is_durable=self._is_durable,
            acks_late=True,  # `Delivery` makes it early for a run that is not durable.
            reject_on_worker_lost=True,
            acks_on_failure_or_timeout=True,
            max_retries=None,  # Deaths are counted apart from waits for a conversation.
            resultrepr_maxsize=1,  # Celery logs results, and an answer is content.
            shared=False,
            lazy=False,
        )
        # A pool's process ends without running `atexit`.
        signals.worker_process_shutdown.connect(_flush)

    def send(
        self,
        agent: str | Agent[Any],
        prompt: str | None = None,
        *,
        invocation_id: str | None = None,
        task_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> QueuedRun:
        """Queue a run, which starts its own trace with a link back to here.

        `options` are `conversation_id`, `decisions` and `capture_content`, and `attributes` and
        `deps` as JSON data. `task_options` go to Celery's `apply_async`, such as `queue`.
        """
        name = agent if isinstance(agent, str) else agent.name
        if self._agents:
            self._agent(name)
        if not isinstance(prompt, str | None):
            raise ConfigurationError(f"A queued prompt is a string, not {type(prompt).__name__}.")
        check_options(options, _OPTIONS)
        if decisions := options.pop("decisions", None):
            options["decisions"] = wire.dump_decisions(decisions)
        if (decisions or prompt is None) and options.get("conversation_id") is None:
            raise ConfigurationError(
                "A queued run with decisions or without a prompt goes on from a stored "
                "conversation: pass its conversation_id."
            )
        caller = RunContext.current()
        options["origin"] = caller.origin() if caller else spans.origin_of(trace.get_current_span())
        if (now := current.get()) and now.privacy.capture is False:
            options["capture_content"] = False
        # A given id may come again, as with decisions. Each message needs a result of its own.
        task_id = new_id()
        options["invocation_id"] = invocation_id = invocation_id or task_id
        task = self._task.apply_async(
            (name, prompt, options), **{"task_id": task_id, **_logged(name), **(task_options or {})}
        )
        return QueuedRun(invocation_id, task)

    def _agent(self, name: str) -> Agent[Any]:
        if name not in self._agents:
            known = ", ".join(self._agents) or "none"
            raise ConfigurationError(
                f"The AgentQueue has no agent named {name!r}. It has: {known}."
            )
        return self._agents[name]

    # In a worker.

    def _is_durable(self, arguments: Sequence[Any]) -> bool:
        """The main process asks this of any message for the task, so it never raises."""
        match arguments:
            case [str(name), _, dict(options)] if name in self._agents:
                return _store(self._agents[name], options) is not None
        return False

    def _work(self, name: str, prompt: str | None, options: Json, attempt: int) -> Json:
        request, run_id = self._task.request, options["invocation_id"]
        durable = self._is_durable((name, prompt, options))
        if durable and (request.delivery_info or {}).get("redelivered"):
            # A broker says that a message came before, but not how often. A new one can count.
            if attempt < self._max_attempts:
                self._queue_again(name, attempt + 1, 0)
            raise AgentError(
                f"The run {run_id} was given up: {attempt} workers died or stopped while they had "
                "it. What it did is stored, and it goes on if you send its invocation_id again."
            )
        try:
            agent = self._prepared(name, options)
            if request.retries and (store := _store(agent, options)):
                run_sync(functools.partial(_wait_for_turn, store, options["conversation_id"]))
            decisions = wire.load_decisions(options.get("decisions", ()))
            return wire.dump_result(agent.run_sync(prompt, **{**options, "decisions": decisions}))
        except Exception as raised:
            error = raised
        # Outside the `except`, since Celery logs an error's causes, and they may be content.
        if durable and isinstance(error, ConversationBusy):
            self._queue_again(name, attempt, _BUSY_PAUSE)
        if isinstance(error, ConfigurationError):
            raise wire.Refused.carrying(error)
        kind = failure.error_type(error)
        raise AgentError(f"The run {run_id} failed with {kind}: see its trace, if it had begun.")

    def _prepared(self, name: str, options: Json) -> Agent[Any]:
        listed = self._agent(name)
        agent = self._prepare(listed, options.get("deps")) if self._prepare else listed
        if not isinstance(agent, Agent):
            raise ConfigurationError(f"prepare must return an Agent, not {type(agent).__name__}.")
        if (_store(agent, options) is None) != (_store(listed, options) is None):
            raise ConfigurationError(
                f"prepare may replace the conversation_store of {name!r}, but not add or remove "
                "one: the listed agent's decides whether a run may be delivered again."
            )
        return agent

    def _queue_again(self, name: str, attempt: int, seconds: float) -> NoReturn:
        try:
            raise self._task.retry(kwargs={"attempt": attempt}, countdown=seconds, **_logged(name))
        except Reject as unsent:  # Celery would drop the only copy of the message.
            raise Reject(unsent.reason, requeue=True) from None


def _store(agent: Agent[Any], options: Json) -> ConversationStore | None:
    return None if options.get("conversation_id") is None else agent._config.store


async def _wait_for_turn(store: ConversationStore, conversation_id: object) -> None:
    """Outside the run, the wait for a dead worker's lease is neither in its budget nor a trace."""
    async with store.open(str(conversation_id)):
        pass


def _logged(name: str) -> dict[str, str]:
    """What Celery logs in place of the arguments, since a prompt is content."""
    return {"argsrepr": repr((name,))}


def _flush(**_: object) -> None:
    flush()
