"""Unpacks a compressed body a piece at a time. httpx would unpack each chunk whole, to any size."""

import zlib
from collections.abc import AsyncIterable, AsyncIterator

from agent_otel.core.errors import ProviderError

ACCEPTED = "gzip"

_PIECE = 2**16
_MAX_LAYERS = 2  # A proxy may compress what was compressed already.
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


def unpacked(chunks: AsyncIterable[bytes], content_encoding: str | None) -> AsyncIterable[bytes]:
    """A label that names no compression is ignored, as servers put charsets there."""
    if not content_encoding:
        return chunks
    labels = [label.strip() for label in content_encoding.lower().split(",")]
    layers = sum(label in ("gzip", "x-gzip", "deflate") for label in labels)
    if layers > _MAX_LAYERS or "br" in labels or "zstd" in labels:
        raise ProviderError(
            f"The reply is compressed as {content_encoding!r}, and only "
            f"{ACCEPTED} is read: leave the accept-encoding header as it is.",
            code="invalid_response",
        )
    for _ in range(layers):
        chunks = _inflated(chunks)
    return chunks


async def _inflated(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    async for chunk in chunks:
        more = bool(chunk)
        while more:
            try:
                piece = inflater.decompress(chunk, _PIECE)
            except zlib.error as error:
                raise ConnectionError(f"its compressed body is damaged ({error})") from None
            yield piece
            chunk = inflater.unconsumed_tail
            if inflater.eof:  # Another gzip member may follow, or padding.
                chunk = inflater.unused_data.lstrip(b"\0\r\n")
                inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
            more = bool(chunk) or len(piece) == _PIECE
