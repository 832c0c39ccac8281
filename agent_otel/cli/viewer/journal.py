"""The file of `--save`: OTLP JSON Lines, one line for each batch that was acknowledged."""

import os
from collections.abc import Iterator
from pathlib import Path

from agent_otel.cli import terminal
from agent_otel.cli.viewer import batches
from agent_otel.core import codec
from agent_otel.core.codec import Json
from agent_otel.core.errors import ConfigurationError
from agent_otel.traces.files import without_torn_lines


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        # It holds prompts, so a new file is its owner's alone.
        self._file = open(path, "a+b", 0, opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115

    def close(self) -> None:
        self._file.close()

    def read(self) -> Iterator[Json]:
        """The batches so far. Raises `ConfigurationError` if it is another kind of file."""
        is_json_lines, skipped = False, []
        with open(self.path, "rb") as lines:
            for number, line in enumerate(lines, 1):
                whole, torn = without_torn_lines(line)
                if torn:
                    skipped.append(f"line {number} of {self.path}: it is cut short")
                try:
                    if text := whole.decode("utf-8-sig").strip():
                        yield batches.from_json(text.encode())
                        is_json_lines = True
                except ValueError as error:
                    if not is_json_lines:
                        raise ConfigurationError(
                            f"Cannot add to {self.path}: it is not OTLP JSON Lines in UTF-8. "
                            "Give --save another file."
                        ) from None
                    skipped.append(f"line {number} of {self.path}: {error}")
        for each in skipped:  # Not sooner: each line of an indented file looks torn.
            terminal.warn(f"Skipped {each}.")

    def append(self, request: Json) -> None:
        """Hand a whole line to the system, or raise `OSError` and leave the file as it was."""
        line = codec.encode({"resourceSpans": request["resourceSpans"]}) + b"\n"
        if size := self._file.seek(0, os.SEEK_END):
            self._file.seek(size - 1)
            if self._file.read(1) != b"\n":  # The last line may be torn.
                line = b"\n" + line
        rest = memoryview(line)
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError:
            self._file.truncate(size)
            raise
