"""SQLStore through Agent, on SQLite and on PostgreSQL (AGENT_OTEL_TEST_POSTGRES_URL)."""

import asyncio
import concurrent.futures
import contextlib
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path
from unittest import mock

import anyio
import pytest
import sqlalchemy as sa

from agent_otel import (
    Agent,
    AgentError,
    ConfigurationError,
    ConversationBusy,
    Message,
    dump_messages,
    tool,
)
from agent_otel.sql import SQLStore, metadata
from agent_otel.testing import ScriptedModel, call

POSTGRES = os.environ.get("AGENT_OTEL_TEST_POSTGRES_URL")

# Forking a process that has threads is what `gunicorn --preload` does too.
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


@contextlib.contextmanager
def connect(url):
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        yield connection


@pytest.fixture(params=["sqlite", "postgresql"])
def url(request, tmp_path):
    """An empty database."""
    if request.param == "sqlite":
        yield f"sqlite:///{tmp_path}/conversations.db"
        return
    if not POSTGRES:
        pytest.skip("AGENT_OTEL_TEST_POSTGRES_URL is not set")
    schema = f"test_{uuid.uuid4().hex}"
    with connect(POSTGRES) as connection:
        connection.exec_driver_sql(f"CREATE SCHEMA {schema}")
    options = {"options": f"-csearch_path={schema}", "application_name": schema}
    yield sa.make_url(POSTGRES).update_query_dict(options)
    with connect(POSTGRES) as connection:
        connection.exec_driver_sql(f"DROP SCHEMA {schema} CASCADE")


@pytest.fixture
def fork():
    """Runs a function in a child process, which never outlives the test."""
    children = []

    def start(function, *arguments):
        children.append(multiprocessing.get_context("fork").Process(None, function, args=arguments))
        children[-1].start()
        return children[-1]

    yield start
    for child in children:
        child.kill()
        child.join()


def succeed(*children):
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children] == [0] * len(children)


def agent(store, work=None, **options):
    """Calls `work` with the prompt if there is one, then says how many messages it was sent."""

    def answer(request):
        last = request.messages[-1]
        if work and last.role == "user":
            return call("work", text=last.text)
        return str(len(request.messages))

    tools = [tool(work, name="work", **options)] if work else []
    return Agent(ScriptedModel(answer), name="a", tools=tools, conversation_store=store)


async def echo(text: str) -> str:
    await asyncio.sleep(0.001)
    return text


def stored(store, conversation_id="c"):
    return asyncio.run(store.read(conversation_id))


def whole_turns(messages):
    """The prompts of `agent(store, echo)`, each of which saw every turn before it."""
    for at in range(0, len(messages), 4):
        prompt, asked, result, answer = messages[at : at + 4]
        assert asked.tool_calls[0].arguments["text"] == result.parts[0].content == prompt.text
        assert answer.text == str(at + 3)
    return [message.text for message in messages[::4]]


async def test_a_conversation_is_continued_read_and_deleted(url):
    await agent(SQLStore(url)).run("one", conversation_id="c")
    store = SQLStore(url)
    await agent(store).run("apart", conversation_id="other")

    result = await agent(store).run("two", conversation_id="c")

    assert [message.text for message in result.messages] == ["one", "1", "two", "3"]
    assert await store.read("c") == result.messages
    await store.delete("c")
    assert (await store.read("c"), len(await store.read("other"))) == ([], 2)


async def test_any_text_and_any_id_is_stored(url):
    store = SQLStore(url)
    long = os.urandom(5000).hex()
    ids = ["a", "A", "a ", "a%20", "a\0", "\ud83e", "\ud83f", "' OR 1=1 --", long, long + "x"]
    for conversation_id in ids:
        result = await agent(store).run("é\0\ud83e :key 100%", conversation_id=conversation_id)
        assert result.text == "1"
        assert (await store.read(conversation_id))[0].text == "é\0\ufffd :key 100%"


async def test_an_empty_id_is_no_shared_conversation():
    with pytest.raises(ConfigurationError, match="empty"):
        await agent(SQLStore("sqlite://")).run("one", conversation_id="")


