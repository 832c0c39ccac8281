"""Fits a history's files to what one API takes. A file that it would refuse becomes text."""

import base64
import contextlib
import math
import re
from collections import deque
from urllib.parse import unquote_to_bytes

import attrs

from agent_otel.core import media
from agent_otel.core.errors import ConfigurationError
from agent_otel.core.messages import Attachment, Text

_PDF = "application/pdf"
_WEB = ("http://", "https://")
_BASE64_URL = rb"data:[^,]*;base64,"
_SHORTEST_SIGNATURE = 8
_MANY_IMAGES = 20


@attrs.frozen(kw_only=True)
class FileLimits:
    """The files that an API takes. Sizes are in bytes, before base64."""

    image_types: tuple[str, ...] = ("png", "jpeg", "gif", "webp")
    pdfs: bool = True
    image_urls: tuple[str, ...] = _WEB
    """How the URLs that it fetches start."""
    pdf_urls: tuple[str, ...] = _WEB
    text_urls: tuple[str, ...] = ()
    image_bytes: float = math.inf
    pdf_bytes: float = math.inf
    image_side: float = math.inf
    """The most pixels of width or height."""
    side_among_many: float = math.inf
    """The same, in a request with more than 20 images."""
    image_count: float = math.inf
    pdf_count: float = math.inf
    total_bytes: float = math.inf


# From each vendor's guide to vision or its API reference. Base64 makes a file a third larger, and
# where a model is served in several places, the lowest limit stands.
OPENAI = FileLimits(text_urls=_WEB, image_count=500, total_bytes=36e6)
CHAT = attrs.evolve(OPENAI, pdf_urls=(), text_urls=())
CLAUDE = FileLimits(
    image_bytes=3.9e6, image_side=8000, side_among_many=2000, image_count=100, total_bytes=22e6
)
BEDROCK = FileLimits(
    image_urls=("s3://",),
    pdf_urls=("s3://",),
    image_bytes=3.75e6,
    pdf_bytes=4.5e6,
    image_side=8000,
    image_count=20,
    pdf_count=5,
)
GEMINI = FileLimits(
    image_types=("png", "jpeg", "gif", "webp", "heic", "heif", "bmp", "tiff"),
    image_urls=(*_WEB, "gs://"),
    pdf_urls=(*_WEB, "gs://"),
    text_urls=(*_WEB, "gs://"),
    total_bytes=70e6,
)
BY_VENDOR = {
    "deepseek": FileLimits(image_types=(), pdfs=False),
    "groq": FileLimits(pdfs=False, image_count=5, total_bytes=2.9e6),
    "mistral": FileLimits(image_count=8),
    "ollama": FileLimits(pdfs=False, image_urls=()),
    "openrouter": attrs.evolve(CHAT, pdf_urls=_WEB),
}
"""Vendors of Chat Completions, under their `gen_ai.provider.name`."""


@attrs.frozen
class _Sent:
    is_image: bool
    size: int
    side: int


