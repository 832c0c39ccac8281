"""A model call that a hand-written loop makes itself, with a vendor's SDK."""

from collections.abc import Iterable
from typing import ClassVar, Protocol

import attrs

from agent_otel.core.errors import ConfigurationError
from agent_otel.core.messages import Message, Part
from agent_otel.core.model import ModelRequest
from agent_otel.core.results import ModelResponse
from agent_otel.core.usage import Usage
from agent_otel.runtime.model_call import ModelCall

_NO_REPLY = ModelResponse(Message("assistant", ()))


class SDKReader(Protocol):
    """Reads the messages and replies of vendors' SDKs."""

    def read_request(self, messages: object, instructions: object) -> ModelRequest: ...

    def read_reply(self, reply: object) -> ModelResponse: ...

    def read_parts(self, content: object) -> Iterable[Part]: ...


class OwnCall(ModelCall):
    sdks: ClassVar[SDKReader]
    """Set by `agent_otel.own_loop`, where the public `RunContext` comes from."""

    def record(
        self,
        reply: object = None,
        *,
        usage: Usage | None = None,
        finish_reason: str | None = None,
        text: str | None = None,
        tool_calls: Iterable[object] | None = None,
        response_id: str | None = None,
        response_model: str | None = None,
    ) -> None:
        """Note what the model answered: the SDK's whole reply, or keywords, which override it."""
        if not isinstance(usage, Usage | None):
            raise ConfigurationError(
                f"usage takes a Usage, not {type(usage).__name__}. "
                "Pass the SDK's whole reply instead: chat.record(reply)."
            )
        read = _NO_REPLY if reply is None else self.sdks.read_reply(reply)
        message = read.message
        if text is not None or tool_calls is not None:
            said = self.sdks.read_parts(message.text if text is None else text)
            calls = self.sdks.read_parts(message.tool_calls if tool_calls is None else tool_calls)
            message = Message("assistant", [*said, *calls])
        self.response = attrs.evolve(
            read,
            message=message,
            usage=usage or read.usage,
            finish_reason=finish_reason or read.finish_reason,
            id=response_id or read.id,
            model=response_model or read.model,
        )