async def test_runs_of_one_process_take_turns_in_order_of_arrival(url):
    store, prompts = SQLStore(url), [str(number) for number in range(15)]
    await asyncio.gather(*(agent(store, echo).run(p, conversation_id="c") for p in prompts))
    assert whole_turns(await store.read("c")) == prompts


@pytest.mark.parametrize("preloaded", [False, True])
def test_processes_and_threads_lose_and_interleave_no_turn(url, fork, preloaded):
    """They race to make the tables, or inherit a store that has connections and threads."""
    store = SQLStore(url)
    shared, together = agent(store, echo), multiprocessing.get_context("fork").Barrier(4)
    if preloaded:
        shared.run_sync("warm", conversation_id="other")

    def serve(worker):
        together.wait()
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            runs = [shared.run(f"{worker}.{n}", conversation_id="c") for n in range(4)]
            list(pool.map(asyncio.run, runs))

    succeed(*[fork(serve, worker) for worker in range(4)])

    assert sorted(whole_turns(stored(store))) == [f"{w}.{n}" for w in range(4) for n in range(4)]


async def test_many_runs_share_one_connection(url):
    engine = sa.create_engine(url, pool_size=1, max_overflow=0)
    everyone = asyncio.Barrier(40)

    async def meet(text: str) -> str:
        await everyone.wait()
        return text

    shared = agent(SQLStore(engine), meet)
    results = await asyncio.gather(*(shared.run("hi", conversation_id=str(n)) for n in range(40)))
    engine.dispose()
    assert {result.text for result in results} == {"3"}


async def test_a_failed_run_keeps_the_record_of_its_tools(url):
    store = SQLStore(url, wait=0)
    model = ScriptedModel([call("echo", text="charged"), RuntimeError("down")])
    failing = Agent(model, name="a", tools=[echo], conversation_store=store)
    with pytest.raises(RuntimeError):
        await failing.run("Pay", conversation_id="c")
    result = await agent(store).run("And?", conversation_id="c")
    assert result.messages[2].parts[0].content == "charged"


def test_a_decision_delivered_twice_at_once_runs_the_tool_once(url, fork, tmp_path):
    def refund(text: str) -> None:
        (tmp_path / f"refund-{uuid.uuid4()}").touch()

    shared = agent(SQLStore(url), refund, needs_approval=True)
    (pending,) = shared.run_sync("Refund", conversation_id="c").pending_approvals
    together = multiprocessing.get_context("fork").Barrier(3)

    def deliver():
        together.wait()
        with contextlib.suppress(ConfigurationError):
            shared.run_sync(conversation_id="c", decisions={pending.id: True})

    succeed(*[fork(deliver) for _ in range(3)])
    assert len(list(tmp_path.glob("refund-*"))) == 1


def test_a_killed_process_frees_its_conversation_and_its_call_is_not_repeated(url, fork):
    store = SQLStore(url, lease=0.3)

    def die(text: str) -> None:
        os.kill(os.getpid(), signal.SIGKILL)

    fork(lambda: agent(store, die).run_sync("Pay", conversation_id="c")).join(60)

    result = agent(store).run_sync("And?", conversation_id="c")
    assert [message.role for message in result.messages[:3]] == ["user", "assistant", "tool"]
    assert "unknown" in result.messages[2].parts[0].content


