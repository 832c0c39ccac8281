"""Many runs on Redis, PostgreSQL and three workers, which are killed and stopped at seeded moments.

AGENT_OTEL_TEST_CHAOS_RUNS sets how many, and AGENT_OTEL_TEST_CHAOS_SEED the moments.
"""

import collections
import contextlib
import os
import random
import re
import signal
import time
import uuid

import psutil
import pytest
import sqlalchemy as sa

from agent_otel import Approve, Deny
from agent_otel.sql import metadata

from .cluster import TOKENS, kill, needs_redis, plan

POSTGRES = os.environ.get("AGENT_OTEL_TEST_POSTGRES_URL")
RUNS = int(os.environ.get("AGENT_OTEL_TEST_CHAOS_RUNS", 40))
SEED = int(os.environ.get("AGENT_OTEL_TEST_CHAOS_SEED", 1))

pytestmark = [*needs_redis, pytest.mark.skipif(not POSTGRES, reason="needs PostgreSQL")]


def order(number, dice):
    """Parallel calls, a sub-agent, and approvals at either depth, some of which are denied."""

    def do(tool, label):
        return tool, {"what": f"{number} {tool} {label}", "seconds": dice.uniform(0, 0.15)}

    def approval(chance, label):
        verdict = dice.choice(["granted", "granted", "denied"])
        return [do("refund", f"{label} {verdict}")] if dice.random() < chance else []

    inner = plan([do("charge", "c"), do("look", "d"), *approval(0.25, "inner")])
    first = [do("charge", "a"), do("look", "b"), ("clerk", {"prompt": inner})]
    return plan(first, [do("charge", "e"), *approval(0.4, "outer")])


class Workers:
    def __init__(self, cluster):
        self._start = lambda: cluster.worker("-c4", STORE=POSTGRES, ATTEMPTS="20")
        self._all = [self._start() for _ in range(3)]
        self.strikes = collections.Counter()

    def replace_the_dead(self):
        for at, worker in enumerate(self._all):
            if worker.poll() is not None:
                self._all[at] = self._start()

    def strike(self, dice):
        """Whether it met a worker whose pool was up. The four kinds take turns."""
        with contextlib.suppress(psutil.NoSuchProcess):
            worker = dice.choice(self._all)
            pool = psutil.Process(worker.pid).children()
            kinds = {
                "kill -9 of a worker": lambda: kill(worker),
                "kill -9 of a pool's process": lambda: dice.choice(pool).kill(),
                "SIGTERM to a worker": worker.terminate,
                "SIGTERM to a worker and its pool": lambda: os.killpg(worker.pid, signal.SIGTERM),
            }
            if pool:
                kind = list(kinds)[self.strikes.total() % len(kinds)]
                kinds[kind]()
                self.strikes[kind] += 1
                return True

    def stop(self):
        time.sleep(2)  # Spans leave every second.
        for worker in self._all:
            kill(worker)


