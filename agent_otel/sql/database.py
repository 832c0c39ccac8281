"""Connections: how to make them, which failures may pass, and what a fork does to them."""

import contextlib
import sqlite3
import threading
import weakref
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa

from agent_otel.core.errors import ConfigurationError
from agent_otel.core.process import after_fork, around_fork
from agent_otel.sql.tables import DIALECTS, Tables

_CONNECTIONS = 4


class Database:
    """A user's Engine, or one made from a URL. Its methods block."""

    def __init__(self, database: str | sa.URL | sa.Engine) -> None:
        url = _usable_url(database)
        self._engine = database if isinstance(database, sa.Engine) else _create_engine(url)
        self._is_ours = self._engine is not database
        if self._is_ours:
            weakref.finalize(self, _close, self._engine)
        self.is_sqlite = url.get_backend_name() == "sqlite"
        # SQLite has one writer, and an in-memory database one connection.
        self.connections = 1 if self.is_sqlite else _CONNECTIONS
        self.in_use = threading.Lock() if self.is_sqlite else contextlib.nullcontext()
        self._has_worked = False
        _databases.add(self)

    def run[T](self, work: Callable[[Tables], T], watch: Callable[[Any], Any]) -> T:
        """Do `work` on a connection, inside the context manager `watch(driver's connection)`."""
        with self.in_use, self._engine.connect() as connection:
            if not self._is_ours:
                connection.execution_options(isolation_level="AUTOCOMMIT")
            with watch(connection.connection.dbapi_connection):
                tables = Tables(connection)
                if not self._has_worked:
                    tables.create()
                result = work(tables)
                connection.commit()  # A user's Engine may have a hook that emits BEGIN anyway.
        self._has_worked = True
        return result

    def may_pass(self, error: Exception) -> bool:
        """Whether trying again can help."""
        if not isinstance(error, sa.exc.DBAPIError):
            return isinstance(error, sa.exc.TimeoutError)  # The Engine's pool is empty.
        if isinstance(error.orig, sqlite3.Error):
            return getattr(error.orig, "sqlite_errorname", "").startswith("SQLITE_BUSY")
        # A server that has never answered is more likely a wrong URL than an outage.
        return error.connection_invalidated or (
            self._has_worked and isinstance(error, sa.exc.OperationalError | sa.exc.InterfaceError)
        )

    def close_idle_connections(self) -> None:
        """A server allows only so many. Work that is still to be done opens new ones."""
        if self._is_ours and not self.is_sqlite:
            self._engine.pool.dispose()  # The pool stays, for those in use to return to.

    def leave_to_parent(self) -> None:
        """In a forked child, forget the parent's connections without closing them."""
        if not isinstance(self._engine.pool, sa.StaticPool):
            self._engine.dispose(close=False)


def _usable_url(database: str | sa.URL | sa.Engine) -> sa.URL:
    try:
        url = database.url if isinstance(database, sa.Engine) else sa.make_url(database)
        usable = url.get_backend_name() in DIALECTS and not url.get_dialect().is_async
    except sa.exc.ArgumentError, ValueError:
        usable = False
    if not usable:
        raise ConfigurationError(
            "SQLStore takes a URL or an Engine for SQLite or PostgreSQL with a sync driver, such "
            "as 'sqlite:///conversations.db' or 'postgresql+psycopg://user@host/database'."
        )
    if isinstance(database, sa.Engine) and isinstance(database.pool, sa.SingletonThreadPool):
        raise ConfigurationError(
            "This Engine gives each thread its own in-memory database: use "
            "SQLStore('sqlite://'), or poolclass=StaticPool with check_same_thread=False."
        )
    return url


def _create_engine(url: sa.URL) -> sa.Engine:
    options: dict[str, Any] = {}
    if url.get_backend_name() == "sqlite":
        # A locked file is tried again, so a short wait loses nothing, and holds up no fork.
        defaults = {"check_same_thread": "false", "timeout": "1"}
        in_memory = url.database in (None, "", ":memory:", "file::memory:")
        if in_memory or "memory" in url.query.values():
            options["poolclass"] = sa.StaticPool
    else:
        defaults = {"connect_timeout": "10"} if "psycopg" in url.get_driver_name() else {}
        # Overflow replaces connections that went silent. The newest are the likeliest to work.
        options = {"pool_size": _CONNECTIONS, "max_overflow": -1, "pool_use_lifo": True}
    try:
        return sa.create_engine(
            url.set(query={**defaults, **url.query}),
            isolation_level="AUTOCOMMIT",
            pool_reset_on_return=None,
            hide_parameters=True,
            **options,
        )
    except ImportError as error:
        raise ConfigurationError(f"SQLStore needs a driver: install {error.name}.") from error


_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_closing = threading.RLock()


def _close(engine: sa.Engine) -> None:
    """Any thread may be the last to let go of a database."""
    with _closing:
        engine.dispose()


@after_fork
def _leave_to_parent() -> None:
    for database in _databases:
        database.leave_to_parent()


# SQLite keeps its locks in memory. A child forked during a statement or a close would see them as
# held for ever, on new connections too. `_closing` is last, as a statement may collect garbage.
around_fork(lambda: [*(database.in_use for database in list(_databases)), _closing])
