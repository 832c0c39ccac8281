"""What passes between a caller and a worker, as JSON data: decisions, results and refusals."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from agent_otel.core import codec
from agent_otel.core.codec import Json
from agent_otel.core.errors import AlreadyDecided, ApprovalPending, ConfigurationError
from agent_otel.core.messages import ApprovalDecision, ToolCall
from agent_otel.core.results import RunResult
from agent_otel.runtime.approvals import Decision, as_decision, as_record


def dump_decisions(decisions: Mapping[str, Decision]) -> list[Json]:
    return [attrs.asdict(as_record(call_id, each)) for call_id, each in decisions.items()]


def load_decisions(dumped: Sequence[Json]) -> dict[str, Decision]:
    return {each["call_id"]: as_decision(ApprovalDecision(**each)) for each in dumped}


def dump_result(result: RunResult[Any]) -> Json:
    fields = attrs.asdict(result, recurse=False)
    del fields["_messages"], fields["steps"]
    fields["pending_approvals"] = _dump_calls(result.pending_approvals)
    return dict(codec.decode(codec.encode(fields)))


class Refused(ConfigurationError):
    """A `ConfigurationError` on its way to the caller.

    Celery stores an exception's `args` as the result, and logs its text. So the whole error is in
    `args`, and the text has no content.
    """

    @classmethod
    def carrying(cls, error: ConfigurationError) -> Refused:
        kind = type(error).__name__
        calls = error.pending_approvals if isinstance(error, ApprovalPending) else []
        # An error that has a cause quotes it, and that may be about a tool's arguments.
        summary = kind if error.__cause__ else f"{kind}: {error}"
        return cls(summary, kind, str(error), _dump_calls(calls))

    def original(self) -> ConfigurationError:
        _summary, kind, message, calls = self.args
        if kind == ApprovalPending.__name__:
            return ApprovalPending(message, pending_approvals=[ToolCall(**call) for call in calls])
        return (AlreadyDecided if kind == AlreadyDecided.__name__ else ConfigurationError)(message)

    def __str__(self) -> str:
        return str(self.args[0])

    def __repr__(self) -> str:
        return f"Refused({str(self)!r})"


def _dump_calls(calls: Sequence[ToolCall]) -> list[Json]:
    return [{"id": call.id, "name": call.name, "arguments": call.arguments} for call in calls]
