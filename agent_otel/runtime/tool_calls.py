"""Runs the unfinished calls of the latest answer. Each start and each result is saved at once."""

import asyncio
import contextlib
import functools
import inspect
import itertools
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Any

import attrs
import msgspec

from agent_otel.core import codec
from agent_otel.core.errors import ToolError, ToolTimeout
from agent_otel.core.messages import Message, ToolCall, ToolResult, search_query
from agent_otel.core.records import CallStarted, CallSuspended, SubAgentWrote
from agent_otel.runtime import outcomes
from agent_otel.runtime.concurrency.threads import Work
from agent_otel.runtime.context import RunContext
from agent_otel.runtime.outcomes import refusal
from agent_otel.runtime.plan import Offer
from agent_otel.runtime.run import Run, RunningCall
from agent_otel.runtime.state import CallState
from agent_otel.runtime.toolbox import Delegate
from agent_otel.runtime.watch.spans import SearchSpan
from agent_otel.tools.results import drawn, result_of
from agent_otel.tools.tool import Tool

UNFINISHED = object()
"""What a sub-agent's tool returns when the sub-agent has paused or was stopped."""

_MALFORMED = "Not run: the arguments were not a valid JSON object"
_FOUND_AT_MOST = 5
_NOTHING_FOUND = "No tool matched. Try other words, or go on without one."


class _Job(msgspec.Struct, eq=False):
    """A call, and what the request offered for it."""

    state: CallState
    tool: Tool | None
    sub_agent: Delegate | None
    is_search: bool
    is_handoff: bool
    again: bool
    """An earlier attempt began it."""
    begun: bool = True
    """False from when it is first saved as started until its function is called."""


