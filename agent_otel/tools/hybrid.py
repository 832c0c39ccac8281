"""Ranking by meaning as well as by words, with a small embedding model (the `hybrid` extra)."""

import contextlib
import functools
import importlib.util
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs

from agent_otel.core import codec
from agent_otel.core.errors import ConfigurationError
from agent_otel.tools.ranking import Rank, lexical_index, split_name
from agent_otel.tools.tool import Tool

_MAX_TOKENS = 256
_GRAPHS = ("onnx/model.onnx", "model.onnx")


@attrs.frozen
class _Files:
    tokenizer: Path
    graph: Path


class HybridRanker:
    """Adds the similarity of sentence embeddings to the lexical score.

    `model` is a Hugging Face repository, or a folder with `tokenizer.json` and `model.onnx`
    (or `onnx/model.onnx`), of a model that is meant for mean pooling. It is loaded by the first
    search. One ranker can serve many catalogues, and remembers the descriptions that it has seen.
    """

    def __init__(self, model: str | os.PathLike[str] = "Xenova/all-MiniLM-L6-v2") -> None:
        if not all(map(importlib.util.find_spec, ("onnxruntime", "tokenizers", "huggingface_hub"))):
            raise ConfigurationError("To use HybridRanker, install agent-otel's `hybrid` extra.")
        self._model = os.path.expanduser(model)
        self._files: _Files | None = None
        is_repository = isinstance(model, str) and model.count("/") == 1 and model[0].isalnum()
        if os.path.isdir(self._model) or not is_repository:
            self._files = _in_folder(Path(self._model))
        self._lock = threading.Lock()
        self._embed: Callable[[str], Any] | None = None

    def __repr__(self) -> str:
        return f"HybridRanker({self._model!r})"

    def index(self, tools: Sequence[Tool], /) -> Rank:
        import numpy as np

        with self._lock:
            if self._embed is None:
                self._embed = _load(self._files or _download(self._model))
                self._embed_tool = functools.lru_cache(maxsize=20_000)(self._embed)
        embed_query, embed_tool = self._embed, self._embed_tool
        vectors = np.stack([embed_tool(f"{split_name(t.name)}: {t.description}") for t in tools])
        lexical = lexical_index(tools)

        def rank(query: str, limit: int) -> list[Tool]:
            # einsum stays on this thread, where `@` would start one for each core.
            scores = np.einsum("ij,j->i", vectors, embed_query(query))
            if words := lexical.scores(query):
                bonus = _lexical_weight(query) / max(words.values())
                scores[list(words)] += np.fromiter(words.values(), float) * bonus
            return [tools[n] for n in np.argsort(-scores, kind="stable")[:limit]]

        return rank


def _lexical_weight(query: str) -> float:
    """An English model gives noise for other scripts, so there the words count for more."""
    letters = [letter for letter in query if letter.isalpha()]
    return 0.2 + sum(letter > "\u024f" for letter in letters) / max(len(letters), 1)


def _in_folder(folder: Path) -> _Files:
    graph = next((folder / name for name in _GRAPHS if (folder / name).is_file()), None)
    if graph is None or not (folder / "tokenizer.json").is_file():
        raise ConfigurationError(
            f"{str(folder)!r} is no folder with tokenizer.json and model.onnx. Give HybridRanker "
            "such a folder, or a Hugging Face repository as 'owner/name'."
        )
    return _Files(folder / "tokenizer.json", graph)


@contextlib.contextmanager
def _switched_on(variable: str) -> Iterator[None]:
    """Set a variable, unless the user has, while a package with no other switch starts."""
    was_set = variable in os.environ
    os.environ.setdefault(variable, "1")
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(variable, None)


@_switched_on("HF_HUB_DISABLE_TELEMETRY")
def _download(repository: str) -> _Files:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    def fetch(name: str) -> Path:
        cached = try_to_load_from_cache(repository, name)
        return Path(cached if isinstance(cached, str) else hf_hub_download(repository, name))

    try:
        return _Files(fetch("tokenizer.json"), fetch(_GRAPHS[0]))
    except Exception as error:
        raise ConfigurationError(
            f"Cannot get tokenizer.json and {_GRAPHS[0]} of {repository!r} from Hugging Face "
            f"({type(error).__name__}). Check the name, or give HybridRanker a folder."
        ) from error


@_switched_on("ORT_DISABLE_TELEMETRY")
def _load(files: _Files) -> Callable[[str], Any]:
    """A function from a text to its unit vector."""
    import numpy as np
    import onnxruntime
    import tokenizers

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # Leave the other cores to the service.
    try:
        session = onnxruntime.InferenceSession(files.graph, options, ["CPUExecutionProvider"])
        editable = tokenizers.Tokenizer.from_file(files.tokenizer)
        editable.padding, editable.truncation = None, tokenizers.Truncation(_MAX_TOKENS)
        tokenizer = editable.compile()
    except Exception as error:
        raise ConfigurationError(
            f"Cannot load the model in {str(files.tokenizer.parent)!r}: {error}. Download it again."
        ) from error
    wanted = [given.name for given in session.get_inputs()]

    def embed(text: str) -> Any:
        ids = np.array([tokenizer.encode(codec.clean(text)).ids], dtype=np.int64)
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        vector = session.run(None, {name: inputs[name] for name in wanted})[0][0].mean(axis=0)
        return vector / np.linalg.norm(vector)

    return embed
