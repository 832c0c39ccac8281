"""Typed output: the schema that a model is given, and the reading of its answer."""

import re
import typing
from typing import Annotated, Any

from agent_otel.core import codec
from agent_otel.core.errors import ConfigurationError
from agent_otel.core.messages import legal_name
from agent_otel.schema import shapes

_WRAPPER = "value"
_FENCE = re.compile(r"^[ \t]*```[ \t]*(?:json)?", re.IGNORECASE | re.MULTILINE)
_THOUGHT_START = re.compile(r"<(think|thinking|thought|reasoning)>|\[THINK\]")
_THOUGHT_END = re.compile(r"</(think|thinking|thought|reasoning)>|\[/THINK\]")


class OutputSchema:
    """An `output_type`, as providers need it.

    `schema` has an object at its root, so any other type is wrapped in one.
    """

    def __init__(self, output_type: Any) -> None:
        try:
            if isinstance(output_type, (str, dict, list, tuple)):
                raise TypeError("it is a value, not a type")
            shape = shapes.shape_of(output_type)
            self._wrapped = shape.schema.get("type") != "object"
            if self._wrapped:
                shape = shapes.shape_of({_WRAPPER: output_type})
        except TypeError as error:
            raise ConfigurationError(
                f"output_type {output_type!r} has no JSON Schema ({error}). Use a dataclass, attrs "
                "class, TypedDict, pydantic model or enum defined at module level, or a list of "
                "one."
            ) from error
        self.schema, self._convert = shape.schema, shape.convert
        self.name = legal_name(_name(output_type))

    def parse(self, text: str) -> Any:
        """The answer as an instance, or a `ValueError` that tells the model what to repair."""
        try:
            value = self._read(text.strip())
            if not self._wrapped:
                return self._convert(value)
            if not (isinstance(value, dict) and value.keys() == {_WRAPPER}):
                value = {_WRAPPER: value}
            return self._convert(value)[_WRAPPER]
        except RecursionError:
            raise ValueError("The JSON is nested too deeply") from None

    def partial(self, text: str) -> Any:
        """The JSON data that the start of an answer holds so far, or None."""
        import jiter

        data = text[max(text.find("{"), 0) :].encode(errors="ignore").rstrip(b"`\n")
        try:
            value = jiter.from_json(data, partial_mode="trailing-strings")
        except ValueError:
            return None
        return value.get(_WRAPPER) if self._wrapped and isinstance(value, dict) else value

    def _read(self, text: str) -> Any:
        try:
            return codec.decode(text)
        except ValueError as error:
            problem = error
        # A model that thinks aloud may write drafts. Some templates leave the opening tag out.
        if not _FENCE.match(text) and (end := _THOUGHT_END.search(text)):
            return self._read(text[end.end() :].strip())
        if _THOUGHT_START.match(text):
            raise ValueError("The thinking was never closed, so there is no answer")
        if fence := _FENCE.search(text):
            try:
                return codec.decode(text[fence.end() :].rpartition("```")[0])
            except ValueError as error:
                problem = error
        if self._wrapped and text in self.schema["properties"][_WRAPPER].get("enum", ()):
            return text
        raise ValueError(f"The answer is not valid JSON: {problem}")


def _name(hint: Any) -> str:
    if typing.get_origin(hint) is Annotated:
        return _name(hint.__origin__)
    inner = [_name(part) for part in typing.get_args(hint) if isinstance(part, type)]
    return "_".join([getattr(hint, "__name__", "output"), *inner])
