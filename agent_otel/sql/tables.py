"""The tables, and every statement that the store sends. Times come from the database's clock."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

# Users' databases hold these tables: a later release must still read them.
metadata = sa.MetaData()
MESSAGES = sa.Table(
    "agent_otel_messages",
    metadata,
    sa.Column("conversation", sa.String(255), primary_key=True),
    sa.Column("batch", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("messages", sa.Text, nullable=False),
    sa.Column("created_at", sa.DateTime(True), nullable=False, server_default=sa.func.now()),
)
LEASES = sa.Table(
    "agent_otel_leases",
    metadata,
    sa.Column("conversation", sa.String(255), primary_key=True),
    sa.Column("holder", sa.String(32), nullable=False),
    sa.Column("expires", sa.Double, nullable=False),
)

DIALECTS = {
    "postgresql": {"now": "extract(epoch FROM clock_timestamp())", "lock": "FOR UPDATE"},
    "sqlite": {"now": "(julianday('now') - 2440587.5) * 86400", "lock": ""},
}
EVERY_BATCH = 2**31 - 1

_MINE = "FROM {leases} WHERE conversation = :key AND holder = :holder"
_UP_TO = "FROM {messages} WHERE conversation = :key AND batch <= :newest"
_STATEMENTS = {
    "take": "INSERT INTO {leases} AS held (conversation, holder, expires) "
    "VALUES (:key, :holder, {now} + :lease) ON CONFLICT (conversation) DO UPDATE "
    "SET holder = excluded.holder, expires = excluded.expires "
    "WHERE held.expires < {now} OR held.holder = excluded.holder",
    "renew": "UPDATE {leases} SET expires = {now} + :lease WHERE holder IN :holders",
    "release": f"DELETE {_MINE}",
    "release_all": "DELETE FROM {leases} WHERE holder IN :holders",
    # With LIMIT in place of a range, PostgreSQL may sort the whole of an unusually long history.
    "read": f"SELECT batch, messages {_UP_TO} AND batch > (SELECT max(batch) {_UP_TO}) - :count "
    "ORDER BY batch DESC",
    "append": "INSERT INTO {messages} (conversation, batch, messages) "
    f"SELECT conversation, :batch, :messages {_MINE} {{lock}} ON CONFLICT DO NOTHING",
    "appended": "SELECT messages FROM {messages} "
    f"WHERE batch = :batch AND conversation = (SELECT conversation {_MINE})",
    "delete": "DELETE FROM {messages} "
    f"WHERE conversation = (SELECT conversation {_MINE} {{lock}})",
}


class Batch(NamedTuple):
    """One save: its place in the conversation, and what `dump_messages` wrote."""

    number: int
    text: str


class Tables:
    """The tables as one connection sees them. Every method is safe to call twice."""

    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection
        # SQLAlchemy applies `schema_translate_map` to its own constructs, but not to text.
        schema = connection.schema_for_object(MESSAGES)
        prefix = f"{connection.dialect.identifier_preparer.quote_schema(schema)}." if schema else ""
        self._statements = _statements(connection.dialect.name, prefix)

    def create(self) -> None:
        for _ in metadata.tables:  # Another process may get to each of them first.
            try:
                return metadata.create_all(self._connection)
            except sa.exc.DBAPIError as error:
                if error.connection_invalidated:
                    raise
        metadata.create_all(self._connection)

    def take(self, key: str, holder: str, lease: float) -> bool:
        """Whether `holder` now has the lease."""
        return self._run("take", key=key, holder=holder, lease=lease).rowcount > 0

    def renew(self, holders: Sequence[str], lease: float) -> None:
        self._run_for_each("renew", holders, lease=lease)

    def release(self, key: str, holder: str) -> None:
        self._run("release", key=key, holder=holder)

    def release_all(self, holders: Sequence[str]) -> None:
        self._run_for_each("release_all", holders)

    def read(self, key: str, *, newest: int = EVERY_BATCH, count: int = EVERY_BATCH) -> list[Batch]:
        """Up to `count` batches, going back from the one numbered `newest`."""
        rows = self._run("read", key=key, newest=newest, count=count).all()
        return list(map(Batch._make, rows))

    def append(self, key: str, holder: str, batch: Batch) -> bool:
        """Whether `holder` still has the lease, and so the batch is stored."""
        where = {"key": key, "holder": holder, "batch": batch.number}
        if self._run("append", messages=batch.text, **where).rowcount > 0:
            return True
        # An earlier try may have been committed although its answer never came.
        return self._run("appended", **where).scalar() == batch.text

    def delete(self, key: str, holder: str) -> None:
        self._run("delete", key=key, holder=holder)

    def _run(self, statement: str, **values: Any) -> sa.CursorResult[Any]:
        return self._connection.execute(self._statements[statement], values)

    def _run_for_each(self, statement: str, holders: Sequence[str], **values: Any) -> None:
        for start in range(0, len(holders), 5000):  # Databases limit a statement's parameters.
            self._run(statement, holders=holders[start : start + 5000], **values)


@functools.lru_cache(maxsize=1024)
def _statements(dialect: str, prefix: str) -> dict[str, sa.TextClause]:
    prefix = prefix.replace(":", r"\:").replace("%%", "%")  # `sa.text` has its own escapes.
    words = {"messages": prefix + MESSAGES.name, "leases": prefix + LEASES.name}
    statements = {
        name: sa.text(sql.format(**words, **DIALECTS[dialect])).execution_options(
            preserve_rowcount=True
        )
        for name, sql in _STATEMENTS.items()
    }
    for name in ("renew", "release_all"):
        statements[name] = statements[name].bindparams(sa.bindparam("holders", expanding=True))
    return statements
