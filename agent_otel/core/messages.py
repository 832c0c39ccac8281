"""A conversation, in terms that every provider shares."""

from __future__ import annotations

import mimetypes
import os
import re
from collections.abc import Buffer, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import attrs
import msgspec

from agent_otel.core.errors import ConfigurationError

SEARCH_TOOL = "search_tools"
"""The name under which a model calls the search that the library runs."""

HOSTED_SEARCH = "tool_search"
"""The name of a `HostedCall` that is the provider's own tool search."""


# A part's `native` is the provider's own JSON for it. Only the message's `source` gets it back.


@attrs.frozen
class Text:
    text: str
    native: Any = attrs.field(default=None, kw_only=True, repr=False)


@attrs.frozen
class Reasoning:
    """A model's thinking. `text` is empty when the provider keeps it encrypted."""

    text: str
    native: Any = attrs.field(default=None, kw_only=True, repr=False)


@attrs.frozen
class Attachment:
    """An image, a PDF or a text file: either `data`, or a `url` that the provider fetches."""

    media_type: str
    data: bytes | None = attrs.field(default=None, repr=False)
    url: str | None = None
    name: str | None = None

    def __attrs_post_init__(self) -> None:
        if not (self.is_image or self.is_text or self.media_type == "application/pdf"):
            raise ConfigurationError(
                f"Cannot attach {self.media_type!r}: use an image/* or text/* type, "
                "application/json or application/pdf."
            )
        if (self.data is None) == (self.url is None):
            raise ConfigurationError("An Attachment takes exactly one of data= and url=.")
        if not (self.data is None or isinstance(self.data, Buffer)):
            raise ConfigurationError(
                "An Attachment's data is bytes, not base64 text, a path or an open file."
            )

    @property
    def is_image(self) -> bool:
        return self.media_type.startswith("image/")

    @property
    def is_text(self) -> bool:
        kind = self.media_type.partition(";")[0].strip()
        return kind.startswith("text/") or kind == "application/json"

    @classmethod
    def from_path(cls, path: str | os.PathLike[str]) -> Attachment:
        with open(path, "rb") as file:
            return cls(_media_type(os.fspath(path)), file.read(), name=os.path.basename(path))

    @classmethod
    def from_url(cls, url: str, media_type: str | None = None) -> Attachment:
        return cls(media_type or _media_type(url.partition("?")[0]), url=url)


# Systems have no type for these, or one that does not say that they are text.
_TEXT_FILES = {".csv": "text/csv", ".md": "text/markdown", ".xml": "text/xml"} | dict.fromkeys(
    (".jsonl", ".log", ".toml", ".yaml", ".yml"), "text/plain"
)


def _media_type(name: str) -> str:
    guess, compression = mimetypes.guess_type(name, strict=False)
    if compression:
        raise ConfigurationError(f"Cannot attach {name!r}, which is compressed: unpack it first.")
    known = _TEXT_FILES.get(os.path.splitext(name)[1].lower(), guess)
    if known is None:
        raise ConfigurationError(f"Cannot tell the type of {name!r}: give its media_type.")
    return known


@attrs.frozen
class ToolCall:
    """A call that the model asked for. `malformed` keeps arguments that were no JSON object."""

    id: str
    name: str
    arguments: dict[str, Any] = attrs.Factory(dict)
    malformed: str | None = attrs.field(default=None, kw_only=True)
    native: Any = attrs.field(default=None, kw_only=True, repr=False)


@attrs.frozen
class ToolResult:
    """The answer to a `ToolCall`. `tools_found` is set when the call was a search."""

    call_id: str
    name: str
    content: str
    is_error: bool = False
    attachments: tuple[Attachment, ...] = ()
    tools_found: tuple[str, ...] | None = None


@attrs.frozen
class HostedCall:
    """A tool that the provider ran itself, such as a web search or a tool search."""

    id: str
    name: str
    arguments: dict[str, Any] = attrs.Factory(dict)
    native: Any = attrs.field(default=None, kw_only=True, repr=False)


@attrs.frozen
class HostedResult:
    """The outcome of a `HostedCall`, which may come a reply later. `error` is a code."""

    call_id: str
    error: str | None = None
    tools_found: tuple[str, ...] | None = None
    native: Any = attrs.field(default=None, kw_only=True, repr=False)


@attrs.frozen
class Opaque:
    """An item that means something only to the provider that made it."""

    native: Any = attrs.field(repr=False)


@attrs.frozen
class ApprovalRequest:
    """A call waits for a decision. `origin` names the paused run. No model sees this."""

    call_id: str
    origin: dict[str, str]


@attrs.frozen
class ApprovalDecision:
    """A decision was taken up, so it cannot be used again. No model sees this."""

    call_id: str
    approved: bool
    reason: str | None = None
    arguments: dict[str, Any] | None = None


Part = (
    Text
    | Reasoning
    | Attachment
    | ToolCall
    | ToolResult
    | HostedCall
    | HostedResult
    | Opaque
    | ApprovalRequest
    | ApprovalDecision
)
Role = Literal["user", "assistant", "tool"]
Prompt = str | Sequence[str | Attachment]


if TYPE_CHECKING:

    def _parts(parts: Iterable[Part]) -> tuple[Part, ...]: ...
else:
    _parts = tuple


class Record(msgspec.Struct, frozen=True):
    """A run's bookkeeping. `records.py` has the kinds.

    Records are made at every step, and a struct is far quicker to make than an attrs class.
    """


@attrs.frozen
class Message:
    """One turn. `source` names the endpoint that made it, and so may see its `native` data.

    `records` are what a run noted after this message, so that another can go on from it.
    """

    role: Role
    parts: tuple[Part, ...] = attrs.field(converter=_parts)
    source: str | None = attrs.field(default=None, repr=False)
    records: tuple[Record, ...] = attrs.field(default=(), kw_only=True, repr=False, eq=False)

    @classmethod
    def user(cls, prompt: Prompt) -> Message:
        pieces: Sequence[Any] = prompt if isinstance(prompt, (list, tuple)) else [prompt]
        if not pieces:
            raise ConfigurationError("The prompt is an empty list: give it text, or leave it out.")
        for piece in pieces:
            if not isinstance(piece, (str, Attachment)):
                raise ConfigurationError(
                    "A prompt is a string or a list of strings and Attachments, "
                    f"not {type(piece).__name__}."
                )
        return cls("user", [Text(p) if isinstance(p, str) else p for p in pieces])

    @classmethod
    def assistant(cls, text: str) -> Message:
        return cls("assistant", [Text(text)])

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.parts if type(part) is Text])

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [part for part in self.parts if type(part) is ToolCall]


_NOT_IN_A_NAME = re.compile(r"[^a-zA-Z0-9_-]")


def legal_name(name: str) -> str:
    """The nearest name for a tool that providers accept."""
    return _NOT_IN_A_NAME.sub("_", name)[:64] or "_"


def new_call_id() -> str:
    """An id for a call that came without one."""
    return "call_" + os.urandom(12).hex()


def search_query(arguments: dict[str, Any]) -> str:
    """What a search asked for. Providers and models differ on the argument's name."""
    values = [arguments.get(key) for key in ("query", "queries", "pattern", "paths")]
    flat = [item for v in values for item in (v if isinstance(v, list) else [v])]
    return " ".join(item for item in flat if isinstance(item, str))
