"""Redis, a model provider and the workers of `shop.py`, with what each of them saw."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import uuid

import pytest
import redis
from celery import Celery

from agent_otel import Usage
from agent_otel.celery import AgentQueue
from agent_otel.testing import FakeProvider, call, reply
from agent_otel.traces.assemble import read_runs
from agent_otel.traces.files import read_traces

from ..export.servers import ROOT, environment, eventually, free_port, slow

TOKENS = 100
"""The input of each request."""

# Celery's client leaves its connections to the garbage collector.
needs_redis = [
    slow,
    pytest.mark.filterwarnings(
        "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
    ),
]


def plan(*steps):
    """A prompt that the model follows. A step is a list of `(tool, arguments)`."""
    return json.dumps({"canary": uuid.uuid4().hex, "steps": steps})


class Model:
    """Follows a `plan`, tries an interrupted call once more, and answers with every result."""

    def __init__(self):
        self.bought = []
        """Each answer's place (a prompt and how many results it had) and its own mark."""

    def __call__(self, body):
        items = body["input"]
        [asked] = [item["content"] for item in items if item.get("role") == "user"]
        prompt = asked if isinstance(asked, str) else asked[0]["text"]
        calls = {item["call_id"]: item for item in items if item.get("type") == "function_call"}
        results = {item["call_id"]: item["output"] for item in items if "output" in item}
        made = [(each["name"], json.loads(each["arguments"])["what"]) for each in calls.values()
                if each["name"] != "clerk"]  # fmt: skip
        mark = f"answer-{uuid.uuid4().hex}"
        self.bought.append(((prompt, len(results)), mark))

        due = [
            call(name, **json.loads(calls[key]["arguments"]))
            for key, result in results.items()
            if "Whether it took effect is unknown" in result
            and (name := calls[key]["name"]) != "clerk"
            and made.count((name, json.loads(calls[key]["arguments"])["what"])) == 1
        ]
        planned = len(calls) - (len(made) - len(set(made)))
        for step in json.loads(prompt)["steps"]:
            if planned == 0 and not due:
                due = [call(name, **arguments) for name, arguments in step]
            planned -= len(step)
        return reply(mark, due or f" {' '.join(results.values())}", usage=Usage(TOKENS, 10))


@contextlib.contextmanager
def celery_client(url):
    with Celery(broker=url, backend=url, set_as_current=False) as app:
        app.conf.result_backend_thread_safe = True  # One backend, whichever thread sends.
        try:
            yield app
        finally:
            # A result that is collected after Redis has gone would stall a later test for 20 s.
            app.backend.remove_pending_result = lambda result: result


class Cluster:
    def __init__(self, stack, folder):
        self.model, self.folder, self._stack = Model(), folder, stack
        port = free_port()
        url = f"redis://127.0.0.1:{port}"
        (folder / "traces").mkdir()
        (folder / "acts").touch()
        self.env = {
            "REDIS_URL": url,
            "STORE": f"sqlite:///{folder}/store.db",
            "ACTS": f"{folder}/acts",
            "TRACES": f"{folder}/traces",
            "OPENAI_API_KEY": "test-key",
            "OPENAI_BASE_URL": stack.enter_context(FakeProvider("openai", self.model).serve()),
        }
        self.start("redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "")
        self.redis = stack.enter_context(redis.Redis.from_url(url))
        eventually(lambda: "Ready to accept" in self.log())
        self.queue = AgentQueue(stack.enter_context(celery_client(url)))

    def start(self, *command, **env):
        with (self.folder / "log").open("ab") as log:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=environment(self.env | env),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._stack.callback(kill, process)
        return process

    def worker(self, *options, **env):
        celery = [sys.executable, "-m", "celery", "--app=tests.durable.shop", "worker"]
        quiet = ["--without-mingle", "--without-gossip", "--without-heartbeat"]
        name = f"--hostname={uuid.uuid4().hex}"
        return self.start(*celery, *quiet, name, "--loglevel=info", "-c1", *options, **env)

    def log(self):
        return (self.folder / "log").read_text()

    def acts(self):
        return [json.loads(line) for line in (self.folder / "acts").read_text().splitlines()]

    def done(self):
        return [act["what"] for act in self.acts()]

    def is_idle(self):
        return self.redis.exists("celery", "unacked") == 0

    def runs(self):
        return read_runs(read_traces(self.folder / "traces", report=print))


def kill(process):
    """A worker and its pool at once, as when their machine fails."""
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