class Batch:
    def __init__(self, run: Run, offer: Offer) -> None:
        self._run = run
        self._journal = run.journal
        self._offer = offer
        self._jobs = [self._job(each) for each in run.journal.state.calls.values()]
        self._returned: dict[str, tuple[str, Any]] = {}
        self._cancellable: set[asyncio.Task[Any] | None] = set()
        self._error: BaseException | None = None

    def _job(self, each: CallState) -> _Job:
        tool = self._offer.tools.get(each.call.name) if each.offered else None
        sub_agent, is_search = Delegate.of(tool), self._offer.is_search(each.call)
        is_handoff = sub_agent is not None and sub_agent.handoff
        return _Job(each, tool, sub_agent, is_search, is_handoff, each.started)

    def ending(self) -> tuple[str, Any] | None:
        """The text and the value of the first result that ends the run."""
        for job in self._jobs:
            each, result = job.state, job.state.result
            if job.tool and job.tool.ends_run and each.key and result and not result.is_error:
                # An earlier attempt may have run it, and left only the text.
                text = result.content
                return self._returned.get(each.call.id) or (text, _as_returned(text))
        return None

    async def run(self) -> None:
        """A call stays unfinished if its sub-agent paused, was stopped or took the run over."""
        run, jobs = self._run, [job for job in self._jobs if self._will_run(job)]
        groups = self._groups(jobs) if len(jobs) != 1 else [jobs]
        if run.ledger.limited:  # All of them, or none.
            new = [job for group in groups for job in group if not (job.again or job.is_search)]
            run.ledger.check(tool_calls=len(new))
        ran: list[_Job] = []
        for group in groups:
            if ran:
                if run.consumer.is_stopped() or not all(job.state.finished for job in ran):
                    return
                if group[0].is_handoff and self.ending():
                    self._journal.add(refusal(group[0].state.call, outcomes.NOT_RUN))
                    return
            await self._run_together(group)
            ran = group

    def _will_run(self, job: _Job) -> bool:
        """Finish a call that was denied, or that an earlier process began and cannot repeat."""
        each = job.state
        if each.finished:
            return False
        if (decision := each.decision) and not decision.approved:
            why = f"This call was denied. {decision.reason or ''}".strip()
            self._journal.add(refusal(each.call, why))
            return False
        resumable = each.sub_agent is not None and job.sub_agent
        if job.again and not (resumable or (job.tool and job.tool.idempotent and each.key)):
            outcomes.give_up(self._run, each)
            return False
        return True

    def _groups(self, jobs: list[_Job]) -> list[list[_Job]]:
        """Neighbours run side by side. A sequential tool runs alone, and one handoff last."""
        handoffs = [job for job in jobs if job.is_handoff]
        for spare in handoffs[1:]:
            self._journal.add(refusal(spare.state.call, outcomes.NOT_RUN))
        groups: list[list[_Job]] = []
        others = (job for job in jobs if not job.is_handoff)
        for alone, group in itertools.groupby(others, _is_sequential):
            neighbours = list(group)
            groups += [[job] for job in neighbours] if alone else [neighbours]
        return [*groups, handoffs[:1]] if handoffs else groups

    async def _run_together(self, group: list[_Job]) -> None:
        journal, loop = self._journal, asyncio.get_running_loop()
        for job in group:
            if not job.is_search:
                self._mark_started(job)
        try:
            await journal.save()  # If the process dies now, the next run knows what was tried.
            # Not eagerly: a timeout or a stop that is on its way must come before the calls act.
            await _all_of([loop.create_task(self._settle(job)) for job in group])
            if self._error is not None:
                raise self._error
        finally:
            for job in group:
                if not (job.begun or job.state.finished):
                    call = job.state.call
                    not_run = refusal(call, outcomes.NOT_RUN)
                    journal.add(not_run, CallSuspended(call.id, started=False))

    def _mark_started(self, job: _Job) -> None:
        each, key, job.begun = job.state, job.state.key, job.again
        if job.tool and job.tool.idempotent and not key:  # It may repeat one that timed out.
            earlier = outcomes.earlier_try(self._run, job.tool, each.approved)
            key = earlier.key if earlier else None
        self._journal.add(CallStarted(each.call.id, key or next(self._run.ids)))
        if job.sub_agent:
            self._journal.add(SubAgentWrote(each.call.id))

    async def _settle(self, job: _Job) -> None:
        self._cancellable.add(asyncio.current_task())
        call = job.state.call
        try:
            try:
                is_search = job.is_search and job.state.offered
                await (self._search(call) if is_search else self._invoke(job))
            except ToolError as error:
                why = str(error) or "The tool failed."
                self._finish(job, ToolResult(call.id, call.name, why, is_error=True))
            await self._journal.save()
        except BaseException as error:
            if self._error is None:
                self._error = error
                # Soon, not now: a sibling that has yet to start still gets its span and events.
                asyncio.get_running_loop().call_soon(self._cancel_siblings)

    def _cancel_siblings(self) -> None:
        for task in filter(None, self._cancellable):
            task.cancel()

    async def _invoke(self, job: _Job) -> None:
        run, each, tool = self._run, job.state, job.tool
        call = each.approved
        running = RunningCall(
            run,
            call.name,
            # Listeners get a copy: what they do to it must not reach the tool or the history.
            codec.to_builtins(call.arguments) if run.watcher.hearers else call.arguments,
            tool,
            call.id,
            key=each.key,
            deferred=call.name in self._offer.deferred,
            handoff=job.is_handoff,
            counted=job.again,
        )
        if self._journal.is_kept and not job.sub_agent and run.with_ancestors()[-1].is_durable:
            running.loop = asyncio.get_running_loop()
        timer = asyncio.timeout(tool.timeout) if tool and tool.timeout else None
        try:
            with running:
                if tool is None:
                    raise ToolError(self._no_such_tool(call.name))
                if call.malformed is not None:
                    raise ToolError(f"{_MALFORMED}: {call.malformed[:200]}")
                handler = tool.bind(call.arguments, RunContext(run, running))
                if not (job.again or tool.idempotent) and outcomes.earlier_try(run, tool, call):
                    raise ToolError(outcomes.NOT_REPEATED)
                running.watched.started = perf_counter()  # Checking was not the tool's time.
                work = self._call(job, tool, handler, running)
                value = await (_within(timer, work, tool, running) if timer else work)
                if value is UNFINISHED:
                    running.outcome = "cancelled" if run.consumer.is_stopped() else "paused"
                    return
                running.watched.returned(value)
                result = result_of(call, value)
                running.watched.result_length = len(result.content)
        except Exception as error:
            if tool and job.begun:
                self._failed(job, tool, running, error, bool(timer and timer.expired()))
            elif timer and timer.expired():
                raise ToolError("Not run: it timed out while it waited for a thread.") from error
            raise
        self._returned[call.id] = (result.content, value)
        if job.is_handoff and not result.is_error:
            # Its answer may yet be refused or lost. Until it stands, the call can be gone on with.
            said = ToolResult(call.id, call.name, f"Handed over.{outcomes.done_by_sub_agent(each)}")
            self._journal.add(Message("tool", [said]), CallSuspended(call.id, started=True))
        else:
            self._finish(job, result)

    async def _call(
        self, job: _Job, tool: Tool, handler: Callable[[], Any], running: RunningCall
    ) -> Any:
        try:
            if tool.is_async:
                job.begun = True
                return drawn(await handler())
            work, task = Work(lambda: drawn(handler())), asyncio.current_task()
            await work.start()
            job.begun = True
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
        self, job: _Job, tool: Tool, running: RunningCall, error: Exception, timed_out: bool
    ) -> None:
        """Note how a tool that had begun failed. Raise `ToolError` to tell the model instead."""
        each, call = job.state, job.state.call
        if timed_out or (isinstance(error, ToolError) and error.outcome_unknown):
            outcomes.note_unknown(self._run, each)
        if timed_out:
            if not running.thread_left or tool.idempotent:
                raise ToolError(f"{error}{outcomes.done_by_sub_agent(each)}") from error
            # Its thread may still be at work, so the run ends.
            self._finish(job, ToolResult(call.id, call.name, outcomes.UNKNOWN, is_error=True))
        elif not isinstance(error, ToolError):
            # The exception's message stays with the caller: it may hold secrets.
            why = f"The tool raised {type(error).__name__}.{outcomes.done_by_sub_agent(each)}"
            if each.sub_agent is None:
                self._finish(job, ToolResult(call.id, call.name, why, is_error=True))
            else:
                outcomes.suspend(self._run, each, why)

    def _finish(self, job: _Job, result: ToolResult) -> None:
        decision = job.state.decision
        is_final = job.tool and job.tool.ends_run and not result.is_error
        if decision and decision.arguments is not None and not is_final:
            changed = codec.encode(decision.arguments).decode()
            note = f"\n(The approver changed the arguments to {changed}.)"
            result = attrs.evolve(result, content=result.content + note)
        self._journal.add(Message("tool", (result,)))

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
        self._journal.add(Message("tool", [result]))

    def _no_such_tool(self, name: str) -> str:
        shown = [known for known in self._offer.tools if known not in self._offer.deferred]
        hint = " Search to find others." if self._offer.deferred else ""
        return f"There is no tool named {name!r}. Tools: {', '.join(shown[:50]) or 'none'}.{hint}"


def _is_sequential(job: _Job) -> bool:
    return job.tool is not None and job.tool.sequential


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
