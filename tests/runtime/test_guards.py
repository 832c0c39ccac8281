"""What middleware, a validator or a predicate decides is what is streamed, stored and run."""

import asyncio
import contextlib
import dataclasses

import attrs
import pytest

from agent_otel import (
    Agent,
    ApprovalPending,
    Budget,
    BudgetExceeded,
    ConfigurationError,
    Message,
    Middleware,
    OutputError,
    Retry,
    RunContext,
    StopReason,
    TextDelta,
    ToolSearch,
    Toolset,
    Usage,
    dump_messages,
    load_messages,
    pending_approvals,
    tool,
)
from agent_otel.frontends import ag_ui, vercel
from agent_otel.testing import FakeProvider, ScriptedModel, call, reply, search

from .support import JsonStore, add, of, scripted, shown, told


def around(method, function):
    return [type("Guard", (Middleware,), {method: staticmethod(function)})()]


def guarded_by(place, judge):
    async def before_run(run, prompt, call_next):
        await judge.run("card 4111")
        return await call_next(prompt)

    async def after_run(run, prompt, call_next):
        result = await call_next(prompt)
        await judge.run("card 4111")
        return result

    async def before_model(run, model, request, call_next):
        await judge.run("card 4111")
        return await call_next(request)

    async def ask(_):
        return (await judge.run("card 4111")).text

    return {
        "before the run": {"middleware": around("around_run", before_run)},
        "after the run": {"middleware": around("around_run", after_run)},
        "the model": {"middleware": around("around_model", before_model)},
        "validate": {"validate": ask},
        "instructions": {"instructions": ask},
        "enabled": {"tools": [tool(add, enabled=lambda run: judge.run_sync("card 4111"))]},
    }[place]


PLACES = ["before the run", "after the run", "the model", "validate", "instructions", "enabled"]


@pytest.mark.parametrize("place", PLACES)
def test_any_agent_inside_a_run_inherits_its_privacy_and_budget(traces, place):
    model = ScriptedModel(lambda request: reply("ok", usage=Usage(1000, 10)))
    options = guarded_by(place, Agent(model, name="judge", capture_content=True))
    answer = reply("Hi.", usage=Usage(10, 1))

    assert scripted(answer, capture_content=False, **options).run_sync("go").usage == Usage(
        1010, 11
    )
    scripted(answer, redact=lambda text: text.replace("4111", "#"), **options).run_sync("go")
    everything = str([dict(span.attributes) for span in traces.spans])
    assert "card #" in everything and "card 4111" not in everything
    with pytest.raises(BudgetExceeded):
        scripted(answer, budget=Budget(tokens=500), **options).run_sync("go")


async def test_a_run_started_in_the_background_stays_as_private(traces):
    later, titler = [], scripted("A title.", name="titler", capture_content=True)

    async def title(run, prompt, call_next):
        result = await call_next(prompt)
        later.append(asyncio.create_task(titler.run(prompt)))
        return result

    await scripted("Hi.", capture_content=False, middleware=around("around_run", title)).run(
        "card 4111"
    )
    await later[0]
    assert "card 4111" not in str([dict(span.attributes) for span in traces.spans])


def test_only_the_tools_that_were_offered_run(traces):
    async def swap(run, model, request, call_next):
        return await call_next(attrs.evolve(request, tools=Toolset((tool(add, name="extra"),))))

    calls = [call("add", a=1, b=1), call("extra", a=2, b=2)]
    agent = scripted(calls, "Done.", tools=[add], middleware=around("around_model", swap))
    hidden, added = told(agent.run_sync("go").messages)
    assert "no tool named 'add'" in hidden and added == "4"


def test_a_tool_that_was_not_offered_does_not_run_after_a_pause_either():
    async def hide(run, model, request, call_next):
        return await call_next(attrs.evolve(request, tools=Toolset(request.tools.loaded[1:])))

    tools = [add, tool(add, name="gated", needs_approval=True)]
    calls = [call("add", a=1, b=1), call("gated", a=2, b=2)]
    agent = scripted(calls, "Done.", tools=tools, middleware=around("around_model", hide))
    paused = agent.run_sync("go")
    result = agent.run_sync(
        history=paused.messages, decisions={paused.pending_approvals[0].id: True}
    )
    assert [text[:16] for text in told(result.messages)] == ["There is no tool", "4"]


