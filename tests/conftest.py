import gc
import os

import pytest

from agent_otel.runtime import breaker

pytest_plugins = ["pytester"]

_AMBIENT = ("OTEL_", "AWS_", "AZURE_OPENAI_", "OPENAI_", "ANTHROPIC_", "GOOGLE_", "GEMINI_")


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """Walking all that earlier modules left takes most of a second, and trips tests' timeouts."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def isolated(monkeypatch):
    """No test sees the developer's keys, collector or proxy, or another test's outage."""
    for name in list(os.environ):
        if name.startswith(_AMBIENT) or name.upper().endswith(("_API_KEY", "_PROXY")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    breaker.reset()
