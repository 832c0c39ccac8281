"""What a file's bytes say about it. Its label is often wrong, and APIs go by the bytes."""

import codecs
import contextlib
import re
import struct

_SIGNATURES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "image/bmp": rb"BM....\0\0\0\0",
    "image/tiff": rb"II\*\0|MM\0\*",
    "image/heic": rb"....ftyphe[iv][cxms]",
    "image/heif": rb"....ftypm[is]f1",
    "image/avif": rb"....ftypavi[fs]",
    "application/pdf": rb"(?:\xef\xbb\xbf)?\s*%PDF",
}
_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


def media_type_of(data: bytes) -> str | None:
    """The type of an image or a PDF, or None for anything else."""
    matches = (kind for kind, start in _SIGNATURES.items() if re.match(start, data, re.DOTALL))
    return next(matches, None)


def text_of(data: bytes) -> str | None:
    """The text, if the bytes are UTF-8 text."""
    try:
        return None if b"\0" in data else data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return None


def decoded(data: bytes, media_type: str) -> str:
    """A text file's text, in its stated charset, in Unicode, or else as Excel saves it."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    for charset in (*re.findall(r'charset="?([\w-]+)', media_type), "utf-8"):
        with contextlib.suppress(LookupError, UnicodeError):
            return data.decode(charset).removeprefix("\ufeff")
    return data.decode("cp1252", "replace")


def longest_side(data: bytes) -> int:
    """The width or height in pixels of a PNG, JPEG, GIF or WebP, or 0 if that cannot be read."""
    try:
        match media_type_of(data), data[12:16]:
            case "image/png", b"IHDR":
                sides = struct.unpack_from(">II", data, 16)
            case "image/gif", _:
                sides = struct.unpack_from("<HH", data, 6)
            case "image/jpeg", _:
                at = 2
                while data[at] == 0xFF and data[at + 1] not in _JPEG_FRAMES:
                    at += 2 + int.from_bytes(data[at + 2 : at + 4])  # To the next segment.
                sides = struct.unpack_from(">HH", data, at + 5) if data[at] == 0xFF else ()
            case "image/webp", b"VP8 ":
                sides = tuple(side & 0x3FFF for side in struct.unpack_from("<HH", data, 26))
            case "image/webp", b"VP8L":
                bits = int.from_bytes(data[21:25], "little")
                sides = ((bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1)
            case "image/webp", b"VP8X":
                sides = tuple(int.from_bytes(data[at : at + 3], "little") + 1 for at in (24, 27))
            case _:
                sides = ()
    except IndexError, struct.error:
        return 0
    return int(max(sides, default=0))
