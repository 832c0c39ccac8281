"""Everything around the loop: the run's span, its deadline, the store and `around_run`."""

import asyncio
import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import attrs

from agent_otel.core import hooks
from agent_otel.core.errors import ConfigurationError
from agent_otel.core.messages import Message, Prompt
from agent_otel.core.records import Aside
from agent_otel.core.results import RunResult, StopReason
from agent_otel.runtime import approvals, ending, outcomes, resume
from agent_otel.runtime.approvals import Decision
from agent_otel.runtime.chain import Chain
from agent_otel.runtime.concurrency.channel import Channel, Stopped
from agent_otel.runtime.config import AgentConfig
from agent_otel.runtime.journal import Journal
from agent_otel.runtime.loop import Loop
from agent_otel.runtime.middleware import guarded
from agent_otel.runtime.plan import Planner
from agent_otel.runtime.run import Run, RunOptions
from agent_otel.runtime.state import CallState, RunProgress


class AgentRunOptions(RunOptions, total=False):
    history: Sequence[Message]
    decisions: Mapping[str, Decision] | None


async def execute(
    config: AgentConfig,
    prompt: Prompt | None,
    options: AgentRunOptions,
    channel: Channel | None = None,
    kept_in: CallState | None = None,
) -> RunResult[Any]:
    """`kept_in` is the parent's call, in which an `as_tool()` sub-agent keeps its journal."""
    if hooks.models and (models := hooks.models(config.run.name, config.models)):
        only = models[0].model if len(models) == 1 else None
        config = attrs.evolve(
            config,
            models=tuple(models),
            summarizer=config.summarizer and models[0],
            run=attrs.evolve(config.run, only_model=only),
        )
    run = Run(
        config.run,
        prompt,
        options,
        tuple(options.get("history") or ()),
        channel,
        kept_in is not None,
    )
    try:
        with run:
            await Session(config, run, options, kept_in).run()
    except Stopped:
        pass
    except asyncio.CancelledError:
        if not (channel and channel.abandoned):  # A stream that was left has a partial result.
            raise
    assert run.result
    return run.result


