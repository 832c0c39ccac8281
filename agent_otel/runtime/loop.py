"""The one loop behind `run`, `run_sync`, `stream` and `stream_sync`.

It reads the run's state, does one thing, and adds to the journal.
"""

from typing import Any

from agent_otel.core.errors import ContextOverflow, StepLimitReached
from agent_otel.core.messages import Message
from agent_otel.core.model import Model, ModelRequest
from agent_otel.core.records import ModelAnswered, Prompted, PromptHeld
from agent_otel.core.results import RunResult, StopReason
from agent_otel.runtime import approvals, call_ids
from agent_otel.runtime.answers import Judge
from agent_otel.runtime.chain import Chain
from agent_otel.runtime.compaction.compactor import Compactor
from agent_otel.runtime.concurrency.channel import Stopped
from agent_otel.runtime.config import AgentConfig
from agent_otel.runtime.outcomes import NOT_RUN, refusal
from agent_otel.runtime.plan import Offer, Planner
from agent_otel.runtime.resume import Opening
from agent_otel.runtime.run import Run
from agent_otel.runtime.tool_calls import Batch
from agent_otel.runtime.watch.spans import StepSpan

_CUT_SHORT = {"length": StopReason.LENGTH, "content_filter": StopReason.CONTENT_FILTER}


class Loop:
    def __init__(
        self, config: AgentConfig, run: Run, planner: Planner, chain: Chain, offer: Offer
    ) -> None:
        self._config = config
        self._run = run
        self.planner = planner
        self._chain = chain
        self._consumer = run.consumer
        self._compactor = Compactor(config, run, planner, chain)
        self.offer = offer
        """The tools for the calls of the latest answer."""
        self.judge = Judge(config, run)

    async def run(self, opening: Opening) -> RunResult[Any]:
        watcher = self._run.watcher
        await self._consumer.caught_up()
        with StepSpan(watcher, self.planner.is_last_step and not opening.decisions) as step:
            result = await self._go_on(step, opening) or await self._step(step)
        while result is None:
            await self._consumer.caught_up()
            with StepSpan(watcher, self.planner.is_last_step) as step:
                result = await self._step(step)
        return result

    async def _go_on(self, step: StepSpan, opening: Opening) -> RunResult[Any] | None:
        """Finish the calls that a pause or a crash left, and then put the prompt."""
        run, prompt = self._run, opening.prompt
        if opening.decisions:
            approvals.take_up(run, opening.decisions, step)
        prompts = (*run.state.held, *filter(None, [prompt]))
        if run.state.calls:
            result = await self._call_tools(step, may_end=not prompts)
            if result and prompt:
                run.journal.add(PromptHeld(prompts))
                return run.outcome(StopReason.APPROVAL)
            if result:
                return result
        if prompts:
            run.journal.add(*prompts, Prompted())
        return None

    async def _step(self, step: StepSpan) -> RunResult[Any] | None:
        run, was_last = self._run, self.planner.is_last_step
        answered = await self._ask()
        answer, cut = answered.response.message, _CUT_SHORT.get(answered.response.finish_reason)
        if cut or not answer.tool_calls:
            out_of_steps = was_last and bool(self.planner.toolbox.by_name)
            return await self.judge.conclude(answered, cut, out_of_steps)
        run.journal.add(answer, answered)
        self._consumer.commit(answer)
        if was_last:
            run.journal.add(*[refusal(call, NOT_RUN) for call in answer.tool_calls])
            raise StepLimitReached(
                f"{run.config.name} still called a tool after its last step "
                f"(max_steps={self._config.max_steps})."
            )
        run.ledger.check()
        await self._consumer.caught_up()
        return await self._call_tools(step)

    async def _ask(self) -> ModelAnswered:
        """One answer, from a history that is compacted if it is too long."""
        consumer, tries = self._consumer, 0
        stream = consumer.next_answer(self._config.run.output)
        while True:
            tries += 1
            try:
                answer = await consumer.unless_stopped(self._chain.ask(self._request, stream))
            except ContextOverflow as overflow:
                if not await consumer.unless_stopped(self._compactor.after(overflow, tries)):
                    raise
                continue
            was_cut = answer.response.finish_reason == "length"
            if not (was_cut and tries == 1 and self._chain.can_restart(stream)):
                break
            if not await consumer.unless_stopped(self._compactor.after_cut(answer.response)):
                break
        self.offer = offer = self.planner.offer(answer.request.tools)
        response, target = call_ids.made_distinct(answer.response, self._run, offer), answer.target
        calls, searches, unoffered = response.message.tool_calls, 0, []
        for call in calls:
            if offer.is_search(call):
                searches += 1
            elif call.name not in offer.tools:
                unoffered.append(call.id)
        return ModelAnswered(
            response,
            target.provider if target else None,
            target.model if target else None,
            tuple(unoffered),
            0 < searches == len(calls),
            answer.prefix,
            offer is not self.planner.everything,
        )

    async def _request(self, model: Model) -> ModelRequest:
        await self._compactor.before(model)
        return self.planner.request(model, self._consumer.stream)

    async def _call_tools(self, step: StepSpan, may_end: bool = True) -> RunResult[Any] | None:
        run, state, batch = self._run, self._run.state, Batch(self._run, self.offer)
        await approvals.ask(run, self.offer, step)
        if not state.pending():
            await batch.run()
        if state.pending():
            return run.outcome(StopReason.APPROVAL)
        if self._consumer.is_stopped():
            raise Stopped
        if may_end and (ending := batch.ending()):
            text, output = ending
            return await self.judge.accept(
                Message.assistant(text), None, StopReason.COMPLETED, output
            )
        return None
