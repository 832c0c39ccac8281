"""Workers of `multiprocessing` inherit `setup()`, however they are started and ended."""

import os
import textwrap
from collections import Counter

import pytest

from agent_otel.traces.files import parse_spans
from tests.export.servers import RUN, python

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs SIGTERM and fork")

WARNING = (
    "This worker withholds captured text, since it lacks its parent's redact function or "
    "span processors. Call setup(redact=) in the worker, as a pool's initializer."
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


def test_a_grandchild_scores_into_the_file_and_its_parent_loads_no_sdk(script, tmp_path):
    script(
        f"""
        def judge(origin):
            from agent_otel import score
            score(origin, "tone", 1, explanation="card 4111")

        def between(origin):
            work(judge, origin)
            assert not {{"opentelemetry.sdk", "agent_otel.telemetry.setup"}} & set(sys.modules)

        if __name__ == "__main__":
            os.chdir({str(tmp_path)!r})
            setup(file="traces.jsonl", redact=mask)
            os.chdir("..")
            work(between, dict(ask().origin))
        """
    )
    spans = spans_of(tmp_path / "traces.jsonl")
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


JOBS = """
        def span(name):
            from opentelemetry import trace
            return trace.get_tracer("app").start_as_current_span(name)

        def job(name):
            with span(f"job {name}"):
                with span(f"load {name}"):
                    pass
                ask(name)

        def own_provider(*processors):
            from opentelemetry import trace
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            own = TracerProvider(resource=Resource({"service.name": "own"}))
            trace.set_tracer_provider(own)
            for processor in processors:
                own.add_span_processor(processor)

        def in_each_kind_of_worker(method):
            context = get_context(method)
            (process := context.Process(target=job, args=["process"])).start()
            with context.Pool(1) as pool, ProcessPoolExecutor(1, context) as executor:
                pooled = pool.apply_async(job, ["pool"])
                executor.submit(job, "executor").result()
                pooled.get()
            process.join()
"""
PARENTS_IN_JOBS = {
    (f"{child} {kind}", f"job {kind}")
    for child in ("load", "invoke_agent")
    for kind in ("process", "pool", "executor")
}


def spans_of(file):
    return [span for line in file.read_bytes().splitlines() for span in parse_spans(line)]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_the_applications_spans_arrive_from_before_a_workers_first_run(script, receiver, method):
    script(
        f"""{JOBS}
        if __name__ == "__main__":
            setup("shop", redact=mask)
            in_each_kind_of_worker({method!r})
        """
    )
    spans = receiver.spans
    assert len(receiver.names) == 3 * (len(RUN) + 2)
    assert {span["service"] for span in spans.values()} == {"shop"}
    assert {
        (span["name"], spans[span["parent"]]["name"]) for span in spans.values() if span["parent"]
    } > PARENTS_IN_JOBS
    assert set(prompts(receiver).values()) == {("shop", "<withheld>")}


def test_a_worker_that_runs_no_agent_flushes_the_spans_of_all_its_threads(script, receiver):
    script(
        f"""{JOBS}
        def load(_):
            with span("load"):
                pass

        def loads():
            with ThreadPoolExecutor(4) as threads:
                list(threads.map(load, range(4)))
            import agent_otel
            assert agent_otel.flush(60)
            os.kill(os.getpid(), 9)

        if __name__ == "__main__":
            setup("shop")
            multiprocessing.Process(target=loads).start()
        """
    )
    assert receiver.names == ["load"] * 4


def test_another_exporter_gets_the_spans_of_a_worker_that_is_terminated(script):
    done = script(
        f"""{JOBS}
        def load():
            with span("load"):
                pass

        if __name__ == "__main__":
            os.environ["OTEL_TRACES_EXPORTER"] = "console"
            setup("shop")
            with multiprocessing.Pool(1) as pool:
                pool.apply(load)
        """
    )
    assert '"name": "load"' in done.stdout


def test_a_resource_detector_that_starts_a_span_hangs_no_worker(script, receiver):
    script(
        f"""{JOBS}
        def detected():
            from opentelemetry.sdk import resources

            def detect(_):
                with span("detect"):
                    return resources.Resource({{}})

            resources.OTELResourceDetector.detect = detect
            job("support")

        if __name__ == "__main__":
            setup("shop")
            work(detected)
        """
    )
    assert set(receiver.names) >= {"job support", *RUN}


def test_a_worker_may_still_choose_its_own_export_after_a_span(script, receiver):
    done = script(
        f"""{JOBS}
        from opentelemetry import metrics, trace
        tracer = trace.get_tracer("app")

        def by_hand():
            from opentelemetry.sdk.metrics import MeterProvider
            from opentelemetry.sdk.trace import export
            printer = export.ConsoleSpanExporter(formatter=lambda span: span.name + "\\n")
            own_provider(export.SimpleSpanProcessor(printer))
            metrics.set_meter_provider(MeterProvider())

        def by_setup():
            setup("other")

        def start(choose):
            tracer.start_span("before").end()
            choose()
            tracer.start_span("after").end()

        if __name__ == "__main__":
            setup("shop")
            for choose in by_hand, by_setup:
                with multiprocessing.Pool(1, start, [choose]) as pool:
                    pool.apply(ask)
        """
    )
    assert done.stderr == ""
    assert done.stdout.splitlines() == ["after", *RUN]
    assert Counter((span["service"], span["name"]) for span in receiver.spans.values()) == Counter(
        [("shop", "before")] * 2 + [("other", name) for name in ["after", *RUN]]
    )


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_parent_with_its_own_provider_hands_down_its_file_alone(
    script, receiver, tmp_path, method
):
    """Text is withheld, since that provider's processors may have rewritten it."""
    file = tmp_path / "traces.jsonl"
    script(
        f"""{JOBS}
        if __name__ == "__main__":
            own_provider()
            setup(file={str(file)!r})
            in_each_kind_of_worker({method!r})
        """
    )
    spans = spans_of(file)
    names = {span.id: span.name for span in spans}
    assert len(spans) == 3 * (len(RUN) + 2)
    assert {span.service for span in spans} == {"own"}
    assert {(span.name, names.get(span.parent_id)) for span in spans} > PARENTS_IN_JOBS
    assert "<withheld>" in file.read_text() and "card 4111" not in file.read_text()
    assert receiver.headers == []


@pytest.mark.parametrize("start", ["own_provider", "setup"])
def test_a_worker_with_its_own_export_puts_no_text_in_such_a_file(
    script, receiver, tmp_path, start
):
    file = tmp_path / "traces.jsonl"
    done = script(
        f"""{JOBS}
        if __name__ == "__main__":
            own_provider()
            setup(file={str(file)!r})
            with multiprocessing.Pool(1, {start}) as pool:
                pool.apply(ask)
        """
    )
    assert (done.stderr, file.read_text()) == ("", "")
    assert receiver.names == (RUN if start == "setup" else [])


def test_a_worker_that_calls_setup_under_such_a_parent_has_both_exports(script, receiver, tmp_path):
    file = tmp_path / "traces.jsonl"
    script(
        f"""{JOBS}
        def redacting():
            setup(redact=str.upper)
            ask()

        if __name__ == "__main__":
            own_provider()
            setup(file={str(file)!r})
            work(redacting)
        """
    )
    assert receiver.names == RUN
    assert "CARD 4111" in file.read_text()
    assert {span.service for span in spans_of(file)} == {"own"}


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_such_a_worker_tries_no_receiver_that_no_variable_names(tmp_path, method):
    file = tmp_path / "traces.jsonl"
    source = f"""{JOBS}
        def unplugged(event, arguments):
            if event in ("socket.getaddrinfo", "socket.connect"):
                print(event, arguments, flush=True)
                raise OSError("There is no network.")

        def start():
            sys.addaudithook(unplugged)
            setup(redact=str.upper)

        if __name__ == "__main__":
            own_provider()
            setup(file={str(file)!r})
            with get_context({method!r}).Pool(1, start) as pool:
                pool.apply(ask)
        """
    (path := tmp_path / "main.py").write_text(OPENING + textwrap.dedent(source))
    done = python(path, env={})
    assert (done.stdout, done.stderr) == ("", "")
    assert [span.name for span in spans_of(file)] == RUN
    assert "CARD 4111" in file.read_text()
