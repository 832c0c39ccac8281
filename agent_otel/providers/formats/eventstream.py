"""AWS's binary event stream, from bytes that may be split anywhere.

botocore has a parser too, but a model with a bearer key must be able to stream without it.
"""

import functools
import struct
import zlib
from collections.abc import Iterator, Mapping

from agent_otel.core.errors import ProviderError

_PRELUDE = struct.Struct(">III")  # The frame's length, its headers' length, and a checksum of both.
_PRELUDE_SIZE = 12
_LENGTHS_SIZE = 8
_CHECKSUM_SIZE = 4
_STRING = 7
# The size of a header's value by its type. Other types begin with their size, in two bytes.
_VALUE_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}


class FrameParser:
    def __init__(self) -> None:
        self.pending = bytearray()
        """Bytes that belong to no whole frame yet."""

    def feed(self, chunk: bytes) -> Iterator[tuple[Mapping[str, str], bytes]]:
        """The headers and the payload of each frame that is now whole."""
        pending = self.pending
        pending += chunk
        while len(pending) >= _PRELUDE_SIZE:
            length, headers_length, checksum = _PRELUDE.unpack_from(pending)
            if len(pending) < length:
                # A damaged length must not be waited for. A whole frame's checksum covers it.
                if zlib.crc32(pending[:_LENGTHS_SIZE]) != checksum:
                    raise _damaged()
                return
            frame = bytes(pending[:length])
            del pending[:length]
            checked = frame[:-_CHECKSUM_SIZE]
            checksum = int.from_bytes(frame[-_CHECKSUM_SIZE:])
            if len(checked) < _PRELUDE_SIZE or zlib.crc32(checked) != checksum:
                raise _damaged()
            payload_at = _PRELUDE_SIZE + headers_length
            yield _string_headers(checked[_PRELUDE_SIZE:payload_at]), checked[payload_at:]


def _damaged() -> ProviderError:
    return ProviderError("A frame of the stream is damaged.", code="corrupt_stream")


@functools.lru_cache(maxsize=8)  # Every delta has the same ones.
def _string_headers(data: bytes) -> Mapping[str, str]:
    headers = {}
    at = 0
    while at < len(data):
        type_at = at + 1 + data[at]
        name, kind = data[at + 1 : type_at], data[type_at]
        at = type_at + 1
        size = _VALUE_SIZES.get(kind)
        if size is None:
            size = int.from_bytes(data[at : at + 2])
            at += 2
        if kind == _STRING:
            headers[name.decode()] = data[at : at + size].decode()
        at += size
    return headers
