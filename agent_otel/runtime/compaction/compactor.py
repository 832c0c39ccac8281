"""Decides when a run's view is compacted and how far, and asks for the summary."""

import functools

import msgspec

from agent_otel.core import codec
from agent_otel.core.errors import ContextOverflow
from agent_otel.core.messages import Message
from agent_otel.core.model import Model, ModelRequest, Settings, info_of
from agent_otel.core.records import Compacted
from agent_otel.core.results import ModelResponse
from agent_otel.runtime.chain import Chain
from agent_otel.runtime.compaction import stubs, summaries
from agent_otel.runtime.compaction.layout import Layout
from agent_otel.runtime.compaction.stubs import size
from agent_otel.runtime.config import AgentConfig
from agent_otel.runtime.plan import Planner
from agent_otel.runtime.run import Run
from agent_otel.runtime.state import checksum
from agent_otel.runtime.watch.spans import CompactSpan

BYTES_PER_TOKEN = 4
MAX_OVERFLOWS = 5
"""How often one step is tried again, each time with a bigger bite."""
MAX_SUMMARY_REQUESTS = 8
"""For one compaction. What these cannot read, from the middle of the old turns, is left out."""
_WINDOW_STEP = 256  # Servers round the size of their window to this.
_SHORTEST_REPLY_LIMIT = 1000  # No server's own limit on a reply is lower.


class _Measure(msgspec.Struct, frozen=True):
    """A request's size. `fixed` bytes cannot shrink: the instructions, the tools and the task."""

    tokens: int
    fixed: int
    rest: int

    @property
    def bytes_per_token(self) -> float:
        return (self.fixed + self.rest) / max(self.tokens, 1)


class _Fitted(msgspec.Struct, frozen=True):
    """What the last compaction left, and the limit that it was made for."""

    view: tuple[Message, ...] = ()
    limit: int = 0


