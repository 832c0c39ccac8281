"""Where a request body departs from the types that its vendor's SDK declares."""

import collections.abc
import functools
import json
import types
import typing
from typing import Any, Literal

import botocore.session
import botocore.validate
import pydantic
import typing_extensions
from anthropic.types import message_create_params
from anthropic.types.beta import message_create_params as beta_message_create_params
from google.genai import types as genai
from openai.types.chat import completion_create_params
from openai.types.responses import response_create_params

_WRAPPERS = (typing.Required, typing.NotRequired, typing.Annotated)
_LISTS = (list, collections.abc.Iterable, collections.abc.Sequence)


@functools.cache
def _fields(kind):
    return typing.get_type_hints(kind, include_extras=True)


def departures(value, kind, path="body"):
    """The SDKs only declare their `TypedDict`s. This enforces them, and refuses unknown keys."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind in (Any, object):
        return []
    if isinstance(kind, typing_extensions.TypeAliasType):
        return departures(value, kind.__value__, path)
    if origin in _WRAPPERS:
        return departures(value, arguments[0], path)
    if origin in (typing.Union, types.UnionType):
        return _nearest(value, arguments, path)
    if origin is Literal:
        return [] if value in arguments else [f"{path} is not one of {arguments}"]
    if origin in _LISTS and isinstance(value, list):
        found = (departures(v, arguments[0], f"{path}.{at}") for at, v in enumerate(value))
        return [fault for faults in found for fault in faults]
    if origin is dict and isinstance(value, dict):
        found = (departures(v, arguments[1], f"{path}.{key}") for key, v in value.items())
        return [fault for faults in found for fault in faults]
    if typing_extensions.is_typeddict(kind) and isinstance(value, dict):
        return list(_in_object(value, _fields(kind), path))
    fits = type(value) is kind or (kind is float and type(value) is int)
    return [] if fits else [f"{path} is not a {kind}"]


def _in_object(value, fields, path):
    for key, kind in fields.items():
        if key in value:
            yield from departures(value[key], kind, f"{path}.{key}")
        elif typing.get_origin(kind) is typing.Required:
            yield f"{path}.{key} is missing"
    yield from (f"{path}.{key} is unknown" for key in value if key not in fields)


def _nearest(value, members, path):
    """Nothing if a member of a union fits. Else the faults of the one most likely meant."""
    tried = []
    for member in members:
        if not (faults := departures(value, member, path)):
            return []
        tried.append(faults)
    other_kind = (f"{path} is not", f"{path}.type is not", f"{path}.role is not")
    return min(
        tried, key=lambda faults: (any(f.startswith(other_kind) for f in faults), len(faults))
    )


def responses(body):
    kind = response_create_params.ResponseCreateParamsStreaming
    return departures(body | {"stream": True}, kind)


def chat(body):
    kind = completion_create_params.CompletionCreateParamsStreaming
    return departures(body | {"stream": True}, kind)


def messages(body, beta=False):
    # The SDK speaks a version with no temperature. The version that we ask for has it.
    body = {"model": "", **_without(body, ("temperature", "anthropic_version")), "stream": True}
    module = beta_message_create_params if beta else message_create_params
    return departures(body, module.MessageCreateParamsStreaming)


class _GenerateContent(pydantic.BaseModel, extra="forbid"):
    contents: list[genai.Content]
    systemInstruction: genai.Content | None = None
    tools: list[genai.Tool] | None = None
    toolConfig: genai.ToolConfig | None = None
    generationConfig: genai.GenerationConfig | None = None


def generate_content(body):
    """The SDK warns of an unknown enum value, which the tests' settings make an error."""
    try:
        _GenerateContent.model_validate_json(json.dumps(body))
    except pydantic.ValidationError as error:
        return [f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()]
    return []


@functools.cache
def _converse_shape():
    service = botocore.session.Session().get_service_model("bedrock-runtime")
    return service.operation_model("Converse").input_shape


class _Validator(botocore.validate.ParamValidator):
    """botocore leaves enums to the service."""

    def _validate_string(self, param, shape, errors, name):
        super()._validate_string(param, shape, errors, name)
        if shape.enum and param not in shape.enum:
            errors.report(name, "invalid type", param=param, valid_types=shape.enum)


def converse(body, claude=False):
    report = _Validator().validate(body | {"modelId": "m"}, _converse_shape())
    faults = report.generate_report().splitlines()
    if claude:  # Bedrock passes these on to the Messages API.
        extra = dict(body.get("additionalModelRequestFields", {}))
        beta = bool(extra.pop("anthropic_beta", None))
        faults += messages({"max_tokens": 1, "messages": [], **extra}, beta)
    return faults


# Fields that other vendors add to Chat Completions, and OpenAI's SDK knows nothing of.
_VENDORS_FIELDS = {
    "deepseek": {"thinking"},
    "groq": {"reasoning"},
    "openrouter": {"reasoning", "reasoning_details", "cache_control"},
}


def _without(item, keys):
    return {key: value for key, value in item.items() if key not in keys}


def check(target, request):
    match target.format:
        case "openai":
            return responses(json.loads(request.content))
        case "chat" if target.options["provider"] == "mistral":
            return []  # Its choices and documents have shapes that OpenAI's SDK lacks.
        case "chat":
            # The fake reasons in `reasoning_content`, which goes back as it came.
            theirs = {"reasoning_content", *_VENDORS_FIELDS.get(target.options["provider"], ())}
            return chat(json.loads(request.content, object_hook=lambda o: _without(o, theirs)))
        case "anthropic":
            return messages(json.loads(request.content), "anthropic-beta" in request.headers)
        case "gemini":
            return generate_content(json.loads(request.content))
        case "bedrock":
            return converse(json.loads(request.content), "claude" in target.family)
