"""Judges an answer that calls no tool: is it empty, does it fit its type, does it pass?"""

from collections.abc import Callable
from typing import Any

import msgspec

from agent_otel.core.errors import ConfigurationError, OutputError, Retry
from agent_otel.core.memos import is_memo
from agent_otel.core.messages import Attachment, Message, Opaque, Text, ToolCall
from agent_otel.core.records import Aside, ModelAnswered
from agent_otel.core.results import RunResult, StopReason
from agent_otel.runtime.config import AgentConfig
from agent_otel.runtime.context import RunContext
from agent_otel.runtime.outcomes import refusal
from agent_otel.runtime.plan import settled
from agent_otel.runtime.run import Run
from agent_otel.schema.output import OutputSchema
from agent_otel.tools import callables

MAX_REPAIRS = 2
"""How often a run sends an answer back to the model."""


class Draft(msgspec.Struct, frozen=True):
    """A final answer that is in the journal and not yet saved, since middleware may refuse it."""

    result: RunResult[Any]
    journal_length: int
    """Before the answer."""
    answered: ModelAnswered | None


class Judge:
    """Accepts a run's final answer as its `draft`, or sends it back to the model."""

    def __init__(self, config: AgentConfig, run: Run) -> None:
        self._config = config
        self._run = run
        self._consumer = run.consumer
        self.draft: Draft | None = None

    async def conclude(
        self, answered: ModelAnswered, cut: StopReason | None, out_of_steps: bool
    ) -> RunResult[Any] | None:
        """The result, or None when the model is to answer again."""
        run, schema, answer = self._run, self._config.run.output, answered.response.message
        if not cut and is_empty(answer):
            again = not run.state.run.last_was_empty
            run.journal.add(Aside("empty"), answered)
            self._consumer.show("")
            return None if again else run.outcome(StopReason.EMPTY)
        if cut and schema:
            self._keep_unfit(answer, answered)
            raise OutputError(f"The answer was cut short ({cut}), so it has no typed output.")
        try:
            output = read(schema, answer)
        except Retry as retry:
            self._send_back(answer, answered, retry)
            return None
        reason = cut or (StopReason.MAX_STEPS if out_of_steps else StopReason.COMPLETED)
        return await self.accept(answer, answered, reason, output)

    async def accept(
        self, answer: Message, answered: ModelAnswered | None, reason: StopReason, output: Any
    ) -> RunResult[Any] | None:
        run = self._run
        try:
            if validate := self._config.validate:
                await settled(validate(output, RunContext(run)))
        except Retry as retry:
            self._send_back(answer, answered, retry)
            return None
        length = len(run.journal)
        self._keep(answer, answered)
        self.draft = Draft(run.outcome(reason, output), length, answered)
        run.ledger.check()
        await self._consumer.caught_up()
        return self.draft.result

    def _send_back(self, answer: Message, answered: ModelAnswered | None, retry: Retry) -> None:
        run, config = self._run, self._config
        if run.state.run.repairs >= MAX_REPAIRS:
            self._keep_unfit(answer, answered)
            problem = "was not accepted" if config.validate else "does not fit output_type"
            raise OutputError(f"The answer {problem}: {retry}") from retry
        said = [part for part in answer.parts if type(part) is not ToolCall]  # Of a cut reply.
        again = "Answer again, in JSON." if config.run.output else "Answer again."
        feedback = Message.user(f"Invalid answer: {retry}\n{again}")
        run.journal.add(Aside("repair", (Message("assistant", said, answer.source), feedback)))
        if answered:
            run.journal.add(answered)
        self._consumer.show("")

    def _keep_unfit(self, answer: Message, answered: ModelAnswered | None) -> None:
        """The error's `messages` show what the model said, unless a validator must pass it."""
        if self._config.validate is None:
            self._keep(answer, answered)
            self._consumer.commit(answer)

    def _keep(self, answer: Message, answered: ModelAnswered | None) -> None:
        cut_calls = [refusal(c, "Not run: the reply was cut short.") for c in answer.tool_calls]
        self._run.journal.add(answer, *filter(None, [answered]), *cut_calls)
        # What has not been streamed yet waits for `around_run`, which may replace it.
        if cut_calls or self._consumer.shown or not self._config.guards:
            self._consumer.show(answer.text, answer.tool_calls)


def is_empty(answer: Message) -> bool:
    return not answer.text.strip() and not any(
        type(part) in (Attachment, Opaque) and not is_memo(part) for part in answer.parts
    )


def read(schema: OutputSchema | None, answer: Message) -> Any:
    """The run's output. Raises `Retry` with the words for the model if it doesn't fit."""
    if schema is None:
        return answer.text
    # Remarks, such as those before a hosted search, are parts of their own.
    texts = [part.text for part in answer.parts if type(part) is Text]
    for text in dict.fromkeys([answer.text, *texts[-1:]]):
        try:
            return schema.parse(text)
        except ValueError as error:
            problem = error
    raise Retry(str(problem)) from problem


def as_validator(function: Callable[..., Any]) -> Callable[[Any, RunContext[Any]], Any]:
    """Call `function` with the output, and with the RunContext where it annotates one."""
    try:
        parameters = callables.open_parameters(function)
    except ValueError:  # Some builtins have no signature.
        return lambda output, _: function(output)
    contexts = [p.name for p in parameters if callables.wants_context(p, function)]
    others = [p for p in parameters if p.name not in contexts]
    required = [p for p in others[1:] if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    if not others or required:
        raise ConfigurationError(
            "validate takes a function of the output. It may have one more parameter, "
            "annotated RunContext."
        )
    if others[0] is parameters[0] and others[0].kind is not others[0].KEYWORD_ONLY:
        return lambda output, run: function(output, **dict.fromkeys(contexts, run))
    return lambda output, run: function(**{others[0].name: output}, **dict.fromkeys(contexts, run))
