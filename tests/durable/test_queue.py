"""What `send` carries and `get` gives, with Celery running each task in the caller."""

import asyncio

import pytest
from celery import Celery

from agent_otel import (
    AgentError,
    AlreadyDecided,
    ApprovalPending,
    Approve,
    Budget,
    ConfigurationError,
    Deny,
    tool,
)
from agent_otel.celery import AgentQueue
from agent_otel.sql import SQLStore
from agent_otel.testing import ScriptedModel, call

from ..runtime.support import JsonStore, add, scripted, told


@pytest.fixture
def app():
    with Celery(broker="memory://", set_as_current=False) as made:
        made.conf.task_always_eager = True
        yield made


def careful():
    script = [call("add", a=1, b=2), lambda request: told(request.messages)[0], "Anything else?"]
    return scripted(*script, tools=[tool(add, needs_approval=True)], conversation_store=JsonStore())


@pytest.mark.parametrize("same_id", [False, True])
@pytest.mark.parametrize("prompt", [None, "go"])
@pytest.mark.parametrize(
    ("decision", "said"),
    [(True, "3"), (False, "denied"), (Approve({"a": 5, "b": 2}), "7"), (Deny("No sums."), "sums")],
)
def test_decisions_resume_a_pause(app, decision, said, prompt, same_id):
    queue = AgentQueue(app, [careful()])
    first = queue.send("support", "go", conversation_id="c")
    [pending] = first.get()["pending_approvals"]
    second = queue.send(
        "support",
        prompt,
        conversation_id="c",
        invocation_id=first.invocation_id if same_id else None,
        decisions={pending["id"]: decision},
    )
    assert said in second.get()["text"] and second.task.id != first.task.id == first.invocation_id


def test_a_refusal_reaches_the_caller_as_its_own_type(app):
    queue = AgentQueue(app, [careful()])
    queue.send("support", "go", conversation_id="c")
    with pytest.raises(ApprovalPending) as raised:
        queue.send("support", "Any news?", conversation_id="c").get()
    [pending] = raised.value.pending_approvals
    assert (pending.name, pending.arguments) == ("add", {"a": 1, "b": 2})

    with pytest.raises(ConfigurationError, match="Cannot approve"):
        queue.send("support", conversation_id="c", decisions={pending.id: Approve({})}).get()
    queue.send("support", conversation_id="c", decisions={pending.id: True})
    with pytest.raises(AlreadyDecided):
        queue.send("support", conversation_id="c", decisions={pending.id: True}).get()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "conversation_id"),
        ({"prompt": "go", "decisions": {"x": True}}, "conversation_id"),
        ({"conversation_id": "c", "decisions": {"x": "no"}}, "use True, False"),
        ({"prompt": ["go"]}, "is a string"),
    ],
)
def test_what_no_worker_could_run_is_refused_before_it_is_queued(app, arguments, message):
    with pytest.raises(ConfigurationError, match=message):
        AgentQueue(app).send("support", **arguments)


async def test_a_run_outwaits_whoever_holds_its_conversation_and_not_on_its_budget(app, traces):
    store = SQLStore("sqlite://", wait=0.2)
    queue = AgentQueue(app, [scripted("Hi.", conversation_store=store, budget=Budget(seconds=1))])
    async with store.open("c"):
        send = asyncio.to_thread(queue.send, "support", "go", conversation_id="c")
        sending = asyncio.create_task(send)
        await asyncio.sleep(1.2)
    assert (await sending).get()["text"] == "Hi."
    assert len(traces.all("invoke_agent support")) <= 2


def test_a_message_from_the_first_release_runs(app):
    AgentQueue(app, [scripted("Hi.")])
    options = {"conversation_id": "c", "origin": {}, "invocation_id": "r"}
    task = app.tasks["agent_otel.run"].apply_async(("support", "go", options), task_id="r")
    assert task.get()["text"] == "Hi."


def test_each_task_gets_its_tenants_agent(app):
    stores = {"acme": JsonStore(), "bolt": JsonStore()}

    def for_tenant(agent, deps):
        return agent.replace(model=ScriptedModel([deps]), conversation_store=stores[deps])

    queue = AgentQueue(app, [scripted(conversation_store=JsonStore())], prepare=for_tenant)
    for tenant, store in stores.items():
        queued = queue.send("support", "go", conversation_id="c", invocation_id="r", deps=tenant)
        assert [queued.get()["text"]] == store.texts()[1:] == [tenant]
    with pytest.raises(AgentError, match="failed with KeyError") as raised:
        queue.send("support", "go", deps="secret").get()
    assert raised.value.__context__ is None


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda agent, deps: None, "must return an Agent"),
        (lambda agent, deps: agent.replace(conversation_store=None), "not add or remove"),
    ],
)
def test_prepare_cannot_take_away_what_makes_a_second_delivery_safe(app, prepare, message):
    queue = AgentQueue(app, [careful()], prepare=prepare)
    with pytest.raises(ConfigurationError, match=message):
        queue.send("support", "go", conversation_id="c").get()


def test_get_says_when_celery_keeps_no_results():
    with Celery(broker="memory://", backend="cache+memory://", set_as_current=False) as app:
        app.conf.task_ignore_result = True
        with pytest.raises(ConfigurationError, match="task_ignore_result"):
            AgentQueue(app).send("support", "go").get(1)