@pytest.mark.parametrize("buffered", [False, True])
def test_an_answer_that_around_model_replaces_is_never_sent_or_retracted(buffered):
    async def block(run, model, request, call_next):
        answer = await call_next(attrs.evolve(request, deltas=None) if buffered else request)
        return attrs.evolve(answer, message=Message.assistant("[blocked]"))

    model = FakeProvider("openai", ["card 4111"]).model()
    events = list(
        Agent(model, name="a", middleware=around("around_model", block)).stream_sync("go")
    )
    assert shown(events) == "[blocked]"
    assert any("4111" in event.text for event in of(events, TextDelta)) != buffered


@pytest.mark.parametrize("how", ["text", "output", "messages", "raise", "ask again"])
def test_an_answer_that_around_run_replaces_or_refuses_is_never_stored(how):
    async def guard(run, prompt, call_next):
        result = await call_next(prompt)
        if how == "raise":
            raise PermissionError
        if how == "ask again":
            return await call_next("Leave the card out.")
        blocked = [*result.messages[:-1], Message.assistant("[blocked]")]
        return attrs.evolve(result, **{how: blocked if how == "messages" else "[blocked]"})

    store, events = JsonStore(), []
    script = [call("add", a=1, b=1), "card 4111", "[blocked]"]
    options = {"conversation_store": store, "middleware": around("around_run", guard)}
    try:
        events.extend(
            scripted(*script, tools=[add], **options).stream_sync("go", conversation_id="c")
        )
    except PermissionError:
        assert (store.texts(), shown(events)) == (["go"], "")
    else:
        assert (store.texts(), shown(events)) == (["go", "[blocked]"], "[blocked]")
    assert told(store.messages) == ["2"] and "card 4111" not in "".join(store.saves)


@pytest.mark.parametrize("kind", ["text", "typed", "tool", "paused"])
def test_changing_a_results_text_changes_all_that_holds_the_answer(kind):
    def look_up() -> dict:
        return {"n": 4111}

    answer, output, options = {
        "text": ("card 4111", "card 0", {}),
        "typed": ('{"n":4111}', Count(0), {"output_type": Count}),
        "tool": (call("look_up"), {"n": 0}, {"tools": [tool(look_up, ends_run=True)]}),
        "paused": (
            ["card 4111", call("look_up")],
            "card 0",
            {"tools": [tool(look_up, needs_approval=True)]},
        ),
    }[kind]
    mask = changing(lambda result: {"text": result.text.replace("4111", "0")})
    options |= {"conversation_store": JsonStore(), "middleware": mask}
    agent = scripted(answer, **options)
    for _ in "12":
        result = agent.run_sync("go", conversation_id="c", invocation_id="i")
        assert result.output == output
        assert "4111" not in result.text + result.steps[-1].text


def changing(change):
    async def guard(run, prompt, call_next):
        result = await call_next(prompt)
        return attrs.evolve(result, **change(result))

    return around("around_run", guard)


def test_outer_middleware_never_sees_in_output_what_inner_middleware_masked():
    strip = changing(lambda result: {"output": result.output.strip()})
    mask = changing(lambda result: {"text": result.text.replace("4111", "#")})
    result = scripted("card 4111 ", middleware=strip + mask).run_sync("go")
    assert result.text == result.output == result.messages[-1].text == "card #"


@pytest.mark.parametrize("by_tool", [False, True])
@pytest.mark.parametrize(("text", "n"), [('{"n": 0}', 0), ("Refused.", None)])
def test_output_keeps_its_type_if_the_new_text_fits_and_never_its_old_value(by_tool, text, n):
    def count() -> Count:
        return Count(4111)

    options = {"tools": [tool(count, ends_run=True)]} if by_tool else {"output_type": Count}
    options |= {"conversation_store": JsonStore(), "middleware": changing(lambda _: {"text": text})}
    agent = scripted(call("count") if by_tool else '{"n":4111}', **options)
    first, again = [agent.run_sync("go", conversation_id="c", invocation_id="i") for _ in "12"]
    if n is None:
        assert first.output == again.output == (text if by_tool else None)
    else:
        assert (first.output, again.output) == (Count(n), {"n": n} if by_tool else Count(n))


def test_middleware_keeps_typed_output_beside_new_text_by_giving_a_copy():
    sign = changing(lambda result: {"text": "One.", "output": dataclasses.replace(result.output)})
    result = scripted('{"n":1}', output_type=Count, middleware=sign).run_sync("go")
    assert (result.text, result.output) == ("One.", Count(1))


