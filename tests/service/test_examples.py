"""The example services, under their real servers."""

import asyncio
import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from agent_otel import AgentError, ConfigurationError, ProviderError
from agent_otel.celery import AgentQueue
from agent_otel.testing import FakeProvider, call

from ..durable.cluster import celery_client
from ..export.servers import ROOT, Receiver, eventually, free_port, slow
from ..runtime.support import scripted

pytestmark = slow


class Backend:
    """The model and the trace receiver that a service talks to."""

    def __init__(self, stack, log):
        self.asked, self.hung_up = threading.Event(), threading.Event()
        self.waiting = 0
        self.log = log
        self.receiver = stack.enter_context(contextlib.closing(Receiver()))
        self.env = self.receiver.env() | {
            "SUPPORT_MODEL": "openai:gpt-5.4",
            "OPENAI_API_KEY": "test-key",
            "OPENAI_BASE_URL": stack.enter_context(FakeProvider("openai", self.answer).serve()),
            "OTEL_BSP_SCHEDULE_DELAY": "50",
        }
        self._stack = stack

    async def answer(self, body):
        last = json.dumps(body["input"][-1])
        if "function_call_output" in last:
            return "It has shipped."
        if "refuse" in last:
            return ProviderError("You said: refuse", status=400)
        if "hang" in last:
            self.asked.set()
            try:
                await asyncio.Event().wait()
            finally:
                self.hung_up.set()
        if "together" in last:
            self.waiting += 1
            while self.waiting < 2:
                await asyncio.sleep(0.01)
        return call("find_order", order=41)

    def start(self, *command, port=None, **env):
        with self.log.open("ab") as log:
            process = subprocess.Popen(
                command, cwd=ROOT, env=os.environ | self.env | env, stdout=log, stderr=log
            )
        self._stack.callback(process.wait, 60)
        self._stack.callback(process.terminate)
        if port:
            eventually(lambda: listening(port))
        return process

    def trace(self, trace_id, count):
        def spans():
            found = [s for s in self.receiver.spans.values() if s["trace"] == trace_id]
            return len(found) >= count and {span["name"]: span for span in found}

        return eventually(spans)


def listening(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


@pytest.fixture
def backend(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Backend(stack, tmp_path / "service.log")


def test_fastapi_streams_under_the_requests_span_and_a_disconnect_cancels_the_run(backend):
    port = free_port()
    app = "examples.fastapi_service:app"
    backend.start(sys.executable, "-m", "uvicorn", app, "--port", str(port), port=port)
    url = f"http://127.0.0.1:{port}/ask"

    lines = httpx.post(url, json={"prompt": "Order 41?"}, timeout=60).text.splitlines()
    *texts, done = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
    assert len(texts) > 1 and "".join(piece["text"] for piece in texts) == "It has shipped."
    parent = backend.trace(done["trace_id"], 7)["invoke_agent support"]["parent"]
    assert backend.receiver.spans[parent]["name"] == "POST /ask"

    headers = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
    with httpx.stream("POST", url, json={"prompt": "hang"}, headers=headers, timeout=60):
        assert backend.asked.wait(20)
    assert backend.hung_up.wait(20)
    run = backend.trace("ab" * 16, 4)["invoke_agent support"]
    assert run["attributes"]["error.type"] == "CancelledError"
    assert "Traceback" not in backend.log.read_text()


def test_gunicorn_workers_forked_after_setup_answer_and_export_every_trace(backend):
    port = free_port()
    options = ["--preload", "--workers=2", "--threads=4", f"--bind=127.0.0.1:{port}"]
    server = backend.start(
        *(sys.executable, "-m", "gunicorn", *options, "examples.flask_service:app"),
        port=port,
        OTEL_BSP_SCHEDULE_DELAY="600000",  # Only a worker's exit sends its spans.
    )

    def ask(_):
        return client.post(f"http://127.0.0.1:{port}/ask", json={"prompt": "41?"}).json()

    # A connection that is kept would stay with one worker.
    client = httpx.Client(headers={"connection": "close"}, timeout=60)
    with client, ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(ask, range(24)))
    server.terminate()
    server.wait(60)

    assert {answer["text"] for answer in answers} == {"It has shipped."}
    assert {s["trace"] for s in backend.receiver.spans.values()} == {a["trace_id"] for a in answers}
    assert len(backend.receiver.names) == len(backend.receiver.spans) == 24 * 6


@pytest.mark.skipif(not shutil.which("redis-server"), reason="needs redis-server")
@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
def test_two_celery_workers_run_queued_prompts_in_linked_traces(backend, traces, tmp_path):
    port = free_port()
    redis = f"redis://127.0.0.1:{port}"
    backend.start(
        "redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "", port=port
    )
    worker = backend.start(
        *(
            sys.executable,
            "-m",
            "celery",
            "--app=examples.celery_worker",
            "worker",
            "--concurrency=2",
        ),
        *("--loglevel=info", "--without-mingle", "--without-gossip"),
        REDIS_URL=redis,
        DATABASE_URL=f"sqlite:///{tmp_path}/support.db",
        OTEL_BSP_SCHEDULE_DELAY="600000",
    )
    with celery_client(redis) as app:
        queue, queued = AgentQueue(app), []

        def enqueue() -> None:
            queued.extend(queue.send("support", "together", conversation_id=id) for id in "ab")

        scripted(call("enqueue"), "Queued.", name="front", tools=[enqueue]).run_sync("go")
        answers = [run.get(timeout=60) for run in queued]  # Each waits until the other has asked.
        with pytest.raises(ConfigurationError, match="no agent named 'sales'"):
            queue.send("sales", "x").get(timeout=60)
        with pytest.raises(AgentError, match="failed with"):
            queue.send("support", "refuse").get(timeout=60)
        app.control.ping()  # A worker that is stopped just as a task ends takes 30 s to exit.
    worker.terminate()
    worker.wait(60)

    origin = traces.one("execute_tool enqueue").context
    for run, answer in zip(queued, answers, strict=True):
        assert (answer["text"], answer["invocation_id"]) == ("It has shipped.", run.invocation_id)
        root = backend.trace(answer["trace_id"], 6)["invoke_agent support"]
        assert not root["parent"] and "agent_otel.parent.invocation.id" not in root["attributes"]
        assert root["attributes"]["agent_otel.invocation.id"] == run.invocation_id
    links = [
        link.span_id.hex()
        for request in backend.receiver.requests["traces"]
        for span in request.resource_spans[0].scope_spans[0].spans
        for link in span.links
    ]
    assert links == [f"{origin.span_id:016x}"] * 2
    log = backend.log.read_text()
    assert "succeeded" in log and not any(word in log for word in ("together", "shipped", "refuse"))
