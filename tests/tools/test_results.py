"""The model gets what a tool returned, once and whole, or an error that names its type."""

import collections
import dataclasses
import datetime
import decimal
import enum
import io
import ipaddress
import json
import sqlite3
import types
from contextlib import closing
from pathlib import PurePosixPath
from xml.etree import ElementTree

import attrs
import msgspec
import pydantic
import pytest

from agent_otel import Attachment
from tests.tools.helpers import ask

PNG = b"\x89PNG\r\n\x1a\n" + bytes(500)
DAY = datetime.date(2027, 1, 2)


def returning(value):
    def fetch():
        return value

    return ask(fetch)


class Parcel(pydantic.BaseModel):
    sender: str = pydantic.Field(alias="from")


@pydantic.dataclasses.dataclass
class Letter:
    sender: str = pydantic.Field(alias="from")


class Card(msgspec.Struct, tag=True, rename={"sender": "from"}):
    sender: str


@dataclasses.dataclass
class Box:
    inside: object


@dataclasses.dataclass(slots=True)
class Crate:
    inside: object


@dataclasses.dataclass
class Invoice:
    currency: str = dataclasses.field(default="EUR", init=False)


@dataclasses.dataclass
class Page(dict):
    number: int


@attrs.frozen
class Account:
    name: str
    _password: str


class Size(enum.Enum):
    BIG = "big"


class Money:
    def __str__(self):
        return "$5"


class Order:
    def __repr__(self):
        return "<Order 41>"


class Shelf:
    def __len__(self):
        return 100

    def __str__(self):
        return "a, b, ..."


def rows(query):
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        return database.execute(query).fetchall()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (Box([Parcel(**{"from": "a"})]), {"inside": [{"from": "a"}]}),
        (Letter(**{"from": "a"}), {"from": "a"}),
        (Card("a"), {"type": "Card", "from": "a"}),
        (Account("ann", "secret"), {"name": "ann"}),
        (rows("select 1 as id, 'x' as name"), [{"id": 1, "name": "x"}]),
        (rows("select 1 as id, 2 as id"), [[["id", 1], ["id", 2]]]),
        (collections.namedtuple("Point", "x y")(1, 2), {"x": 1, "y": 2}),
        (types.SimpleNamespace(size=Size.BIG), {"size": "big"}),
        ({"lazy": (n for n in range(2)), "view": {1: 2}.values()}, {"lazy": [0, 1], "view": [2]}),
        ({DAY: decimal.Decimal("1.10"), (1, 2): {3}}, {"2027-01-02": "1.10", "[1,2]": [3]}),
        ({1: "a", "1": "b"}, [[1, "a"], ["1", "b"]]),
        ([float("inf"), float("nan"), 2**70], ["inf", None, 2**70]),
        ([PurePosixPath("/a"), ipaddress.ip_network("10.0.0.0/8")], ["/a", "10.0.0.0/8"]),
        ([pydantic.AnyUrl("https://a.b/"), Money()], ["https://a.b/", "$5"]),
        ({"error": KeyError("k"), "raw": b"\xff"}, {"error": "KeyError: 'k'", "raw": "/w=="}),
        (["\ud83e"], ["\ufffd"]),
        ([Crate((DAY, Size.BIG, 1.5)), None], [{"inside": ["2027-01-02", "big", 1.5]}, None]),
        ([Crate(1.5), Crate({"most": -1e999})], [{"inside": 1.5}, {"inside": {"most": "-inf"}}]),
        ([Box(1), Box(Letter(**{"from": "a"}))], [{"inside": 1}, {"inside": {"from": "a"}}]),
        ([Invoice()], [{"currency": "EUR"}]),
        ([Page(1)], [{"number": 1}]),
    ],
    ids=range(21),
)
def test_data_arrives_whole_as_json(value, expected):
    assert json.loads(returning(value).content) == expected


def test_bytes_and_files_arrive_as_what_they_hold():
    assert returning("é".encode()).content == returning(io.StringIO("é")).content == "é"
    assert returning(io.BytesIO(PNG)).attachments == (Attachment("image/png", PNG),)
    assert returning(b"\xff").content == "data:application/octet-stream;base64,/w=="


def test_an_attachment_at_any_depth_is_attached_once():
    chart = Attachment("image/png", PNG, name="sales.png")
    result = returning({"charts": [Box(chart), chart]})
    assert result.attachments == (chart,)
    label = "[attachment 1: sales.png]"
    assert json.loads(result.content) == {"charts": [{"inside": label}, label]}


def looped():
    items = []
    items += [items, items]
    return items


@pytest.mark.parametrize(
    ("value", "named"),
    [
        (object(), "builtins.object"),
        ({"orders": [Order()]}, "test_results.Order"),
        (Box(Shelf()), "test_results.Shelf"),
        (ElementTree.fromstring('<a b="c"><d/></a>'), "Element"),
        (Order, "builtins.type"),
        (looped(), "of type list"),
        ({"lazy": map(int, ["card 4111"])}, "raised ValueError"),
    ],
    ids=range(7),
)
def test_what_has_no_faithful_form_is_an_error_that_says_the_tool_ran(value, named):
    result = returning(value)
    assert result.is_error
    assert result.content.startswith("The tool ran")
    assert named in result.content
    assert "card 4111" not in result.content


def test_arrays_arrive_whole():
    np = pytest.importorskip("numpy")
    table = np.array([(1, "2027-01-02")], dtype=[("id", "i4"), ("on", "M8[D]")])
    value = {"all": np.arange(2000), "at": np.array([DAY], "M8[ns]"), "table": table}
    assert json.loads(returning(value).content) == {
        "all": list(range(2000)),
        "at": ["2027-01-02T00:00:00.000000000"],
        "table": [{"id": 1, "on": "2027-01-02"}],
    }


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_data_frame_arrives_whole(library):
    frames = pytest.importorskip(library)
    notes = [f"{n} " + "filler " * 20 for n in range(100)]
    frame = frames.DataFrame({"note": notes, "on": [DAY, None] * 50})
    got = json.loads(returning({"frame": frame, "column": frame["note"]}).content)
    assert got["column"] == [row["note"] for row in got["frame"]] == notes
    assert [row["on"] for row in got["frame"][:2]] == ["2027-01-02", None]


def test_a_frames_index_and_gaps_are_kept():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(
        {"shop": ["a", "b"], "n": pd.array([1, None]), "at": pd.to_datetime([DAY, None])}
    ).set_index("shop")
    assert json.loads(returning(frame).content) == [
        {"shop": "a", "n": 1, "at": "2027-01-02T00:00:00"},
        {"shop": "b", "n": None, "at": None},
    ]
    assert json.loads(returning(frame["n"]).content)[0] == {"shop": "a", "n": 1}