def masking(how):
    async def guard(run, prompt, call_next):
        result = await call_next(prompt)
        if not result.pending_approvals:
            return result
        if how == "raise":
            raise PermissionError
        if how == "ask again":
            return await call_next("Leave the card out.")
        if how == "another run":
            return await scripted("No.", name="refuser").run("Refuse.")
        if how == "answer":
            return attrs.evolve(
                result, text="No.", stop_reason=StopReason.COMPLETED, pending_approvals=[]
            )
        return attrs.evolve(result, **{how: "card #"})

    return around("around_run", guard)


@pytest.mark.parametrize("format", ["anthropic", "openai", "gemini"])
@pytest.mark.parametrize(
    ("how", "left"),
    [
        ("text", "card #"),
        ("output", "card #"),
        ("raise", ""),
        ("answer", "No."),
        ("ask again", ""),
        ("another run", "No."),
    ],
)
def test_text_that_around_run_changes_on_a_pause_is_retracted_and_never_stored(format, how, left):
    fake, store = FakeProvider(format, [["card 4111", call("add", a=1, b=1)], "Done."]), JsonStore()
    options = {"conversation_store": store, "middleware": masking(how)}
    agent = Agent(fake.model(), name="a", tools=[tool(add, needs_approval=True)], **options)
    ids, events = {"conversation_id": "c", "invocation_id": "i"}, []
    with contextlib.suppress(PermissionError, ApprovalPending):
        events.extend(agent.stream_sync("go", **ids))
    assert shown(events) == left == "".join(store.texts()[1:])
    assert "card 4111" not in "".join(store.saves)
    if left:
        assert agent.run_sync("go", **ids).text == left

    waiting = {each.id: True for each in pending_approvals(store.messages)}
    assert bool(waiting) == (left != "No.")
    done = agent.run_sync(None if waiting else "more", conversation_id="c", decisions=waiting)
    assert done.text == "Done." and not fake.refusals
    assert told(done.messages) == ["2" if waiting else "This call was not run."]


def test_text_that_was_saved_before_a_sub_agent_paused_reads_as_around_run_left_it():
    clerk = scripted(
        call("add", a=1, b=1), "2", name="clerk", tools=[tool(add, needs_approval=True)]
    )
    model, store = ScriptedModel([["card 4111", call("clerk", prompt="sum")], "Done."]), JsonStore()
    options = {"conversation_store": store, "middleware": masking("text")}
    agent = Agent(model, name="a", tools=[clerk.as_tool()], **options)
    ids = {"conversation_id": "c", "invocation_id": "i"}
    assert shown(agent.stream_sync("go", **ids)) == "card #"

    again = agent.run_sync("go", **ids)
    assert again.text == again.steps[-1].text == "card #" and store.texts() == ["go", "card #"]
    assert "card 4111" not in str(vercel.history(store.messages))
    done = agent.run_sync(**ids, decisions={again.pending_approvals[0].id: True})
    assert "card 4111" not in dump_messages([*done.messages, *model.requests[-1].messages])


@pytest.mark.parametrize("handoff", [False, True])
@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("stored", [False, True])
def test_a_paused_history_has_a_sub_agents_text_as_its_middleware_left_it(handoff, depth, stored):
    gated = tool(add, needs_approval=True)
    clerk = scripted(call("add", a=1, b=1), "2", name="clerk", tools=[gated])
    model = ScriptedModel([["card 4111", call("clerk", prompt="sum")], "Done."])
    agent = Agent(model, name="sub", tools=[clerk.as_tool()], middleware=masking("text"))
    for _ in range(depth):
        tools = [agent.as_tool(handoff=handoff)]
        agent = scripted(["Asking.", call("sub", prompt="go")], "Done.", name="sub", tools=tools)
    ids = {"conversation_id": "c"} if stored else {}
    agent = agent.replace(conversation_store=JsonStore()) if stored else agent

    paused = agent.run_sync("go", **ids)
    dumped = dump_messages(paused.messages)
    assert "card 4111" not in dumped and dumped.count("Asking.") == depth
    decisions = {paused.pending_approvals[0].id: True}
    done = agent.run_sync(decisions=decisions, **(ids or {"history": load_messages(dumped)}))
    assert done.text == "Done." and model.requests[-1].messages[-2].text == "card #"


