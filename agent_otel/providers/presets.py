"""The vendors of Chat Completions, as rows of data."""

import re
from typing import Literal

import attrs


@attrs.frozen
class Preset:
    """A vendor of Chat Completions, and where it departs from the common form."""

    provider: str
    """The value of `gen_ai.provider.name`."""
    url: str = ""
    variables: str = ""
    """The prefix of its `_API_KEY` and `_BASE_URL` variables."""
    url_suffix: str = ""
    """The end of the base URL, which its variable may leave out."""
    needs_key: bool = True
    required: str = "required"
    """The `tool_choice` that forces some call."""
    legal_id: re.Pattern[str] = re.compile(r"[A-Za-z0-9_-]{1,40}")
    stream_options: bool = True
    pdf: Literal["file", "document_url"] = "file"
    reasoning: Literal["effort", "object", "thinking"] = "effort"
    """Which field sets the reasoning effort."""
    user_may_follow_tool: bool = True


PRESETS = {
    "openai-chat": Preset("openai", "https://api.openai.com/v1", "OPENAI"),
    "groq": Preset("groq", "https://api.groq.com/openai/v1", "GROQ", url_suffix="/openai/v1"),
    "deepseek": Preset("deepseek", "https://api.deepseek.com", "DEEPSEEK", reasoning="thinking"),
    "mistral": Preset(
        "mistral",
        "https://api.mistral.ai/v1",
        "MISTRAL",
        url_suffix="/v1",
        required="any",
        legal_id=re.compile(r"[A-Za-z0-9]{9}"),
        stream_options=False,
        pdf="document_url",
        user_may_follow_tool=False,
    ),
    "openrouter": Preset(
        "openrouter", "https://openrouter.ai/api/v1", "OPENROUTER", reasoning="object"
    ),
    "xai": Preset("x_ai", "https://api.x.ai/v1", "XAI"),
    "ollama": Preset(
        "ollama", "http://localhost:11434/v1", "OLLAMA", url_suffix="/v1", needs_key=False
    ),
}