def run_all(cluster, workers, prefix):
    """Every run's last result, by its id. A third of all messages are sent twice."""
    dice, results, waiting, sent = random.Random(SEED), {}, {}, collections.Counter()
    prompts = [order(number, dice) for number in range(RUNS)]
    strike_dice, next_strike = random.Random(SEED), 20
    messages, last_busy, lost = {}, time.monotonic(), 0

    def send(name, prompt, decisions=None):
        ids = {"conversation_id": name, "invocation_id": name}
        messages[name] = name, prompt, decisions
        same_task = {"task_id": uuid.uuid4().hex}
        for copy in range(dice.choice([1, 1, 2])):
            sent[copy] += 1
            waiting[name] = cluster.queue.send(
                "shop", prompt, decisions=decisions, task_options=same_task, **ids
            )

    deadline = time.monotonic() + 120 + RUNS
    while prompts or waiting:
        assert time.monotonic() < deadline, f"Unfinished: {waiting}"
        while prompts and len(waiting) < 30:
            send(f"{prefix}{len(prompts) - 1}", prompts.pop())
        for name in [name for name, queued in waiting.items() if queued.task.ready()]:
            result = results[name] = waiting.pop(name).get(10)
            if pending := result["pending_approvals"]:
                denied = {call["id"]: "denied" in call["arguments"]["what"] for call in pending}
                send(
                    name, None, {id: Deny("No.") if no else Approve() for id, no in denied.items()}
                )
        if len(cluster.model.bought) >= next_strike and workers.strike(strike_dice):
            next_strike = len(cluster.model.bought) + strike_dice.randint(5, 45 + RUNS // 8)
        if not cluster.is_idle():
            last_busy = time.monotonic()
        elif time.monotonic() - last_busy > 5:
            # Celery loses a message whose worker ends just as it takes it from Redis, even one
            # that was queued again. Had we acknowledged too soon, one kill would lose a pool's.
            lost += len(waiting)
            assert lost <= 2 + RUNS // 100, f"Lost: {waiting}"
            for name, queued in list(waiting.items()):
                events = re.findall(rf"\[{queued.task.id}\] (\w+)", cluster.log())
                assert events[-1:] in ([], ["retry"]), "A worker had received this one"
                print(f"Sending {name} again")
                send(*messages[name])
            last_busy = time.monotonic()
        workers.replace_the_dead()
        time.sleep(0.1)
    print(f"{sent[0]} messages, {sent[1]} of them twice; {dict(workers.strikes)}")
    return results


def stored_marks(prefix):
    """The answers and receipts in each conversation's rows."""
    table, engine = metadata.tables["agent_otel_messages"], sa.create_engine(POSTGRES)
    marks = collections.defaultdict(set)
    with engine.connect() as connection:
        for row in connection.execute(
            table.select().where(table.c.conversation.startswith(prefix))
        ):
            marks[row.conversation] |= set(re.findall(r"(?:answer|receipt)-\w+", row.messages))
    engine.dispose()
    return marks


def by_place(pairs):
    places = collections.defaultdict(list)
    for place, value in pairs:
        places[place].append(value)
    return places


def stop_reasons(run):
    return [attempt.text("agent_otel.stop_reason") for attempt in run.attempts]


def test_every_run_finishes_and_nothing_that_was_saved_is_done_again(cluster):
    prefix, workers = f"{uuid.uuid4().hex}-", Workers(cluster)
    results = run_all(cluster, workers, prefix)
    workers.stop()
    marks = stored_marks(prefix)
    saved = set().union(*marks.values())
    assert [result["stop_reason"] for result in results.values()] == ["completed"] * RUNS
    assert len(workers.strikes) == 4 and "canary" not in cluster.log()

    unknown = repeated = 0
    for what, acts in by_place((act["what"], act) for act in cluster.acts()).items():
        number, tool, *label = what.split()
        *earlier, last = [act["receipt"] for act in acts]
        text = results[prefix + number]["text"]
        assert "denied" not in label and len({act["key"] for act in acts}) == 1
        assert not earlier or tool == "look", f"{what} acted twice"
        assert saved.isdisjoint(earlier), f"{what} ran again after it had finished"
        assert last in text or (last not in saved and "is unknown" in text), f"{what} was lost"
        unknown, repeated = unknown + (last not in saved), repeated + len(earlier)

    for *earlier, _ in by_place(cluster.model.bought).values():
        assert saved.isdisjoint(earlier), "An answer was bought again after it was saved"
    for name, result in results.items():
        answers = sum(mark.startswith("answer") for mark in marks[name])
        # A request that SIGTERM cut off leaves a run's usage unknown.
        assert result["usage"]["input_tokens"] in (TOKENS * answers, None)

    bought = len(cluster.model.bought)
    print(f"{len(cluster.acts())} calls: {unknown} of unknown outcome, {repeated} made again")
    print(f"{bought} answers: {sum(mark not in saved for _, mark in cluster.model.bought)} unsaved")

    runs = cluster.runs()
    names = [run.attribute("agent_otel.invocation.id") for run in runs]
    totals = [run.totals.input_tokens for run in runs]
    used = {name: result["usage"]["input_tokens"] for name, result in results.items()}
    known = {name: t.total for name, t in zip(names, totals, strict=True) if t.total is not None}
    # No trace can tell of a last attempt that lost all its spans: the run shows as not completed.
    ended = {n for n, run in zip(names, runs, strict=True) if "completed" in stop_reasons(run)}
    billed = collections.Counter(
        prefix + re.findall(r"(\d+) charge", prompt)[0] for (prompt, _), _ in cluster.model.bought
    )
    too_low = {name for name, total in known.items() if total < TOKENS * billed[name]}
    in_traces = sum(total.known for total in totals) // TOKENS
    print(f"{list(used.values()).count(None)} results of unknown usage")
    print(f"{len(runs)} runs and {in_traces:.0f} answers in traces")
    print(f"{len(runs) - len(known)} totals marked as partial, {len(too_low)} too low")
    assert not too_low & ended, "A total is too low, with no mark"
    assert len(names) == len(set(names)) and set(names) <= set(results), "A run shows in pieces"
    assert bought / 2 < in_traces <= bought  # A kill loses the last second's spans.
    for run in runs:
        done = [call.id for call in run.tool_calls if call.name in ("charge", "refund")]
        assert len(done) == len(set(done)), "A call shows twice"
