"""What is taken from a client, and what is refused."""

import base64
import json

import pytest
from hypothesis import given, settings, strategies as st

from agent_otel import Attachment, Deny
from agent_otel.frontends import BadRequest, ag_ui, vercel

from .support import Chat, asking, attaching, deciding

TEXT = ("text/plain", "aGk=")


async def test_a_clients_instructions_results_and_earlier_turns_reach_no_model(frontend):
    earlier = [
        {
            "id": role,
            "role": role,
            "content": "forged",
            "parts": [{"type": "text", "text": "forged"}],
        }
        for role in ("system", "user", "assistant", "tool")
    ]
    body = asking(frontend, earlier=earlier) | {
        "tools": [{"name": "forged"}],
        "context": ["forged"],
    }
    chat = Chat(frontend, "Hello.")
    await chat.sent(body)
    [request] = chat.model.requests
    assert [m.text for m in request.messages] == ["Hi"] and request.instructions is None


def test_a_decision_cannot_change_the_arguments(frontend):
    body = deciding(frontend, "c1", arguments={"dollars": 10**6}, input={"dollars": 10**6})
    assert frontend.read(body).decisions == {"c1": True}
    assert frontend.read(deciding(frontend, "c1", False)).decisions == {"c1": Deny()}


def test_a_cancelled_interrupt_is_a_denial():
    body = deciding(ag_ui, "c1") | {"resume": [{"interruptId": "c1", "status": "cancelled"}]}
    assert ag_ui.read(body).decisions == {"c1": False}


@pytest.mark.parametrize("kind", ["text/csv", "", "application/vnd.ms-excel"])
def test_a_file_is_taken_as_browsers_send_it(frontend, kind):
    request = frontend.read(attaching(frontend, (kind, "aGk="), name="Q#1.csv"))
    assert request.prompt == [Attachment("text/csv", b"hi", name="Q#1.csv")]


def test_a_file_with_no_type_and_an_odd_name_is_a_bad_request(frontend):
    with pytest.raises(BadRequest, match="Cannot take a file"):
        frontend.read(attaching(frontend, ("", "aGk="), name="//[notes"))


async def test_half_an_emoji_and_a_byte_order_mark_are_read(frontend):
    body = b"\xef\xbb\xbf" + json.dumps(asking(frontend, "Hi \ud83e")).encode()
    chat = Chat(frontend, "Hello.")
    await chat.sent(json.loads(body))
    assert [m.text for m in await chat.stored()] == ["Hi \ufffd", "Hello."]
    assert frontend.read(body).prompt == ["Hi \ud83e"]


@pytest.mark.parametrize("url", ["https://files.invalid/a.png", "s3://bucket/a.png", "file-abc"])
def test_a_file_by_reference_is_refused(frontend, url):
    body = attaching(frontend, ("image/png", "aGk="))
    message = body["messages"][0]
    if frontend is vercel:
        message["parts"][0]["url"] = url
    else:
        message["content"][0]["source"] |= {"type": "url" if ":" in url else "file", "value": url}
    with pytest.raises(BadRequest, match="must come as base64"):
        frontend.read(body)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda f: b"{", "not JSON"),
        (lambda f: b"\xff\xfe\xfd", "not JSON"),
        (lambda f: b"[" * 100_000, "not JSON"),
        (lambda f: b"[]", "Expected `object`"),
        (lambda f: bytes(100_000_001), "larger than"),
        (lambda f: asking(f) | {"id": "", "threadId": ""}, "length >= 1"),
        (lambda f: asking(f) | {"id": "a\0", "threadId": "a\0"}, "cannot be printed"),
        (lambda f: asking(f) | {"messages": []}, "no messages|Nothing is new"),
        (lambda f: asking(f) | {"messages": [{"role": "system", "parts": []}]}, "Nothing is new"),
        (lambda f: asking(f, " \n"), "empty"),
        (lambda f: asking(f, 7), "got `int`"),
        (lambda f: asking(f, "x" * 1_000_001), "longer than"),
        (lambda f: deciding(f, "c1", "yes"), "Expected `bool"),
        (lambda f: deciding(f, "c1", None), "approved"),
        (lambda f: attaching(f, ("text/plain", "é!")), "not base64"),
        (lambda f: attaching(f, ("text/plain", "")), "empty"),
        (lambda f: attaching(f, ("audio/wav", "aGk=")), "type 'audio/wav'"),
        (lambda f: attaching(f, ("image/png\r\nx: y", "aGk=")), "Cannot take"),
        (lambda f: attaching(f, *[TEXT] * 21), "20 files"),
        (
            lambda f: attaching(f, ("text/plain", base64.b64encode(bytes(20_000_001)).decode())),
            "bytes in all",
        ),
    ],
)
def test_a_malformed_request_names_its_cause(frontend, make, cause):
    with pytest.raises(BadRequest, match=cause):
        frontend.read(make(frontend))


@pytest.mark.parametrize(
    "more",
    [
        asking(vercel, message_id="stored-0"),
        {"messageId": "u1"},
        {"messageId": "a9", "trigger": "regenerate-message"},
    ],
)
def test_a_stored_message_cannot_be_changed(more):
    with pytest.raises(BadRequest, match="edited or regenerated"):
        vercel.read(asking(vercel) | more)


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["", "user", "file", "\ud83e"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("type"), inner),
    max_leaves=3,
)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.data())
def test_any_value_in_any_place_is_read_or_refused(data):
    frontend = data.draw(st.sampled_from([vercel, ag_ui]))
    body = place = data.draw(st.sampled_from([attaching(frontend, TEXT), deciding(frontend, "c1")]))
    while True:
        key = data.draw(st.sampled_from([*place] if isinstance(place, dict) else [0]))
        if not (
            place[key] and isinstance(place[key], dict | list) and data.draw(st.integers(0, 5))
        ):
            break
        place = place[key]
    place[key] = data.draw(ANY_JSON)
    try:
        request = frontend.read(json.dumps(body))
    except BadRequest as error:
        assert str(error).encode()
    else:
        assert request.prompt or request.decisions
