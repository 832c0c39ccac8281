"""Gets one answer from a chain of models: middleware, retries, failover and paused turns."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable, Sequence
from time import time_ns

import attrs

from agent_otel.core.errors import (
    AllModelsFailed,
    ConfigurationError,
    ContextOverflow,
    ProviderError,
    StepLimitReached,
)
from agent_otel.core.failures import network_code, network_errors
from agent_otel.core.model import Model, ModelRequest, info_of
from agent_otel.core.records import Prefix
from agent_otel.core.results import ModelResponse
from agent_otel.runtime import breaker
from agent_otel.runtime.concurrency.threads import Work
from agent_otel.runtime.config import AgentConfig
from agent_otel.runtime.context import RunContext
from agent_otel.runtime.deltas import AnswerStream, Feed, Lease
from agent_otel.runtime.middleware import through
from agent_otel.runtime.model_call import ModelCall, check_price
from agent_otel.runtime.run import Run
from agent_otel.runtime.watch.chat import Target
from agent_otel.telemetry import cost

MAX_CONTINUATIONS = 10
"""How often a provider may pause one turn."""
MAX_ADAPTATIONS = 8
"""How often one request is sent again at once, changed after a refusal."""

_log = logging.getLogger("agent_otel")
_Ask = Callable[[ModelRequest], Awaitable[ModelResponse]]


class _NotSent(BaseException):
    """Unwinds middleware, which should not take it for a failure."""


class Answer:
    """A step's answer. `target` and `prefix` are None if middleware gave it with no request."""

    response: ModelResponse
    target: Target | None = None
    prefix: Prefix | None = None

    def __init__(self, request: ModelRequest) -> None:
        self.request = request
        """As the model, or else the innermost middleware, got it."""
        self.replies: list[tuple[ModelResponse, ModelRequest, Target, Prefix]] = []

    def choose(self, response: ModelResponse) -> None:
        """Middleware may have asked several times. A rebuilt reply keeps the last request."""
        self.response = response
        for reply, request, target, prefix in self.replies:
            if reply is response:
                self.request, self.target, self.prefix = request, target, prefix


class _Link:
    """One model of a chain, located for this run."""

    def __init__(self, model: Model) -> None:
        self.model, info = model, info_of(model)
        self.location, self.problem = None, None
        try:
            if info.locate:
                self.location = info.locate()
        except ConfigurationError as error:
            self.problem = error
        self._target = Target(model.provider, model.model, info, self.location)
        self.circuit = breaker.Circuit(model, self.location.identity if self.location else None)

    def target(self) -> Target:
        """A model's name may change between calls, as a `Replay`'s does after a failover."""
        model, target = self.model, self._target
        if model.model != target.model or model.provider != target.provider:
            self._target = Target(model.provider, model.model, info_of(model), self.location)
        return self._target