class Compactor:
    def __init__(self, config: AgentConfig, run: Run, planner: Planner, chain: Chain) -> None:
        self._config = config
        self._run = run
        self._planner = planner
        self._chain = chain
        compacted = run.state.compacted
        self._windows = dict(compacted.windows) if compacted else {}
        self._fitted = _Fitted()

    async def before(self, model: Model) -> None:
        """Compact if the next request would be nearly as large as `model` is known to take."""
        if self._config.compaction is None or (limit := self._limit(model)) is None:
            return
        if (tokens := self._reported_tokens()) is not None and tokens <= limit:
            return
        if self._fitted.view is self._run.state.view() and self._fitted.limit <= limit:
            return
        measure = self._measure(model)
        # Small bites would cost the cache at every step, when little but the task is left.
        if measure.tokens > limit and measure.rest > limit * measure.bytes_per_token / 4:
            await self._compact(model, measure, limit)

    async def after(self, overflow: ContextOverflow, count: int) -> bool:
        """Compact after a step's `count`th refusal. False if nothing more can be done."""
        if self._config.compaction is None or count > MAX_OVERFLOWS:
            return False
        model = self._chain.model
        measure = self._measure(model)
        if window := overflow.window:
            self._windows[_name(model)] = window
            if measure.fixed > 2 * window * BYTES_PER_TOKEN:
                return False
            measure = msgspec.structs.replace(measure, tokens=max(measure.tokens, window))
        for halvings in range(count - bool(window), MAX_OVERFLOWS + 1):
            guess = measure.tokens * 3 // 2 >> halvings  # Three quarters, and then by halves.
            if await self._compact(model, measure, min(self._limit(model) or guess, guess)):
                return True
        return False

    async def after_cut(self, response: ModelResponse) -> bool:
        """Compact if a reply was cut short because its prompt left it no room in the window.

        A server that does so refuses nothing, and only its counts show the size of its window.
        """
        model, usage = self._chain.model, response.usage
        read, wrote = usage.input_tokens or 0, usage.output_tokens or 0
        if self._config.compaction is None or not read:
            return False
        total = read + wrote
        window = self._window(model) or round(total / _WINDOW_STEP) * _WINDOW_STEP
        allowed = self._config.settings.max_tokens or _SHORTEST_REPLY_LIMIT
        if abs(total - window) > 2 or wrote >= min(allowed, window // 2):
            return False
        self._windows[_name(model)] = window
        measure = msgspec.structs.replace(self._measure(model), tokens=read)
        return await self._compact(model, measure, min(self._limit(model) or read, read))

    def _window(self, model: Model) -> int | None:
        stated = self._windows.get(_name(model)) if self._windows else None
        return stated or info_of(model).context_window

    def _limit(self, model: Model) -> int | None:
        """The most tokens that a request should have, which leaves room for the answer."""
        own = self._config.compaction.max_tokens if self._config.compaction else None
        if not (window := self._window(model)):
            return own
        answer = min(max(self._config.settings.max_tokens or 0, window // 8), window // 2)
        return min(window - answer, own or window)

    def _reported_tokens(self) -> int | None:
        """The provider's count for the last request, and an estimate of what has come since."""
        state = self._run.journal.state
        if not (state.usage_is_current and (last := state.answered) and last.prefix):
            return None
        counted = last.response.usage.input_tokens
        return counted and counted + size(state.view()[last.prefix.length :]) // BYTES_PER_TOKEN

    def _measure(self, model: Model) -> _Measure:
        tools, state = self._planner.tools(model), self._run.state
        if _Measure not in tools.cache:
            listed = [(t.name, t.description, t.parameters) for t in tools.loaded]
            tools.cache[_Measure] = len(codec.encode(listed))
        prompt = size([state.task]) if state.task else 0
        rest = size(state.view()) - prompt
        fixed = tools.cache[_Measure] + stubs.length(self._planner.instructions or "") + prompt
        estimate = (fixed + rest) // BYTES_PER_TOKEN
        # A count may add up several requests, as when a provider ran searches, so it is bounded.
        return _Measure(min(self._reported_tokens() or estimate, 3 * estimate), fixed, rest)

    async def _compact(self, model: Model, measure: _Measure, limit: int) -> bool:
        """Bring the view to about a third of `limit`, so that the cache holds for a long while."""
        state = self._run.state
        whole = int(limit * measure.bytes_per_token)
        layout = Layout.of(state.view(), state.task, max(whole - measure.fixed, whole // 4))
        messages = layout.with_stubs()
        if not layout.to_summarise and size(messages) > 0.95 * size(state.view()):
            return False

        with CompactSpan(
            self._run.watcher, state.view(), measure.tokens, self._window(model)
        ) as span:
            if layout.to_summarise:
                summary = await self._summary(model, layout, whole // 2)
                messages = layout.with_summary(summary, self._planner.toolbox.deferred)
            shed = size(state.view()) - size(messages)
            span.tokens_after = measure.tokens - int(shed / measure.bytes_per_token)
            earlier = state.compacted.earlier_ids.split() if state.compacted else []
            ids = dict.fromkeys([*earlier, *map(checksum, [*state.runs, *state.decisions])])
            self._run.journal.add(Compacted(messages, " ".join(ids), dict(self._windows)))
        self._fitted = _Fitted(state.view(), limit)
        return True

    async def _summary(self, model: Model, layout: Layout, piece: int) -> str:
        """Summarise the old turns, `piece` bytes of them at a time."""
        config, room = self._config, layout.summary_room
        models = [*filter(None, [config.summarizer]), model]
        chain = Chain(config, [*models, *(m for m in config.models if m is not model)], self._run)
        await chain.check_prices()
        if config.summarizer and (window := self._window(config.summarizer)):
            piece = window * BYTES_PER_TOKEN // 2
        words = min(room // 8, 1500)
        instructions = summaries.INSTRUCTIONS.format(words=words)
        # A small server may need the agent's limit on a reply, but a summary needs its room.
        most = config.settings.max_tokens
        settings = Settings(max_tokens=most and max(most, 2 * words))
        text = turns = summaries.as_text(layout.to_summarise)
        summary = ""
        piece = max(piece * len(text) // max(stubs.length(text), 1), stubs.STUB)
        for requests_left in range(MAX_SUMMARY_REQUESTS, 0, -1):
            if len(text) > piece * requests_left:
                text = stubs.cut(text, piece * requests_left)
            asked = summaries.question(layout.task, summary, text[:piece], piece // 4)
            request = ModelRequest((asked,), instructions, settings=settings)
            try:
                said = (await chain.ask(functools.partial(_always, request), None)).response
            except ContextOverflow:
                piece, summary = min(piece, len(text)) // 3, stubs.cut(summary, piece // 6)
                continue
            if said.text.strip() and said.finish_reason != "content_filter":
                summary = stubs.cut(said.text.strip(), room)
            if not (text := text[piece:]):
                break
        return summary or stubs.cut(turns, room)


async def _always(request: ModelRequest, _: Model) -> ModelRequest:
    return request


def _name(model: Model) -> str:
    return f"{model.provider}:{model.model}"
