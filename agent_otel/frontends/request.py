"""What is taken from a client: a new prompt and decisions, within limits."""

import base64
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import attrs
import msgspec

from agent_otel.core import codec
from agent_otel.core.messages import Attachment
from agent_otel.frontends.view import STORED, Call
from agent_otel.runtime.approvals import Decision

MAX_BODY_BYTES = 100_000_000
MAX_TEXT_CHARACTERS = 1_000_000
MAX_FILES = 20
MAX_FILE_BYTES = 20_000_000
"""For all the files of one prompt together."""

Body = bytes | str | Mapping[str, Any]
Id = Annotated[str, msgspec.Meta(min_length=1, max_length=200)]
Reason = Annotated[str, msgspec.Meta(max_length=10_000)]

_MEDIA_TYPE = re.compile(r"[\w.+-]+/[\w.+-]+(; ?charset=[\w-]+)?", re.ASCII)
# What browsers say of a file that they have no type for, and of a CSV file on Windows.
_VAGUE_TYPES = ("", "application/octet-stream", "application/vnd.ms-excel")


class BadRequest(ValueError):
    """A client's request cannot be served. Answer 400: the message is fit for the client."""


@attrs.frozen(kw_only=True)
class Screen:
    """What a client says that it shows. It shapes the response, and never reaches the run."""

    call_ids: Sequence[str] = ()
    open_calls: Sequence[Call] = ()
    """The calls with no outcome yet that this response can still change."""
    messages: Sequence[Any] = ()
    run_id: str = ""


@attrs.frozen(kw_only=True)
class ChatRequest:
    """`chat_id` is the client's word: join it to the signed-in user's id before you use it."""

    chat_id: str
    prompt: Sequence[str | Attachment] | None = attrs.field(repr=False)
    decisions: Mapping[str, Decision]
    message_id: str | None
    """The client's id for the prompt, by which a request that comes twice is known."""
    screen: Screen = attrs.field(repr=False)

    def __attrs_post_init__(self) -> None:
        if not self.chat_id.isprintable():
            raise BadRequest("The chat's id has a character that cannot be printed.")
        if (self.message_id or "").startswith(STORED):
            raise cannot_change()
        if self.prompt is None and not self.decisions:
            raise BadRequest("Nothing is new: end with a user's message, or decide an approval.")


def parse[Shape](body: Body, shape: type[Shape]) -> Shape:
    if not isinstance(body, bytes | str):
        return convert(body, shape, "request")
    if len(body) > MAX_BODY_BYTES:
        raise BadRequest(f"The request is larger than {MAX_BODY_BYTES:,} bytes.")
    try:
        data = codec.decode(body)
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"The request is not JSON: {error}") from None
    return convert(data, shape, "request")


def convert[Shape](data: Any, shape: type[Shape], what: str) -> Shape:
    try:
        return msgspec.convert(data, shape)
    except ValueError as error:
        raise BadRequest(f"Malformed {what}: {codec.clean(str(error))[:300]}") from None


def attachment(media_type: str, encoded: str, name: str | None) -> Attachment:
    """A file from its base64."""
    try:
        data = base64.b64decode(encoded, validate=True)
    except ValueError:
        raise BadRequest("A file's data is not base64.") from None
    if not data:
        raise BadRequest("A file is empty.")
    name = name and codec.clean(name[-255:])
    try:
        if media_type in _VAGUE_TYPES and name:
            media_type = Attachment.from_url(name).media_type
        if _MEDIA_TYPE.fullmatch(media_type):
            return Attachment(media_type.lower(), data, name=name)
    except ValueError:  # A type that is not taken, or a name that reads as a broken URL.
        pass
    raise BadRequest(
        f"Cannot take a file of type {media_type[:100]!r}: send an image, a PDF or text."
    )


def cannot_change() -> BadRequest:
    return BadRequest("A stored message cannot be edited or regenerated: send a new one.")


def not_inline() -> BadRequest:
    """A provider would fetch a URL or a file id with the service's rights, on a client's word."""
    return BadRequest("A file must come as base64 data, not as a URL or a provider's file id.")


def prompt_of(pieces: Sequence[str | Attachment]) -> list[str | Attachment]:
    sizes = [len(piece.data or b"") for piece in pieces if isinstance(piece, Attachment)]
    if len(sizes) > MAX_FILES or sum(sizes) > MAX_FILE_BYTES:
        raise BadRequest(f"A message takes {MAX_FILES} files, of {MAX_FILE_BYTES:,} bytes in all.")
    if sum(len(piece) for piece in pieces if isinstance(piece, str)) > MAX_TEXT_CHARACTERS:
        raise BadRequest(f"The message is longer than {MAX_TEXT_CHARACTERS:,} characters.")
    prompt = [piece for piece in pieces if not isinstance(piece, str) or piece.strip()]
    if not prompt:
        raise BadRequest("The message is empty.")
    return prompt