def test_a_frozen_holder_that_lost_its_lease_writes_nothing(url, fork):
    ours, theirs = multiprocessing.Pipe()

    def freeze(text: str) -> None:
        theirs.send("in the tool")
        theirs.recv()

    def hold():
        with pytest.raises(ConversationBusy, match="lease ran out"):
            agent(SQLStore(url, lease=1.5), freeze).run_sync("Slow", conversation_id="c")

    child, store = fork(hold), SQLStore(url)
    assert ours.poll(60)
    with connect(url) as connection:
        # Frozen in the middle of a renewal, the child would keep SQLite's lock on the whole file.
        if connection.dialect.name == "sqlite":
            connection.exec_driver_sql("BEGIN EXCLUSIVE")
        os.kill(child.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    ours.send("go on, once thawed")
    result = agent(store).run_sync("Next", conversation_id="c")
    os.kill(child.pid, signal.SIGCONT)

    succeed(child)
    assert stored(store) == result.messages


async def test_a_live_holder_keeps_its_lease_even_with_a_blocked_loop(url):
    store = SQLStore(url, lease=0.6, wait=0.05)
    rival = agent(SQLStore(url, wait=1))
    async with store.open("c"):
        with pytest.raises(ConversationBusy, match="after 1 s"):
            rival.run_sync("Elsewhere", conversation_id="c")
        with pytest.raises(ConversationBusy):
            await agent(store).run("Here", conversation_id="c")
        with pytest.raises(ConversationBusy):
            await store.delete("c")
        assert await store.read("c") == []
    assert (await rival.run("Now", conversation_id="c")).text == "1"


async def test_a_run_cancelled_at_any_moment_frees_its_conversation(url):
    shared, rival = agent(SQLStore(url), echo), SQLStore(url, wait=0)
    for moment in range(25):
        runs = [asyncio.create_task(shared.run("hi", conversation_id="c")) for _ in range(3)]
        await asyncio.sleep(moment / 2000)
        for run in runs:
            run.cancel()
        await asyncio.wait(runs)
        async with rival.open("c") as held:
            assert not held.messages or not held.messages[-1].tool_calls


@pytest.mark.parametrize("by_scope", [False, True])
async def test_a_run_cancelled_while_it_lets_go_ends_with_its_conversation_free(url, by_scope):
    engine, loop = sa.create_engine(url, poolclass=sa.NullPool), asyncio.get_running_loop()

    @sa.event.listens_for(engine, "before_cursor_execute")
    def cancel_at_the_release(connection, cursor, statement, *_):
        if statement.startswith("DELETE"):
            loop.call_soon_threadsafe(scope.cancel if by_scope else run.cancel)
            time.sleep(0.1)

    async def serve():
        with scope:
            return await agent(SQLStore(engine)).run("hi", conversation_id="c")

    scope, run = anyio.CancelScope(), asyncio.create_task(serve())
    with mock.patch.object(loop, "call_soon", wraps=loop.call_soon) as call_soon:
        await asyncio.wait([run])
    assert scope.cancelled_caught if by_scope else run.cancelled()
    assert call_soon.call_count < 300  # The loop did not spin meanwhile.
    async with SQLStore(url, wait=0).open("c") as held:
        assert held.messages[0] == Message.user("hi")


def test_a_run_whose_loop_was_closed_frees_its_conversation(url, fork):
    async def hold(store, held):
        async with store.open("c"):
            held.set()
            await asyncio.Event().wait()

    def abandon():
        gc.collect()  # Earlier tests' connections, which a forked child drops unclosed.
        errors, loop, held, store = [], asyncio.new_event_loop(), asyncio.Event(), SQLStore(url)
        sys.unraisablehook = errors.append
        task = loop.create_task(hold(store, held))
        loop.run_until_complete(held.wait())
        loop.close()
        task.get_coro().close()  # As the cycle collector would.
        assert agent(store).run_sync("hi", conversation_id="c").text == "1" and not errors

    succeed(fork(abandon))


def test_connections_that_the_server_dropped_are_replaced(url):
    if isinstance(url, str):
        pytest.skip("SQLite has no server")
    shared = agent(SQLStore(url))
    shared.run_sync("one", conversation_id="c")
    with connect(POSTGRES) as connection:
        mine = "FROM pg_stat_activity WHERE application_name = %(application_name)s"
        connection.exec_driver_sql(f"SELECT pg_terminate_backend(pid, 5000) {mine}", {**url.query})
    assert shared.run_sync("two", conversation_id="c").text == "3"


@pytest.mark.parametrize("memory", ["sqlite://", "sqlite:///:memory:"])
def test_an_in_memory_database_is_one_for_all_threads(memory):
    store = SQLStore(memory)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        runs = [agent(store, echo).run(str(n), conversation_id="c") for n in range(8)]
        list(pool.map(asyncio.run, runs))
    assert len(whole_turns(stored(store))) == 8


def test_an_engine_that_begins_its_own_transactions_still_commits(tmp_path):
    engine = sa.create_engine(f"sqlite:///{tmp_path}/db", poolclass=sa.NullPool)
    sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    agent(SQLStore(engine)).run_sync("one", conversation_id="c")
    assert stored(SQLStore(engine.url))[0] == Message.user("one")


@pytest.fixture
def long_history(url):
    """700 saves of two messages each, in the conversation `c`."""
    messages = [Message.user(str(number)) for number in range(1400)]
    rows = [
        {"conversation": "c", "batch": n, "messages": dump_messages(messages[2 * n : 2 * n + 2])}
        for n in range(700)
    ]
    with connect(url) as connection:
        metadata.create_all(connection)
        connection.execute(metadata.tables["agent_otel_messages"].insert(), rows)
    return messages


async def test_the_tail_of_a_long_conversation_is_read_alone(url, long_history):
    with connect(url) as connection:
        connection.exec_driver_sql("UPDATE agent_otel_messages SET messages = '' WHERE batch = 0")
    async with SQLStore(url).open("c") as held:
        await held.append([Message.user("new")])
        for start in (1399, 900, 899, 2):
            tail = await held.recent(lambda message, start=start: message.text == str(start))
            assert tail == long_history[start:]


async def test_a_long_conversation_is_whole_after_its_block_and_its_deletion(url, long_history):
    store, holds = SQLStore(url), []
    for _ in range(3):
        async with store.open("c") as held:
            holds.append(held)
    async with store.open("c") as held:
        await held.append([Message.user("later")])

    assert holds[0].messages == await holds[1].recent(lambda _: False) == long_history
    await store.delete("c")
    assert holds[2].messages == long_history


async def test_a_history_with_rows_removed_by_hand_gives_all_that_is_left(url, long_history):
    with connect(url) as connection:
        connection.exec_driver_sql(
            "DELETE FROM agent_otel_messages WHERE batch < 5 OR batch BETWEEN 10 AND 689"
        )
    async with SQLStore(url).open("c") as held:
        assert await held.recent(lambda _: False) == long_history[10:20] + long_history[1380:]


async def test_a_history_that_another_process_deleted_is_never_given_in_part(url, long_history):
    async with SQLStore(url).open("c") as held:
        pass
    await SQLStore(url).delete("c")
    with pytest.raises(AgentError, match="deleted"):
        len(held.messages)


async def test_nothing_is_stored_after_a_save_that_failed_until_it_is_made_good(tmp_path):
    engine, refuse = sa.create_engine(f"sqlite:///{tmp_path}/db", poolclass=sa.NullPool), {"a", "b"}

    @sa.event.listens_for(engine, "before_execute")
    def fail_once(connection, statement, many, values, options):
        for text in list(refuse):
            if f'"{text}"' in values.get("messages", ""):
                refuse.remove(text)
                raise OSError("disk full")

    store = SQLStore(engine)
    async with store.open("c") as held:
        with pytest.raises(OSError, match="disk full"):
            await held.append([Message.user("a")])
        await held.append([Message.user("a")])
        with pytest.raises(OSError, match="disk full"):
            await held.append([Message.user("b")])
        with pytest.raises(AgentError, match="those before them"):
            await held.append([Message.user("c")])
    assert await store.read("c") == [Message.user("a")]


async def test_a_locked_sqlite_file_is_waited_for(tmp_path):
    url = f"sqlite:///{tmp_path}/db?timeout=0.01"
    store = SQLStore(url)
    async with store.open("c") as held:
        with connect(url) as connection:
            connection.exec_driver_sql("BEGIN EXCLUSIVE")
            saving = asyncio.create_task(held.append([Message.user("one")]))
            await asyncio.sleep(0.1)
        await saving
    assert len(await store.read("c")) == 1


def test_a_tenant_schema_keeps_its_conversations_apart(url):
    engine, schema = sa.create_engine(url, poolclass=sa.NullPool), f"A :b% {uuid.uuid4().hex}"
    if engine.name == "sqlite":
        attach = f"ATTACH '{engine.url.database}.tenant' AS \"{schema}\""
        sa.event.listen(engine, "connect", lambda driver, _: driver.execute(attach))
    else:
        with engine.begin() as connection:
            connection.execute(sa.schema.CreateSchema(schema))
    tenant = SQLStore(engine.execution_options(schema_translate_map={None: schema}))

    agent(SQLStore(engine)).run_sync("secret", conversation_id="c")
    agent(tenant).run_sync("mine", conversation_id="c")

    assert [stored(store)[0].text for store in (SQLStore(engine), tenant)] == ["secret", "mine"]
    if engine.name == "postgresql":
        with engine.begin() as connection:
            connection.execute(sa.schema.DropSchema(schema, cascade=True))


def test_a_child_forked_during_a_sqlite_write_can_write(tmp_path, fork):
    url, writing = f"sqlite:///{tmp_path}/db", threading.Event()
    engine = sa.create_engine(url, poolclass=sa.NullPool)
    sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))

    @sa.event.listens_for(engine, "commit")
    def dawdle(connection):
        writing.set()
        time.sleep(0.05)

    parent = threading.Thread(target=asyncio.run, args=[SQLStore(engine).delete("c")])
    parent.start()
    writing.wait()
    succeed(fork(lambda: agent(SQLStore(url, timeout=5)).run_sync("hi", conversation_id="d")))
    parent.join()


