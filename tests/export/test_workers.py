"""Workers of `multiprocessing` inherit `setup()`, however they are started and ended."""

import os
import textwrap
from collections import Counter

import pytest

from agent_otel.traces.files import parse_spans
from tests.export.servers import RUN, python

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs SIGTERM and fork")

WARNING = (
    "This worker withholds captured text, since it lacks its parent's redact function. "
    "Call setup(redact=) in the worker, as a pool's initializer."
)
OPENING = """
import multiprocessing, os, sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

def ask(name="support"):
    from agent_otel import Agent
    from agent_otel.testing import ScriptedModel
    return Agent(ScriptedModel(["hi"]), name=name, capture_content=True).run_sync("card 4111")

def work(target, *args):
    (worker := get_context("forkserver").Process(target=target, args=args)).start()
    worker.join()
    assert worker.exitcode == 0

def setup(*args, **options):
    import agent_otel
    agent_otel.setup(*args, **options)

SECRETS = []

def mask(text):
    return "card ####" if any(secret in text for secret in SECRETS) else text

if __name__ == "__main__":
    SECRETS.append("4111")
"""


@pytest.fixture
def script(tmp_path, receiver):
    """Run a file, since workers import the main module again. Only an exit sends spans."""

    def run(source, *flags):
        (path := tmp_path / "main.py").write_text(OPENING + textwrap.dedent(source))
        return python(*flags, path, env=receiver.env() | {"OTEL_BSP_SCHEDULE_DELAY": "600000"})

    return run


def prompts(receiver):
    """The service and the captured prompt of each run, by its agent."""
    return {
        span["name"].split()[1]: (
            span["service"],
            span["attributes"]["gen_ai.input.messages"].split('"')[-2],
        )
        for span in receiver.spans.values()
        if span["name"].startswith("invoke_agent")
    }


@pytest.mark.parametrize("method", ["spawn", "forkserver", "fork"])
def test_spans_and_metrics_arrive_however_a_pool_ends(script, receiver, method):
    done = script(
        f"""
        def job(name):
            with ThreadPoolExecutor() as threads:
                list(threads.map(ask, [name] * (4 if name == "executor" else 0)))
            ask(name)

        if __name__ == "__main__":
            setup("shop", redact=mask)
            context = get_context({method!r})
            with context.Pool(1) as ended, context.Pool(1) as closed:
                with ProcessPoolExecutor(1, context) as executor:
                    jobs = ended.map_async(job, ["ended"]), closed.map_async(job, ["closed"])
                    executor.submit(job, "executor").result()
                [each.get() for each in jobs]
                closed.close()
                closed.join()
        """,
        "-Wignore:This process",
    )
    runs = {"ended": 1, "closed": 1, "executor": 5}
    text, warnings = ("card ####", set()) if method == "fork" else ("<withheld>", {WARNING})
    assert set(done.stderr.splitlines()) == warnings
    assert prompts(receiver) == dict.fromkeys(runs, ("shop", text))
    assert len(receiver.names) == len(RUN) * 7
    assert runs == {
        pair.value.string_value: point.count
        for _, metric in receiver.metrics()
        if metric.name == "gen_ai.invoke_agent.duration"
        for point in metric.histogram.data_points
        for pair in point.attributes
        if pair.key == "gen_ai.agent.name"
    }


def test_a_grandchild_scores_into_the_file_and_its_parent_imports_nothing(script, tmp_path):
    script(
        f"""
        def judge(origin):
            from agent_otel import score
            score(origin, "tone", 1, explanation="card 4111")

        def between(origin):
            work(judge, origin)
            assert "agent_otel" not in sys.modules

        if __name__ == "__main__":
            os.chdir({str(tmp_path)!r})
            setup(file="traces.jsonl", redact=mask)
            os.chdir("..")
            work(between, dict(ask().origin))
        """
    )
    lines = (tmp_path / "traces.jsonl").read_bytes().splitlines()
    spans = [span for line in lines for span in parse_spans(line)]
    assert Counter(span.name for span in spans) == Counter([*RUN, "score tone"])
    assert "<withheld>" in [span.attributes.get("gen_ai.evaluation.explanation") for span in spans]


def test_a_workers_own_setup_or_provider_stays_and_leaks_nothing(script, receiver):
    done = script(
        """
        def named(name, redact):
            setup("other", redact=redact)
            ask(name)

        def own_provider():
            from opentelemetry import metrics, trace
            from opentelemetry.sdk.trace import TracerProvider, export
            trace.set_tracer_provider(own := TracerProvider())
            own.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter()))
            ask("provider")
            assert not hasattr(metrics.get_meter_provider(), "force_flush")

        if __name__ == "__main__":
            setup("shop", redact=mask)
            work(named, "inherited", None)
            work(named, "own", str.upper)
            work(own_provider)
        """
    )
    assert prompts(receiver) == {
        "inherited": ("other", "<withheld>"),
        "own": ("other", "CARD 4111"),
    }
    assert "<withheld>" in done.stdout and "card 4111" not in done.stdout


def test_a_worker_that_is_given_a_redactor_still_exports_as_its_parent(script, receiver, tmp_path):
    done = script(
        f"""
        def start():
            setup(redact=str.upper)

        if __name__ == "__main__":
            setup("shop", redact=mask, file={str(tmp_path / "traces.jsonl")!r})
            with multiprocessing.Pool(1, start) as pool:
                pool.apply(ask)
        """
    )
    assert done.stderr == ""
    assert prompts(receiver) == {"support": ("shop", "CARD 4111")}
    assert "CARD 4111" in (tmp_path / "traces.jsonl").read_text()


def test_a_parent_with_its_own_provider_has_no_worker_call_a_receiver(script, receiver, tmp_path):
    script(
        f"""
        if __name__ == "__main__":
            from opentelemetry import trace
            from opentelemetry.sdk.trace import TracerProvider
            trace.set_tracer_provider(TracerProvider())
            setup(file={str(tmp_path / "traces.jsonl")!r})
            work(ask)
        """
    )
    assert receiver.headers == []


def test_a_fork_server_that_ran_setup_and_an_agent_withholds_text(script, receiver):
    done = script(
        """
        setup("shop")
        ask("imported")
        if __name__ == "__main__":
            setup(redact=mask)
            work(ask)
        """,
        "-Werror",
    )
    assert done.stderr.splitlines() == [WARNING]
    assert prompts(receiver)["support"] == ("shop", "<withheld>")