class Chain:
    """One run's models. It stays on the one that last answered."""

    def __init__(self, config: AgentConfig, models: Sequence[Model], run: Run) -> None:
        self._config = config
        self._policy = config.failover
        self._run = run
        self._layers = config.model_layers
        first, *backups = map(_Link, models)
        self._links = [first]
        for link in backups:
            if link.problem:
                self._skip(link, link.problem)
            else:
                self._links.append(link)
        self._current = first

    async def check_prices(self) -> None:
        """Load the price list off the event loop, and refuse a budget that it cannot keep."""
        for target in map(_Link.target, self._links):
            if cost.must_load(target.seller, target.info.price):
                await Work(cost.load).run()
            check_price(self._run, target)

    @property
    def model(self) -> Model:
        """The model that the next request goes to first."""
        return self._current.model

    async def ask(
        self, request_for: Callable[[Model], Awaitable[ModelRequest]], stream: AnswerStream | None
    ) -> Answer:
        policy, retries = self._policy, self._config.retries
        waiting = self._links.copy()
        if waiting[0] is not self._current:
            waiting.sort(key=lambda link: link is not self._current)
        errors: list[ProviderError] = []
        while True:
            link, healthy = self._take(waiting)
            # Moving on is quicker than retrying, so only the last healthy model is retried.
            last = not waiting or (
                healthy and not any(breaker.available(other.circuit) for other in waiting)
            )
            try:
                answer = await self._ask_one(link, request_for, stream, retries if last else 0)
            except ContextOverflow:
                self._current = link  # The shorter history is for this model.
                raise
            except ProviderError as error:
                errors.append(error)
                fatal = policy.verdict(error) == "fail"
                if not fatal and error.code != "tool_choice_ignored":  # That is no outage.
                    breaker.failed(link.circuit, policy.failure_threshold, policy.cooldown)
                if not waiting and len(errors) > 1:
                    raise _all_failed(errors) from error
                if fatal or not waiting or not self.can_restart(stream):
                    for earlier in errors[:-1]:
                        error.add_note(f"Before it, {earlier}")
                    raise
                self._run.watcher.failed_over(link.model.provider, link.model.model, error)
                retries = 0 if last else retries
            except ConfigurationError as problem:
                if link is self._links[0] or problem is not link.problem:
                    raise
                self._skip(link, problem)  # A backup whose fault shows only in a request.
                if not waiting:
                    raise _all_failed(errors) if errors else problem from problem
            else:
                self._current = link
                return answer
            finally:
                breaker.release(link.circuit, self)

    def _take(self, waiting: list[_Link]) -> tuple[_Link, bool]:
        """Remove the first model that is not cooling down, or failing that, the first."""
        for position, link in enumerate(waiting):
            if breaker.admit(link.circuit, self):
                for cooling in waiting[:position]:
                    self._run.watcher.skipped(cooling.model.provider, cooling.model.model)
                return waiting.pop(position), True
        return waiting.pop(0), False

    def _skip(self, link: _Link, problem: ConfigurationError) -> None:
        model = link.model
        self._run.watcher.skipped(model.provider, model.model)
        if (name := f"{model.provider}:{model.model}") not in self._config.warned:
            self._config.warned.add(name)
            # Past this point the problem is about a request, and may quote its content.
            why = "it cannot take this request" if link.location else problem
            _log.warning("%s cannot fail over to %s: %s", self._run.config.name, name, why)

    def can_restart(self, stream: AnswerStream | None, keep: int = 0) -> bool:
        return stream is None or len(stream.pieces) == keep or self._policy.restart_streams

    async def _ask_one(
        self,
        link: _Link,
        request_for: Callable[[Model], Awaitable[ModelRequest]],
        stream: AnswerStream | None,
        retries: int,
        replanned: bool = False,
    ) -> Answer:
        request, lease = await request_for(link.model), Lease(stream)
        answer = Answer(request)
        ask: _Ask = functools.partial(self._call, link, answer, lease, retries)
        if self._layers:
            ask = self._through_middleware(link, answer, ask)
            request = attrs.evolve(request, deltas=lease) if stream else request
        try:
            answer.choose(await ask(request))
        except ProviderError as error:
            _name(error, link.model)
            if error.adapted != "tool_search" or replanned:
                raise
        else:
            return answer
        finally:
            lease.end()
        return await self._ask_one(link, request_for, stream, retries, replanned=True)  # New tools.

    def _through_middleware(self, link: _Link, answer: Answer, ask: _Ask) -> _Ask:
        for layer in reversed(self._layers):
            leading = RunContext(self._run), link.model
            outer = functools.partial(through, layer, ModelResponse, ask, *leading)
            ask = functools.partial(_noting, answer, outer)
        return ask

    async def as_sent(self, request: ModelRequest) -> ModelRequest:
        """What middleware makes of a request, which is not sent."""

        async def stop(sent: ModelRequest) -> ModelResponse:
            answer.request = sent
            raise _NotSent

        answer = Answer(request)
        with contextlib.suppress(_NotSent):
            await self._through_middleware(self._current, answer, stop)(request)
        return answer.request

    async def _call(
        self,
        link: _Link,
        answer: Answer,
        lease: Lease,
        retries: int,
        request: ModelRequest,
    ) -> ModelResponse:
        target, feed = link.target(), None
        lease.retract(None)  # A failover, or middleware that asks again, splices no answers.
        if request.deltas is not None:
            lease.feeds.append(feed := Feed(request.deltas))
            request = attrs.evolve(request, deltas=feed)
        with ModelCall(self._run, target, request, feed) as call:
            reply, pauses = await self._send(call, link, request, lease, retries), 0
            while reply.finish_reason == "pause" and not reply.tool_calls:
                if (pauses := pauses + 1) > MAX_CONTINUATIONS:
                    raise StepLimitReached(
                        f"The model paused one turn over {MAX_CONTINUATIONS} times."
                    )
                self._run.ledger.check(model_call=True)
                resumed = attrs.evolve(request, messages=(*request.messages, reply.message))
                reply = _joined(reply, await self._send(call, link, resumed, lease, retries))
            call.response = reply
            breaker.succeeded(link.circuit)
        answer.request, answer.target, answer.prefix = request, target, call.prefix
        answer.replies.append((reply, request, target, call.prefix))
        return reply

    async def _send(
        self,
        call: ModelCall,
        link: _Link,
        request: ModelRequest,
        lease: Lease,
        retries: int,
    ) -> ModelResponse:
        keep = len(lease.stream.pieces) if lease.stream else 0
        said = call.feed.pieces if call.feed else []
        said_before = len(said)
        failures = adaptations = 0
        while True:
            since, call.in_flight = time_ns(), True
            try:
                reply = await _complete(link, request)
            except ProviderError as error:
                call.in_flight = False
                if error.billed and (error.billed.input_tokens or error.billed.output_tokens):
                    call.bill(error.billed)
                wait, attempt = None, failures + adaptations
                if error.adapted not in (None, "tool_search") and adaptations < MAX_ADAPTATIONS:
                    wait, adaptations = 0.0, adaptations + 1
                elif failures < retries and self._is_worth_retrying(error):
                    wait, failures = self._policy.wait(error, failures), failures + 1
                if wait is None or not (error.adapted or self.can_restart(lease.stream, keep)):
                    raise
                lease.retract(call.feed, keep)
                del said[said_before:]
                call.watched.retried(error, since, attempt, wait)
            else:
                call.bill(reply.usage, reply.model, reply.service_tier)
                call.watched.hosted(reply.message, request.messages)
                return reply
            await asyncio.sleep(wait)
            self._run.ledger.check(model_call=True)

    def _is_worth_retrying(self, error: ProviderError) -> bool:
        return not isinstance(error, ContextOverflow) and self._policy.verdict(error) == "retry"