class Session:
    """One call of `Agent.run`. It sets `run.result`, or raises."""

    def __init__(
        self, config: AgentConfig, run: Run, options: AgentRunOptions, kept_in: CallState | None
    ) -> None:
        self._config = config
        self._run = run
        self._options = options
        self._kept_in = kept_in
        self._held = contextlib.AsyncExitStack()
        self._is_open = False
        self._earlier: RunProgress | None = None
        self._loop: Loop | None = None
        self._asked: Message | None = None
        self._given: RunResult[Any] | None = None
        """What `call_next` last returned."""
        self._stage: Literal["middleware", "loop", "ending"] = "middleware"

    async def run(self) -> None:
        budget = self._config.run.budget
        self._deadline = asyncio.timeout(budget.seconds if budget else None)
        try:
            async with self._deadline, self._held:
                try:
                    await self._converse_and_save()
                except asyncio.CancelledError:
                    await self._run.journal.save_at_last()
                    raise
        except TimeoutError:
            if self._deadline.expired():
                raise self._run.ledger.exceeded("seconds") from None
            raise

    async def _converse_and_save(self) -> None:
        run, guards = self._run, self._config.guards
        try:
            if run.is_named and (result := await self._stored_result()):
                run.consumer.show(result.text)
                run.result = result
                return
            result = await guarded(self._converse, guards, run)(run.prompt)
            run.result = self._accept(result)
        except BaseException as error:
            self._stage = "ending"
            if self._loop:
                draft = self._loop.judge.draft
                judged = (draft.result if draft else self._given) if guards else None
                ending.interrupt(run, draft, error, judged)
                if run.is_durable:  # Even if nothing else is left to save.
                    run.journal.mark_failed()
            if run.watcher.failure(error) is None:
                paused = self._loop and run.state.pending()
                run.result = run.outcome(StopReason.APPROVAL if paused else StopReason.ABANDONED)
            if not isinstance(error, (asyncio.CancelledError, GeneratorExit)):
                await self._save()
            raise
        # A handoff's answer is its parent's, which saves it once its own guards have passed it.
        if not run.consumer.answers_for_parent or result.stop_reason is StopReason.APPROVAL:
            await self._save()
        elif self._given and self._given.stop_reason is StopReason.APPROVAL:
            run.journal.drop_answer()  # The parent must still learn that the pause was given up.
            await self._save()

    def _accept(self, result: RunResult[Any]) -> RunResult[Any]:
        run, self._stage = self._run, "ending"
        if self._loop is None:  # Middleware answered in the run's place.
            run.consumer.show(result.text)
            return result
        result = ending.accept(run, self._loop.judge.draft, self._given, result)
        if run.is_durable:  # Even a prompt that got an empty answer, or it would be bought again.
            run.journal.unanswered = None
        if not self._config.guards:
            return result
        spent = run.ledger.total()  # Middleware may have run other agents since.
        return attrs.evolve(result, usage=spent.whole_usage, cost_usd=spent.whole_cost)

    async def _save(self) -> None:
        # A bare start matters only to a run that may be asked for again by its id.
        if self._run.is_named or not self._run.journal.has_only_started:
            await self._run.journal.save()

    async def _open(self) -> None:
        """Hold the conversation, from the first need of it until the run has ended."""
        run, store = self._run, self._config.store
        conversation_id = self._options.get("conversation_id")
        if self._kept_in and run.parent:
            run.journal.open_inside(run.parent.journal, self._kept_in)
        elif store is not None and conversation_id is not None:
            key = (id(store), str(conversation_id))
            for outer in run.around():
                if make_way := outer.holds.get(key):
                    await make_way(run)
            conversation = await self._held.enter_async_context(store.open(str(conversation_id)))
            run.holds[key] = functools.partial(self._make_way, asyncio.get_running_loop())
            self._held.callback(run.holds.clear)
            await run.journal.open(conversation, run.id if run.is_named else None)
        self._is_open = True

    async def _make_way(self, own_loop: asyncio.AbstractEventLoop, other: Run) -> None:
        """A run that starts inside this one wants its conversation."""
        run = self._run
        if self._stage == "middleware" and own_loop is asyncio.get_running_loop():
            # Such as a fallback agent. What this run has done stands, and it lets go.
            if self._loop and (draft := self._loop.judge.draft):
                ending.accept(run, draft, draft.result, draft.result)
            elif self._loop and run.is_durable and not self._given:
                run.journal.mark_failed()
            await self._save()
            await self._held.aclose()
            run.journal = Journal(run.state.messages(), run.ledger.total)
            self._loop, self._is_open = None, False
        elif self._stage == "middleware" or (self._stage == "loop" and other.parent):
            raise ConfigurationError(
                "A sub-agent would wait for ever for its parent's conversation: "
                "give it a conversation_id of its own, or none."
            )

    async def _stored_result(self) -> RunResult[Any] | None:
        await self._open()
        run, when = self._run, self._deadline.when()
        self._earlier = earlier = resume.earlier_attempt(run)
        if earlier is None:
            return None
        decisions = self._options.get("decisions") or {}
        result = resume.stored_result(self._config, run, earlier, decisions)
        if result is None and when is not None and earlier.spending:
            self._deadline.reschedule(when - earlier.spending.seconds)
        return result

    async def _converse(self, prompt: Prompt | None) -> RunResult[Any]:
        """What middleware gets as `call_next`."""
        run, asked = self._run, None if prompt is None else Message.user(prompt)
        self._stage = "loop"
        try:
            opening = self._ask_again(self._loop, asked) if self._loop else await self._begin(asked)
            assert self._loop
            if run.is_named and run.holds:  # If it dies in a request, the next attempt can tell.
                await run.journal.save()
            self._asked, self._given = asked, None
            self._given = await self._loop.run(opening)
            return self._given
        except BaseException as error:
            if self._loop:
                outcomes.suspend_all(run)
            run.describe(error)
            raise
        finally:
            self._stage = "middleware"

    async def _begin(self, asked: Message | None) -> resume.Opening:
        run, config = self._run, self._config
        chain = Chain(config, config.models, run)
        await chain.check_prices()
        if run.parent_call:
            await run.parent_call.note_agent()
        if not self._is_open:
            await self._open()
        planner = await Planner.for_run(config, run)
        offer = planner.everything
        if run.state.tools_were_changed and run.state.unfinished():
            # The calls must get the tools that they were offered, which only middleware knows.
            sent = await chain.as_sent(planner.request(chain.model, None))
            offer = planner.offer(sent.tools)
        opening = resume.begin(
            run, offer, asked, self._options.get("decisions") or {}, self._earlier
        )
        self._options["decisions"], self._earlier = None, None  # Used up.
        self._loop = Loop(config, run, planner, chain, offer)
        return opening

    def _ask_again(self, loop: Loop, asked: Message | None) -> resume.Opening:
        """Middleware called `call_next` once more: after a failure, or for a better answer."""
        run, journal = self._run, self._run.journal
        approvals.check(run, loop.offer.tools, {})
        is_new = asked is not None and (asked != self._asked or not run.state.run.prompted)
        draft, loop.judge.draft = loop.judge.draft, None
        if draft:
            ending.withdraw(run, draft)
            if asked and is_new:
                journal.add(Aside("replaced", (Message.assistant(draft.result.text), asked)))
            return resume.Opening(None, {})
        run.consumer.show("")
        if is_new and journal.unanswered is not None:
            journal.rewind(journal.unanswered)
        elif is_new and run.state.run.prompted:
            outcomes.give_up_all(run)
        return resume.Opening(asked if is_new else None, {})