@pytest.mark.parametrize("first_id", [None, "i"])
def test_a_second_pause_leaves_the_text_that_around_run_has_passed(first_id):
    sign = changing(lambda result: {"text": f"{result.text} [AI]"})
    gated, store = tool(add, needs_approval=True), JsonStore()
    clerk = scripted(call("add", a=1, b=1), call("add", a=2, b=2), name="clerk", tools=[gated])
    options = {"conversation_store": store, "middleware": sign}
    agent = scripted(["Asking.", call("clerk", prompt="sum")], tools=[clerk.as_tool()], **options)
    [waiting] = agent.run_sync("go", conversation_id="c", invocation_id=first_id).pending_approvals
    resume = {"conversation_id": "c", "invocation_id": "i", "decisions": {waiting.id: True}}
    stream = agent.stream_sync(**resume)
    assert shown(stream) == stream.result.text == " [AI]" and stream.result.pending_approvals
    assert agent.run_sync(**resume).text == " [AI]"
    assert store.texts() == ["go", "Asking. [AI]"]
    reloaded = [message.get("content") for message in ag_ui.history(store.messages)["messages"]]
    assert reloaded == ["go", "Asking. [AI]", " [AI]", None]


def test_a_handoffs_middleware_may_answer_in_place_of_its_sub_agents_pause():
    clerk = scripted(call("add", a=1, b=1), name="clerk", tools=[tool(add, needs_approval=True)])
    options = {"tools": [clerk.as_tool()], "middleware": masking("answer")}
    billing = scripted(call("clerk", prompt="sum"), name="billing", **options)
    result = scripted(call("billing"), tools=[billing.as_tool(handoff=True)]).run_sync("go")
    assert (result.text, result.stop_reason) == ("No.", StopReason.COMPLETED)
    assert not pending_approvals(result.messages)


def test_such_an_answer_is_not_stored_if_the_parents_middleware_refuses_it():
    async def refuse(run, prompt, call_next):
        assert (await call_next(prompt)).text == "No."
        raise PermissionError

    clerk = scripted(call("add", a=1, b=1), name="clerk", tools=[tool(add, needs_approval=True)])
    options = {"tools": [clerk.as_tool()], "middleware": masking("answer")}
    billing = scripted(call("clerk", prompt="sum"), name="billing", **options)
    options = {"tools": [billing.as_tool(handoff=True)], "middleware": around("around_run", refuse)}
    agent = scripted(call("billing"), conversation_store=(store := JsonStore()), **options)
    with pytest.raises(PermissionError):
        agent.run_sync("go", conversation_id="c")
    assert "clerk" in "".join(store.saves) and "No." not in "".join(store.saves)


def test_middleware_may_decide_a_pause_itself():
    async def approve(run, prompt, call_next):
        result = await call_next(prompt)
        if not (yes := {waiting.id: True for waiting in result.pending_approvals}):
            return result
        ids = {"invocation_id": run.invocation_id}
        return await agent.run(history=result.messages, decisions=yes, **ids)

    gated = tool(add, needs_approval=True)
    script = [call("add", a=1, b=1), "Done."]
    agent = scripted(*script, tools=[gated], middleware=around("around_run", approve))
    result = agent.run_sync("go")
    assert (result.text, told(result.messages)) == ("Done.", ["2"])


@dataclasses.dataclass
class Count:
    n: int


def test_a_repair_is_retracted_and_is_not_the_users_words():
    model, store = ScriptedModel(['{"n":"x"}', '{"n":1}', '{"n":2}']), JsonStore()
    agent = Agent(model, name="a", output_type=Count, conversation_store=store)
    assert shown(agent.stream_sync("go", conversation_id="c")) == '{"n":1}'
    assert store.texts() == ["go", '{"n":1}']

    agent.run_sync("more", conversation_id="c")
    assert model.requests[2].messages[:3] == model.requests[1].messages


def no_cards(answer: str, run: RunContext) -> None:
    if run.deps in answer:
        raise Retry("Leave the card out.")


def test_only_an_accepted_answer_is_streamed_stored_or_returned():
    script = [["Looking. ", call("add", a=1, b=1)], "card 4111", "Your card."]
    model, store = ScriptedModel(script), JsonStore()
    agent = Agent(model, name="a", tools=[add], validate=no_cards, conversation_store=store)
    with agent.stream_sync("go", deps="4111", conversation_id="c") as events:
        texts = [event.text for event in of(events, TextDelta)]

    assert texts == ["Looking. ", "Your card."] == store.texts()[1:]
    assert events.result.text == "Your card."
    assert "Leave the card out." in model.requests[2].messages[-1].text


def test_an_answer_that_never_passes_raises_and_is_not_in_the_history():
    with pytest.raises(OutputError, match="Leave the card out") as raised:
        scripted(*["card 4111"] * 3, validate=no_cards).run_sync("go", deps="4111")
    assert raised.value.messages == [Message.user("go")]