async def _noting(answer: Answer, layer: _Ask, request: ModelRequest) -> ModelResponse:
    answer.request = request
    return await layer(request)


async def _complete(link: _Link, request: ModelRequest) -> ModelResponse:
    try:
        return await link.model.complete(request)
    except ProviderError as error:
        _name(error, link.model)
        raise
    except ConfigurationError as problem:
        link.problem = problem
        raise
    except network_errors() as error:
        raise _name(ProviderError(str(error), code=network_code(error)), link.model) from error


def _name(error: ProviderError, model: Model) -> ProviderError:
    error.provider = error.provider or model.provider
    error.model = error.model or model.model
    return error


def _all_failed(errors: list[ProviderError]) -> AllModelsFailed:
    fields = ("status", "code", "request_id", "provider", "model", "headers", "body")
    last = {name: getattr(errors[-1], name) for name in fields}
    return AllModelsFailed(f"All {len(errors)} models failed:", errors=errors, **last)


def _joined(paused: ModelResponse, rest: ModelResponse) -> ModelResponse:
    message = attrs.evolve(rest.message, parts=paused.message.parts + rest.message.parts)
    adapted = tuple(dict.fromkeys(paused.adapted + rest.adapted))
    return attrs.evolve(rest, message=message, usage=paused.usage + rest.usage, adapted=adapted)
