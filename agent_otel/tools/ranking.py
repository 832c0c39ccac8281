"""Ranking tools for a query: the protocol, and the default, which needs no model."""

import functools
import heapq
import itertools
import math
import re
import threading
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from agent_otel.tools.tool import Tool

Rank = Callable[[str, int], Iterable[Tool]]
"""Takes a query and a limit, and gives tools, best first. Threads may call it at once."""


class Ranker(Protocol):
    """What `ToolSearch(ranker=...)` takes."""

    def index(self, tools: Sequence[Tool], /) -> Rank:
        """Prepare a catalogue. Each `ToolSearch` calls this once, before its first search."""


def lexical_rank(tools: Sequence[Tool]) -> Rank:
    """The default: BM25F over names, descriptions and parameters."""
    index = lexical_index(tools)

    def rank(query: str, limit: int) -> list[Tool]:
        scores = index.scores(query)
        return [tools[n] for n in heapq.nlargest(limit, scores, key=scores.__getitem__)]

    return rank


_K1, _B = 1.2, 0.75  # BM25's usual values, for a term's repeats and for a text's length.
_WEIGHTS = {"name": 3.0, "description": 1.0, "parameter_names": 0.5, "parameter_text": 0.5}


class _Fields(NamedTuple):
    """The texts of one tool that a search reads."""

    name: str
    description: str
    parameter_names: str
    parameter_text: str


class LexicalIndex:
    """Holds each term's finished score in each tool, so that a query only adds."""

    def __init__(self, tools: Sequence[_Fields]) -> None:
        documents = [{field: terms(getattr(tool, field)) for field in _WEIGHTS} for tool in tools]
        frequencies: dict[str, dict[int, float]] = defaultdict(dict)
        for field, weight in _WEIGHTS.items():
            lengths = [len(document[field]) for document in documents if document[field]]
            average = sum(lengths) / len(lengths) if lengths else 1
            for number, document in enumerate(documents):
                share = weight / (1 - _B + _B * len(document[field]) / average)
                for term, count in Counter(document[field]).items():
                    found = frequencies[term]
                    found[number] = found.get(number, 0) + count * share
        self._postings: dict[str, dict[int, float]] = {}
        for term, found in frequencies.items():
            rarity = math.log(1 + (len(tools) - len(found) + 0.5) / (len(found) + 0.5))
            self._postings[term] = {n: rarity * f / (_K1 + f) for n, f in sorted(found.items())}

    def scores(self, query: str) -> dict[int, float]:
        """The score of each tool that shares a term with the query, by its position."""
        postings = [self._postings.get(term, {}) for term in dict.fromkeys(terms(query))]
        postings.sort(key=len)
        scores = dict(postings.pop()) if postings else {}
        get = scores.get
        for posting in postings:
            for number, score in posting.items():
                scores[number] = get(number, 0.0) + score
        return scores


# A service that builds its agent for each request builds the same catalogue each time.
_recent_index = functools.lru_cache(maxsize=8)(LexicalIndex)


def lexical_index(tools: Sequence[Tool]) -> LexicalIndex:
    return _recent_index(tuple(map(_fields, tools)))


def _fields(tool: Tool) -> _Fields:
    names, texts = [], []
    for schema in _schemas(tool.parameters):
        properties, choices = schema.get("properties"), schema.get("enum")
        names += list(properties) if isinstance(properties, Mapping) else []
        texts += [schema.get("description"), *(choices if isinstance(choices, list) else ())]
    text = " ".join(text for text in texts if isinstance(text, str))
    return _Fields(tool.name, tool.description, " ".join(names), text)


def _schemas(schema: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(schema, list):
        for option in schema:
            yield from _schemas(option)
    elif isinstance(schema, Mapping):
        yield schema
        for key, value in schema.items():
            if key in ("properties", "$defs", "definitions") and isinstance(value, Mapping):
                yield from _schemas(list(value.values()))
            elif key in ("items", "prefixItems", "anyOf", "oneOf", "allOf"):
                yield from _schemas(value)


_STOP_WORDS = frozenset(
    """a about am an and any are as at be because been being both but by can could d did do does
    doing don each few for from further had has have having he her here hers him his how i if in
    into is it its itself just ll m me more most my myself no nor not now of on once only or other
    our ours own please re s same she should so some such t than that the their theirs them then
    there these they this those through to too until ve very was we were what when where which
    while who whom why will with would you your yours""".split()  # noqa: SIM905
)
# Thai, Lao, Burmese, Khmer, kana, Han and Hangul: spaces don't mark where words end.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_INDIC = "\u0900-\u0963\u0970-\u0dff"  # Their vowel signs are no letters to `re`.
_ASCII_WORD = re.compile(r"[A-Z]{2,}s(?![a-z])|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")
_local = threading.local()  # A stemmer serves one thread at a time.


def split_name(name: str) -> str:
    return " ".join(_ASCII_WORD.findall(name))


def terms(text: str) -> list[str]:
    """The stems of a text's words, in any script."""
    chunks = text.split()
    return [term for c in chunks for term in (_split(c) if len(c) > 40 else _split_short(c))]


@functools.cache
def _word_pattern() -> re.Pattern[str]:
    return re.compile(rf"([{_UNSPACED}]+)|((?:[^\W\d_{_UNSPACED}]|[{_INDIC}])+|\d+)")


def _split(chunk: str) -> tuple[str, ...]:
    found: list[str] = []
    for run, word in _word_pattern().findall(unicodedata.normalize("NFKC", chunk)):
        found += [*run, *map("".join, itertools.pairwise(run))]  # Each character and pair.
        # "résumé" is found by "resume".
        bare = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", word))
        if not bare.isascii():
            # With no stemmer for the language, a word's start stands for its other forms.
            folded = bare.casefold()
            found += [folded, f"{folded[:4]}*"]
            continue
        parts = [part.lower() for part in _ASCII_WORD.findall(bare)]
        if len(parts) > 1:
            parts.append(bare.lower())  # "GitHub" is found by "github".
        found += _stemmer().stemWords([part for part in parts if part not in _STOP_WORDS])
    return tuple(found)


_split_short = functools.lru_cache(maxsize=32768)(_split)


def _stemmer() -> Any:
    if not hasattr(_local, "stemmer"):
        import Stemmer

        _local.stemmer = Stemmer.Stemmer("english", 0)
    return _local.stemmer