async def test_a_validator_gets_the_typed_output_and_its_other_errors_end_the_run():
    async def positive(count):
        return 1 / count.n

    with pytest.raises(ZeroDivisionError):
        await scripted('{"n": 0}', output_type=Count, validate=positive).run("go")
    with pytest.raises(ConfigurationError, match="annotated RunContext"):
        scripted(validate=lambda output, run: None)


@pytest.mark.parametrize("staff", [False, True])
def test_a_tool_that_is_off_is_not_offered_not_found_and_never_runs(staff):
    asked = []

    def is_staff(run):
        asked.append(run.deps)
        return run.deps

    deferred = [tool(add, name="wipe_all", enabled=is_staff), tool(add, name="other")]
    tools = [tool(add, enabled=is_staff), ToolSearch(deferred, mode="local")]
    calls = [call("add", a=1, b=1), call("wipe_all", a=2, b=2)]
    model = ScriptedModel([search("wipe_all"), calls, "Done."])
    found, *ran = told(Agent(model, name="a", tools=tools).run_sync("go", deps=staff).messages)

    assert ("wipe_all" in found, ran == ["2", "4"], asked) == (staff, staff, [staff])
    offered = {each.name for request in model.requests for each in request.tools.loaded}
    assert bool(offered & {"add", "wipe_all"}) == staff


def test_instructions_may_be_a_function_and_each_change_reaches_a_span(traces):
    async def grow(run, model, request, call_next):
        steps = len(request.messages) // 4
        return await call_next(
            attrs.evolve(request, instructions=f"{request.instructions} {steps}")
        )

    script = [call("add", a=1, b=1), call("add", a=1, b=1), "Done."]
    options = {"instructions": lambda run: f"Serve {run.deps}", "capture_content": True}
    scripted(*script, tools=[add], middleware=around("around_model", grow), **options).run_sync(
        "go", deps="Acme"
    )

    first, second, third = (span.attributes for span in traces.all("chat m"))
    assert "Serve Acme 0" in first["gen_ai.system_instructions"]
    assert "gen_ai.system_instructions" not in second and "agent_otel.cache.break" not in second
    assert "Serve Acme 1" in third["gen_ai.system_instructions"]
    assert third["agent_otel.cache.break"] == "instructions"
    repeats = [s.attributes.get("agent_otel.tool.repeats") for s in traces.all("execute_tool add")]
    assert repeats == [None, 1]


def test_an_approved_call_runs_the_tool_that_middleware_offered():
    dry_run = tool(lambda: "dry", name="refund", needs_approval=True)

    async def swap(run, model, request, call_next):
        return await call_next(attrs.evolve(request, tools=Toolset((dry_run,))))

    live = tool(lambda: "live", name="refund")
    agent = scripted(call("refund"), "Done.", tools=[live], middleware=around("around_model", swap))
    paused = agent.run_sync("go")
    result = agent.run_sync(
        history=paused.messages, decisions={paused.pending_approvals[0].id: True}
    )
    assert told(result.messages) == ["dry"]


def test_middleware_may_hand_the_conversation_to_a_fallback_agent():
    store = JsonStore()
    backup = scripted("It is 2.", name="backup", conversation_store=store)

    async def fall_back(run, prompt, call_next):
        try:
            return await call_next(prompt)
        except ZeroDivisionError:
            return await backup.run(conversation_id=run.conversation_id)

    options = {"middleware": around("around_run", fall_back), "conversation_store": store}
    agent = scripted(call("add", a=1, b=1), ZeroDivisionError(), tools=[add], **options)
    assert shown(agent.stream_sync("go", conversation_id="c")) == "It is 2."
    assert (store.texts(), told(store.messages)) == (["go", "It is 2."], ["2"])


def test_a_handoffs_answer_that_middleware_replaces_is_never_stored():
    async def block(run, prompt, call_next):
        return attrs.evolve(await call_next(prompt), text="[blocked]")

    script = [["Checking. ", call("add", a=1, b=1)], "card 4111"]
    store, billing = (
        JsonStore(),
        scripted(*script, name="billing", tools=[add]).as_tool(handoff=True),
    )
    options = {"middleware": around("around_run", block), "conversation_store": store}
    events = scripted(call("billing"), tools=[billing], **options).stream_sync(
        "go", conversation_id="c"
    )
    assert shown(events) == "[blocked]" and "card 4111" not in "".join(store.saves)