def test_a_fork_waits_until_a_dropped_stores_connection_is_closed(tmp_path, fork):
    """SQLite holds a mutex while it closes, on which a child would wait for ever."""
    own, began, ended = [], threading.Event(), threading.Event()

    def opened(connection, _):
        own.append(connection)

    def dawdle(connection, _):
        if connection in own:
            began.set()
            time.sleep(0.1)
            ended.set()

    sa.event.listen(sa.Pool, "connect", opened)
    sa.event.listen(sa.Pool, "close", dawdle)
    try:
        asyncio.run(SQLStore(f"sqlite:///{tmp_path}/db").read("c"))
        assert began.wait(30)  # Its idle threads end, and the last of them closes it.
        succeed(fork(lambda: sys.exit(not ended.is_set())))
    finally:
        sa.event.remove(sa.Pool, "connect", opened)
        sa.event.remove(sa.Pool, "close", dawdle)


def test_a_thread_saves_after_the_main_thread_has_returned(tmp_path):
    """Even a save that is cancelled just before the process exits."""
    url = f"sqlite:///{tmp_path}/db"
    script = f"""if True:
        import asyncio, threading
        from agent_otel import Message
        from agent_otel.sql import SQLStore

        async def save():
            threading.main_thread().join()
            async with SQLStore({url!r}).open("c") as held:
                await held.append([Message.user("one")])
                asyncio.current_task().cancel()
                await held.append([Message.user("two")])

        threading.Thread(target=asyncio.run, args=[save()]).start()
    """
    subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert len(stored(SQLStore(url))) == 2


@pytest.mark.parametrize(
    "database",
    [
        "conversations.db",
        Path("conversations.db"),
        "mysql://u:secret@h/d",
        "postgresql+asyncpg://u:secret@h/d",
        "postgresql://u:secret@h:port/d",
        sa.create_engine("sqlite://", poolclass=sa.SingletonThreadPool),
    ],
)
def test_a_database_that_cannot_work_is_refused_at_once(database):
    with pytest.raises(ConfigurationError, match="sqlite://") as caught:
        SQLStore(database)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "value"),
    [("wait", "60"), ("wait", -1), ("timeout", "5"), ("timeout", 0), ("lease", None)],
)
def test_a_time_that_cannot_work_is_named(name, value):
    with pytest.raises(ConfigurationError, match=f"{name}={value!r}"):
        SQLStore("sqlite://", **{name: value})


async def test_none_is_no_limit_on_waiting(url):
    store, other = (SQLStore(url, wait=None, timeout=None) for _ in range(2))
    async with store.open("c"):
        runs = [agent(each, echo).run("one", conversation_id="c") for each in (store, other)]
        both = asyncio.gather(*runs)
        await asyncio.sleep(0.2)
        assert not both.done()
    await both
    assert whole_turns(await store.read("c")) == ["one", "one"]
