"""A list that is made when it is first read. A long history costs nothing until then."""

from collections.abc import Callable, Iterable
from typing import Any


class Later[T]:
    """Results, errors and events keep one behind a property, so users see only the list."""

    __slots__ = ("_items", "_make")

    def __init__(self, make: Callable[[], list[T]]) -> None:
        self._make: Callable[[], list[T]] | None = make

    @classmethod
    def of(cls, items: Iterable[T] | Later[T]) -> Later[T]:
        return items if isinstance(items, Later) else cls(list(items).copy)

    def get(self) -> list[T]:
        if make := self._make:
            self._items, self._make = make(), None
        return self._items

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Later) and self.get() == other.get()

    def __repr__(self) -> str:
        return "[...]"  # Making it may read a store.

    def __reduce__(self) -> tuple[Any, ...]:
        return Later.of, (self.get(),)