class Attachments:
    """Takes a history's files in order.

    A request holds only so many. `too_old` counts those at the start that must give way. When it
    passes `left_out`, go through the history again with that many left out.
    """

    def __init__(self, limits: FileLimits, left_out: int = 0) -> None:
        self._limits = limits
        self._recent: deque[_Sent] = deque()
        self.left_out = left_out
        self.too_old = 0

    def fit(self, given: Attachment) -> Attachment | Text:
        file = _as_it_is(given)
        if file.data is not None and not _is_media(file):
            return _as_text(file, media.decoded(bytes(file.data), file.media_type))
        if reason := self._objection(file):
            data = file.data or b""
            text = not media.media_type_of(data) and media.text_of(data)  # An SVG, an error page.
            return _as_text(file, text) if text else _left_out(file, reason)
        if self._count(file) < self.left_out:
            return _left_out(file, "newer files have taken its place")
        return file

    def fit_prompt(self, given: Attachment) -> Attachment | Text:
        """A file of the newest prompt is never left out: the caller can still put it right."""
        file = _as_it_is(given)
        if file.data is not None and not _is_media(file):
            return self.fit(file)
        if file.is_image and self._limits.image_types and not self._reads(file):
            raise ConfigurationError(
                f"This model cannot read {file.media_type}: convert it to PNG, JPEG or WebP."
            )
        if file.url is not None and not self._fetches(file):
            raise ConfigurationError(
                f"This model cannot fetch the {file.media_type} file from its URL: download it "
                "and pass it as data=, or attach its bytes with Attachment.from_path."
            )
        self._count(file)
        return file

    def _fetches(self, file: Attachment) -> bool:
        limits = self._limits
        documents = limits.pdf_urls if file.media_type == _PDF else limits.text_urls
        return (file.url or "").startswith(limits.image_urls if file.is_image else documents)

    def _reads(self, image: Attachment) -> bool:
        return image.media_type.removeprefix("image/") in self._limits.image_types

    def _objection(self, file: Attachment) -> str | None:
        limits, is_image = self._limits, file.is_image
        if not (self._reads(file) if is_image else limits.pdfs):
            return "this model cannot read that type"
        if file.data is None:
            return None if self._fetches(file) else "this model cannot fetch it"
        if not file.data:
            return "it is empty"
        if len(file.data) >= _SHORTEST_SIGNATURE and not media.media_type_of(file.data):
            return "it is damaged"
        most = min(limits.image_bytes if is_image else limits.pdf_bytes, limits.total_bytes)
        if len(file.data) > most:
            return f"it is larger than {most / 1e6:.3g} MB"
        if media.longest_side(file.data) > limits.image_side:
            return f"it is wider or higher than {limits.image_side} pixels"
        return None

    def _count(self, file: Attachment) -> int:
        """Count a file towards the request's limits, and give its place among those counted."""
        place, data = self.too_old + len(self._recent), file.data or b""
        self._recent.append(_Sent(file.is_image, len(data), media.longest_side(data)))
        if self._fullness() > 1:
            # Half go at once, so that a prompt cache holds until the next time.
            while len(self._recent) > 1 and self._fullness() > 0.5:
                self._recent.popleft()
                self.too_old += 1
        return place

    def _fullness(self) -> float:
        limits, recent = self._limits, self._recent
        images = sum(sent.is_image for sent in recent)
        has_large = any(sent.side > limits.side_among_many for sent in recent)
        return max(
            images / (_MANY_IMAGES if has_large else limits.image_count),
            (len(recent) - images) / limits.pdf_count,
            sum(sent.size for sent in recent) / limits.total_bytes,
        )


def _is_media(file: Attachment) -> bool:
    return file.is_image or file.media_type == _PDF


def _as_it_is(file: Attachment) -> Attachment:
    """An image or a PDF under its true type, and as bytes if it came encoded."""
    if file.data is not None and not _is_media(file):
        return file
    if file.data is None and not (file.url or "").startswith("data:"):
        kind = file.media_type.partition(";")[0].strip().lower().replace("/jpg", "/jpeg")
        return attrs.evolve(file, media_type=kind)
    data = bytes(file.data) if file.data is not None else (file.url or "").encode()
    if file.data is None and not re.match(_BASE64_URL, data):
        data = unquote_to_bytes(data.partition(b",")[2])
    elif not media.media_type_of(data):
        with contextlib.suppress(ValueError):
            decoded = base64.b64decode(data.rpartition(b";base64,")[2])
            if media.media_type_of(decoded) or re.match(_BASE64_URL, data):
                data = decoded
    return attrs.evolve(
        file, media_type=media.media_type_of(data) or file.media_type, data=data, url=None
    )


def _label(file: Attachment) -> str:
    return " ".join(filter(None, ["The file", file.name or file.url, f"({file.media_type})"]))


def _as_text(file: Attachment, text: str) -> Text:
    return Text(f"[{_label(file)} holds this text.]\n<file>\n{text}\n</file>")


def _left_out(file: Attachment, reason: str) -> Text:
    return Text(f"[{_label(file)} is not shown: {reason}.]")
