"""Pages that run the real npm clients. `.ci/run` shows how to install them."""

import contextlib
import json
import os
import subprocess
import uuid
from pathlib import Path

import pytest

PACKAGES = os.environ.get("AGENT_OTEL_TEST_NPM")
needs_npm = pytest.mark.skipif(not PACKAGES, reason="set AGENT_OTEL_TEST_NPM")
_STATES = {
    "input-available": "running",
    "approval-requested": "waiting",
    "output-available": "done",
    "output-error": "failed",
    "output-denied": "denied",
}


@contextlib.contextmanager
def node():
    script = Path(__file__).with_name("clients.mjs").read_text()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    command = ["node", "--input-type=module", "--eval", script]
    with subprocess.Popen(command, cwd=PACKAGES, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


class Page:
    """One chat in one tab. `lines` is what it shows, in the same words for either protocol."""

    def __init__(self, process, client, base, tenant="acme", chat=None):
        self._process, self._client, self._base = process, client, base
        self._name = uuid.uuid4().hex
        self.chat = chat or uuid.uuid4().hex
        self.tenant = tenant
        self.headers = {"authorization": f"Bearer {tenant}-token"}
        url = f"{base}/{'ag-ui' if client == 'ag-ui' else 'vercel'}/chats"
        where = {"url": url, "chat": self.chat, "headers": self.headers}
        self.do("open", {"client": client, "load": bool(chat), **where})

    def reloaded(self, tenant=None):
        return Page(self._process, self._client, self._base, tenant or self.tenant, self.chat)

    def do(self, action, *args, stop_at=""):
        command = {"page": self._name, "action": action, "args": args, "stopAt": stop_at or None}
        print(json.dumps(command), file=self._process.stdin, flush=True)
        held = json.loads(self._process.stdout.readline())
        assert "crash" not in held, held["crash"]
        assert stop_at or not held["warnings"], held["warnings"]
        self.seen, self.error, self.metadata = held["seen"], held.get("error"), held.get("metadata")
        self.messages = held["messages"]
        self.lines = list(_ag_ui_lines(held) if self._client == "ag-ui" else _vercel_lines(held))
        return self.lines


def _call_line(name, arguments, state, output):
    if isinstance(output, dict):
        output = json.dumps(output, separators=(",", ":"))
    said = f" {output}" if output and state in ("done", "failed") else ""
    return f"{name}({json.dumps(arguments) if arguments else ''}) {state}{said}"


def _vercel_lines(held):
    for message in held["messages"]:
        for part in message["parts"]:
            if part.get("text") == "":
                continue
            if part["type"] == "text":
                yield f"{message['role']}: {part['text']}"
            elif part["type"] == "reasoning":
                yield f"reasoning: {part['text']}"
            elif part["type"] == "file":
                yield f"file: {part['filename']}"
            elif "toolCallId" in part:
                state = _STATES.get(part["state"], "running")
                state = "running" if part.get("preliminary") else state
                output = part.get("output") or part.get("errorText")
                yield _call_line(part["type"].removeprefix("tool-"), part["input"], state, output)


def _ag_ui_lines(held):
    results = {m["toolCallId"]: m for m in held["messages"] if m["role"] == "tool"}
    waiting = {interrupt["toolCallId"] for interrupt in held["interrupts"]}
    for message in held["messages"]:
        content = message.get("content")
        if content and message["role"] not in ("tool", "activity"):
            for part in [{"text": content}] if isinstance(content, str) else content:
                is_text = "text" in part
                yield (
                    f"{message['role']}: {part['text']}"
                    if is_text
                    else f"file: {part['metadata']['filename']}"
                )
        for call in message.get("toolCalls", ()):
            state, output = "waiting" if call["id"] in waiting else "running", None
            if result := results.get(call["id"]):
                state, output = result["metadata"]["state"], result["content"]
            function = call["function"]
            yield _call_line(function["name"], json.loads(function["arguments"]), state, output)
