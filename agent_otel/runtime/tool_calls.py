"""Runs the unfinished calls of the latest answer. Each start and each result is saved at once."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import itertools
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import attrs

from agent_otel.core import codec
from agent_otel.core.errors import ToolError, ToolTimeout
from agent_otel.core.messages import Message, ToolCall, ToolResult, search_query
from agent_otel.core.records import CallStarted, CallSuspended, SubAgentWrote
from agent_otel.runtime import outcomes
from agent_otel.runtime.concurrency.threads import Work
from agent_otel.runtime.context import RunContext
from agent_otel.runtime.outcomes import refusal
from agent_otel.runtime.plan import Offer
from agent_otel.runtime.run import Run, RunningCall, new_id
from agent_otel.runtime.state import CallState
from agent_otel.runtime.toolbox import Delegate
from agent_otel.runtime.watch.spans import SearchSpan
from agent_otel.tools.results import drawn, result_of
from agent_otel.tools.tool import Tool

UNFINISHED = object()
"""What a sub-agent's tool returns when the sub-agent has paused or was stopped."""

_FOUND_AT_MOST = 5
_NOTHING_FOUND = "No tool matched. Try other words, or go on without one."


class Batch:
    def __init__(self, run: Run, offer: Offer) -> None:
        self._run = run
        self._offer = offer
        self._returned: dict[str, tuple[str, Any]] = {}
        self._not_begun: dict[str, CallState] = {}
        self._cancellable: set[asyncio.Task[Any] | None] = set()
        self._error: BaseException | None = None

    def ending(self) -> tuple[str, Any] | None:
        """The text and the value of the first result that ends the run."""
        for each in self._run.state.calls.values():
            tool, result = self._tool(each), each.result
            if tool and tool.ends_run and each.key and result and not result.is_error:
                # An earlier attempt may have run it, and left only the text.
                text = result.content
                return self._returned.get(each.call.id) or (text, _as_returned(text))
        return None

    async def run(self) -> None:
        """A call stays unfinished if its sub-agent paused, was stopped or took the run over."""
        run = self._run
        calls = [call for call in run.state.unfinished() if not self._settle_unrun(call)]
        for spare in [call for call in calls if self._is_handoff(call)][1:]:
            run.journal.add(refusal(spare.call, outcomes.NOT_RUN))
            calls.remove(spare)
        if run.ledger.limited:  # All of them, or none.
            new = [c for c in calls if not (c.started or self._offer.is_search(c.call))]
            run.ledger.check(tool_calls=len(new))
        for position, group in enumerate(self._groups(calls)):
            if position and run.consumer.is_stopped():
                return
            if position and self._is_handoff(group[0]) and self.ending():
                run.journal.add(refusal(group[0].call, outcomes.NOT_RUN))
                continue
            await self._run_together(group)
            if not all(call.finished for call in group):
                return

    def _settle_unrun(self, each: CallState) -> bool:
        """Finish a call that was denied, or that an earlier process began and cannot repeat."""
        if (decision := each.decision) and not decision.approved:
            why = f"This call was denied. {decision.reason or ''}".strip()
            self._run.journal.add(refusal(each.call, why))
        elif each.started:
            tool = self._tool(each)
            resumable = each.sub_agent is not None and Delegate.of(tool)
            if not (resumable or (tool and tool.idempotent and each.key)):
                outcomes.give_up(self._run, each)
        return each.finished

    def _groups(self, calls: list[CallState]) -> Iterator[list[CallState]]:
        """Neighbours run side by side. A sequential tool runs alone, and a handoff last."""
        if len(calls) == 1:
            yield calls
            return
        for alone, group in itertools.groupby(sorted(calls, key=self._is_handoff), self._is_alone):
            neighbours = list(group)
            yield from ([call] for call in neighbours) if alone else [neighbours]

    async def _run_together(self, group: list[CallState]) -> None:
        journal = self._run.journal
        again = {each.call.id for each in group if each.started}
        for each in group:
            if not self._offer.is_search(each.call):
                self._mark_started(each)
        try:
            await journal.save()  # If the process dies now, the next run knows what was tried.
            tasks = [
                asyncio.create_task(self._settle(each, each.call.id in again)) for each in group
            ]
            await _all_of(tasks)
            if self._error is not None:
                raise self._error
        finally:
            for each in self._not_begun.values():
                if not each.finished:
                    not_run = refusal(each.call, outcomes.NOT_RUN)
                    journal.add(not_run, CallSuspended(each.call.id, started=False))
            self._not_begun.clear()

    def _mark_started(self, each: CallState) -> None:
        tool, call = self._tool(each), each.approved
        earlier = tool and outcomes.earlier_try(self._run, tool, call)
        key = each.key or (earlier.key if earlier else None) or new_id()
        if not each.started:
            self._not_begun[call.id] = each
        self._run.journal.add(CallStarted(call.id, key))
        if Delegate.of(tool):
            self._run.journal.add(SubAgentWrote(call.id))

    async def _settle(self, each: CallState, again: bool) -> None:
        self._cancellable.add(asyncio.current_task())
        try:
            try:
                is_search = each.offered and self._offer.is_search(each.call)
                await (self._search(each.call) if is_search else self._invoke(each, again))
            except ToolError as error:
                self._finish(each, refusal(each.call, str(error) or "The tool failed."))
            await self._run.journal.save()
        except BaseException as error:
            if self._error is None:
                self._error = error
                # Soon, not now: a sibling that has yet to start still gets its span and events.
                asyncio.get_running_loop().call_soon(self._cancel_siblings)

    def _cancel_siblings(self) -> None:
        for task in filter(None, self._cancellable):
            task.cancel()

    async def _invoke(self, each: CallState, again: bool) -> None:
        run, call, tool = self._run, each.approved, self._tool(each)
        running = RunningCall(
            run,
            call.name,
            # Listeners get a copy: what they do to it must not reach the tool or the history.
            codec.to_builtins(call.arguments) if run.watcher.has_listeners else call.arguments,
            tool,
            call.id,
            key=each.key,
            deferred=call.name in self._offer.deferred,
            handoff=self._is_handoff(each),
            counted=again,
        )
        timer = asyncio.timeout(tool.timeout) if tool and tool.timeout else None
        try:
            with running:
                if tool is None:
                    raise ToolError(self._no_such_tool(call.name))
                handler = tool.bind(_arguments(call), RunContext(run, running))
                if not (again or tool.idempotent) and outcomes.earlier_try(run, tool, call):
                    raise ToolError(outcomes.NOT_REPEATED)
                running.watched.start_clock()
                work = self._call(each, tool, handler, running)
                value = await (_within(timer, work, tool, running) if timer else work)
                if value is UNFINISHED:
                    running.outcome = "cancelled" if run.consumer.is_stopped() else "paused"
                    return
                running.record(value)
                result = result_of(call, value)
                running.watched.result_length = len(result.content)
        except Exception as error:
            if tool and call.id not in self._not_begun:
                self._failed(each, tool, running, error, bool(timer and timer.expired()))
            elif timer and timer.expired():
                raise ToolError("Not run: it timed out while it waited for a thread.") from error
            raise
        self._returned[call.id] = (result.content, value)
        if running.handoff and not result.is_error:
            # Its answer may yet be refused or lost. Until it stands, the call can be gone on with.
            said = ToolResult(call.id, call.name, f"Handed over.{outcomes.done_by_sub_agent(each)}")
            run.journal.add(Message("tool", [said]), CallSuspended(call.id, started=True))
        else:
            self._finish(each, Message("tool", [result]))

    async def _call(
        self, each: CallState, tool: Tool, handler: Callable[[], Any], running: RunningCall
    ) -> Any:
        begin = functools.partial(self._not_begun.pop, each.call.id, None)
        try:
            if tool.is_async:
                begin()
                return drawn(await handler())
            work, task = Work(lambda: drawn(handler())), asyncio.current_task()
            await work.start()
            begin()
            self._cancellable.discard(task)  # When a sibling fails, a thread's result is awaited.
            try:
                value = await work.result()
            finally:
                if work.left:
                    running.leave_thread()
            self._cancellable.add(task)
            return drawn(await value) if inspect.isawaitable(value) else value
        except GeneratorExit as error:  # From a tool it is a failure, not a loop that was closed.
            self._run.watcher.tool_error = error
            raise

    def _failed(
        self, each: CallState, tool: Tool, running: RunningCall, error: Exception, timed_out: bool
    ) -> None:
        """Note how a tool that had begun failed. Raise `ToolError` to tell the model instead."""
        if timed_out or (isinstance(error, ToolError) and error.outcome_unknown):
            outcomes.note_unknown(self._run, each)
        if timed_out:
            if not running.thread_left or tool.idempotent:
                raise ToolError(f"{error}{outcomes.done_by_sub_agent(each)}") from error
            # Its thread may still be at work, so the run ends.
            self._finish(each, refusal(each.call, outcomes.UNKNOWN))
        elif not isinstance(error, ToolError):
            # The exception's message stays with the caller: it may hold secrets.
            why = f"The tool raised {type(error).__name__}.{outcomes.done_by_sub_agent(each)}"
            if each.sub_agent is None:
                self._finish(each, refusal(each.call, why))
            else:
                outcomes.suspend(self._run, each, why)

    def _finish(self, each: CallState, answer: Message) -> None:
        [result], tool = answer.parts, self._tool(each)
        assert type(result) is ToolResult
        is_final = tool and tool.ends_run and not result.is_error
        if each.approved is not each.call and not is_final:
            changed = codec.encode(each.approved.arguments).decode()
            note = f"\n(The approver changed the arguments to {changed}.)"
            answer = Message("tool", [attrs.evolve(result, content=result.content + note)])
        self._run.journal.add(answer)

    async def _search(self, call: ToolCall) -> None:
        search, deferred = self._offer.search, self._offer.deferred
        assert search is not None
        query = search_query(call.arguments)
        strategy = "bm25" if search.ranker is None else type(search.ranker).__name__
        with SearchSpan(self._run.watcher, "local", strategy, query) as span:
            if not query.strip():
                raise ToolError('Say what you are looking for, as {"query": "..."}.')
            limit = _FOUND_AT_MOST + len(search.tools) - len(deferred)  # Some may be off.
            ranked = await Work(functools.partial(search.search, query, limit)).run()
            names = tuple(tool.name for tool in ranked if tool.name in deferred)[:_FOUND_AT_MOST]
            span.found = names
        content = codec.encode({"tools_found": names}).decode() if names else _NOTHING_FOUND
        result = ToolResult(call.id, call.name, content, tools_found=names)
        self._run.journal.add(Message("tool", [result]))

    def _tool(self, each: CallState) -> Tool | None:
        return self._offer.tools.get(each.call.name) if each.offered else None

    def _is_handoff(self, each: CallState) -> bool:
        delegate = Delegate.of(self._tool(each))
        return delegate is not None and delegate.handoff

    def _is_alone(self, each: CallState) -> bool:
        tool = self._tool(each)
        return tool is not None and (tool.sequential or self._is_handoff(each))

    def _no_such_tool(self, name: str) -> str:
        shown = [known for known in self._offer.tools if known not in self._offer.deferred]
        hint = " Search to find others." if self._offer.deferred else ""
        return f"There is no tool named {name!r}. Tools: {', '.join(shown[:50]) or 'none'}.{hint}"


async def _all_of(tasks: list[asyncio.Task[None]]) -> None:
    """A cancellation is passed on to the tasks, and raised once they have all ended."""
    waiter = asyncio.current_task()
    assert waiter
    before = waiter.cancelling()
    await (tasks[0] if len(tasks) == 1 else asyncio.gather(*tasks, return_exceptions=True))
    if waiter.cancelling() > before:  # A lone task took it and ended without raising.
        raise asyncio.CancelledError


def _as_returned(content: str) -> Any:
    with contextlib.suppress(ValueError):
        return codec.decode(content) if content.startswith(("{", "[")) else content
    return content


def _arguments(call: ToolCall) -> dict[str, Any]:
    if call.malformed is not None:
        raise ToolError(
            f"Not run: the arguments were not a valid JSON object: {call.malformed[:200]}"
        )
    return call.arguments


async def _within(
    timer: asyncio.Timeout, work: Awaitable[Any], tool: Tool, running: RunningCall
) -> Any:
    try:
        async with timer:
            return await work
    except TimeoutError:
        if not timer.expired():  # The tool's own.
            raise
    running.outcome = "unknown"
    raise ToolTimeout(f"{tool.name} timed out after {tool.timeout} s. {outcomes.MAY_HAVE_ACTED}")
