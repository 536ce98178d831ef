"""Sending many statements to PostgreSQL in one round trip.

It drives libpq's pipeline mode itself, since psycopg's cursors spend several times as long on a small statement.
Parameters and rows travel in binary, and text as `bytea`.
"""

import itertools
import math
import re
import struct
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import lru_cache
from typing import Any

from ...extras import needs_extra
from .database import StillWanted

with needs_extra("postgres"):
    import psycopg
    from psycopg.adapt import Transformer
    from psycopg.pq import ConnStatus, ExecStatus, Format
    from psycopg.pq.abc import PGresult
    from psycopg.waiting import Wait

#: The server's clock, in milliseconds.
CLOCK = "(SELECT (date_part('epoch', clock_timestamp()) * 1000)::bigint)"
#: libpq sends less than this in one piece.
_ONE_PIECE_BYTES = 8000
#: What the messages of one statement take, beside its text and its parameters.
_FRAME_BYTES = 60

_INT4, _INT8, _ARRAY_HEADER = struct.Struct("!i").pack, struct.Struct("!q").pack, struct.Struct("!5i").pack


class Now(int):
    """An estimate of the server's clock. As a parameter it stands for the clock itself, as the statement reads it."""


class Texts(bytes):
    """A `bytea[]`, encoded."""


class Integers(bytes):
    """A `bigint[]`, encoded."""


#: For each type of parameter, its OID and its encoder.
_TYPES: dict[type, tuple[int, Callable[[Any], bytes | None]]] = {
    str: (17, str.encode),
    bytes: (17, bytes),
    int: (20, _INT8),
    bool: (16, struct.Struct("?").pack),
    float: (701, struct.Struct("!d").pack),
    type(None): (0, lambda _: None),
    Texts: (1001, memoryview),  # type: ignore[dict-item]
    Integers: (1016, memoryview),  # type: ignore[dict-item]
}


def array_of(column: Sequence[Any]) -> Texts | Integers:
    """A column of integers, of texts or of bytes. A loop in Python here would be a twelfth of a stored run's cost."""
    count = len(column)
    if isinstance(column[0], int):
        sized = [8, 0] * count
        sized[1::2] = column
        return Integers(_ARRAY_HEADER(1, 0, 20, count, 1) + struct.pack(f"!{'iq' * count}", *sized))
    values = list(map(str.encode, column)) if isinstance(column[0], str) else column
    parts = [_ARRAY_HEADER(1, 0, 17, count, 1), *values, *values]
    parts[1::2], parts[2::2] = map(_INT4, map(len, values)), values
    return Texts(b"".join(parts))


class _Statement:
    """A statement as the server takes it, for parameters of these types."""

    def __init__(self, text: str, types: tuple[type, ...]) -> None:
        numbers, each_type = itertools.count(1), iter(types)
        if types:  # in any other statement, a "?" is part of a name
            text = re.sub(r"\?", lambda _: CLOCK if next(each_type) is Now else f"${next(numbers)}", text)
        self.text = text.encode()
        known = [
            (index, *next(_TYPES[base] for base in given.__mro__ if base in _TYPES))
            for index, given in enumerate(types)
            if given is not Now
        ]
        self.oids = [oid for _, oid, _ in known]
        self.encoders = [(index, encode) for index, _, encode in known]
        self.formats = [Format.BINARY.value] * len(known)


_statement = lru_cache(maxsize=512)(_Statement)


class Rows(Sequence[Any]):
    """The rows of a statement. To look at them before they have come is to send all that is queued, and wait."""

    def __init__(self, pipeline: "Pipeline") -> None:
        self._pipeline = pipeline
        self.received: list[Any] | None = None
        self.error: psycopg.Error | None = None
        #: When its round trip began and ended, by `time.monotonic`.
        self.sent_at = self.came_at = 0.0

    def wait(self) -> list[Any]:
        if self.received is None:
            self._pipeline.exchange()
        assert self.received is not None
        return self.received

    def __getitem__(self, index: Any) -> Any:
        return self.wait()[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.wait())

    def __len__(self) -> int:
        return len(self.wait())


class InterruptibleConnection(psycopg.Connection[Any]):
    """Waits for the server only while the answer is wanted. A server that is frozen would not heed a cancel request."""

    wanted: StillWanted = staticmethod(lambda: True)
    first_answer_deadline = math.inf

    def wait(self, gen: Generator[Any, Any, Any], *arguments: Any, **options: Any) -> Any:
        return super().wait(self._watched(gen), *arguments, **options)

    def _watched(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        try:
            state = next(steps)
            while (ready := (yield state)) or self._keeps_waiting():  # psycopg wakes it ten times a second
                state = steps.send(ready)
        except StopIteration as end:
            return end.value
        raise psycopg.OperationalError("it did not answer")

    def _keeps_waiting(self) -> bool:
        return self.wanted() and time.monotonic() < self.first_answer_deadline


class Pipeline:
    def __init__(self, raw: InterruptibleConnection) -> None:
        self._raw = raw
        cursor = raw.cursor()
        adapters = cursor.adapters
        adapters.register_loader("bytea", adapters.get_loader(adapters.types["text"].oid, Format.BINARY))  # type: ignore[arg-type]
        self._loader = Transformer(cursor)
        self._queued: list[tuple[_Statement, list[Any], Rows, bool]] = []
        self.queued_bytes = 0
        #: Whether to prepare statements. That saves planning, but they live in the session.
        self.prepares = False
        self.prepared: dict[_Statement, bytes] = {}
        self._names = (b"m4trix_%d" % number for number in itertools.count())

    def queue(self, text: str, parameters: Sequence[object] = (), *, in_transaction: bool = False) -> Rows:
        """Nothing is sent yet. `in_transaction` says that a BEGIN comes before it.

        The server times a client that is idle in a transaction only from a sync on. So once the statements no longer
        leave in one piece, each follows a sync. Otherwise a process that froze between two pieces would keep its locks.
        """
        statement, rows = _statement(text, tuple(map(type, parameters))), Rows(self)
        values = [encode(parameters[index]) for index, encode in statement.encoders]
        self.queued_bytes += _FRAME_BYTES + 10 * len(values) + sum(map(len, filter(None, values)))
        if statement not in self.prepared:
            self.queued_bytes += len(statement.text)
        follows_sync = in_transaction and bool(self._queued) and self.queued_bytes > _ONE_PIECE_BYTES
        self._queued.append((statement, values, rows, follows_sync))
        return rows

    def exchange(self) -> None:
        """Send all that is queued and receive its rows. Raise the first error, after which no statement had effect."""
        if not self._queued:
            return
        sent_at, pgconn = time.monotonic(), self._raw.pgconn
        pgconn.enter_pipeline_mode()
        awaited, results = self._send(), list[PGresult]()
        try:
            self._raw.wait(self._receive(len(awaited), results))
            pgconn.exit_pipeline_mode()
        finally:  # a server that closes the connection may have said why
            self._hand_out(awaited, results, sent_at)

    def _send(self) -> list[Rows | _Statement | None]:
        """Return what each result will be for: some rows, a statement that is being prepared, or a sync."""
        pgconn, awaited = self._raw.pgconn, list[Rows | _Statement | None]()
        queued, self._queued, self.queued_bytes = self._queued, [], 0
        for statement, values, rows, follows_sync in queued:
            if follows_sync:
                pgconn.pipeline_sync()
                awaited.append(None)
            if self.prepares:
                if (name := self.prepared.get(statement)) is None:
                    name = self.prepared[statement] = next(self._names)
                    pgconn.send_prepare(name, statement.text, statement.oids)
                    awaited.append(statement)
                pgconn.send_query_prepared(name, values, statement.formats, Format.BINARY)
            else:
                pgconn.send_query_params(statement.text, values, statement.oids, statement.formats, Format.BINARY)
            awaited.append(rows)
            if rows is queued[0][2] and self._raw.first_answer_deadline < math.inf:
                pgconn.send_flush_request()  # so that a slow statement is not taken for a dead connection
        pgconn.pipeline_sync()
        return [*awaited, None]

    def _receive(self, count: int, results: list[PGresult]) -> Generator[Wait, Any, None]:
        pgconn = self._raw.pgconn
        while True:
            has_unsent = pgconn.flush()
            while not pgconn.is_busy():
                if (result := pgconn.get_result()) is not None:
                    results.append(result)
                    if len(results) == count:
                        return
                elif pgconn.status == ConnStatus.BAD:
                    raise psycopg.OperationalError("the connection is lost")
            if (yield Wait.RW if has_unsent else Wait.R):
                pgconn.consume_input()
                if not pgconn.is_busy():
                    self._raw.first_answer_deadline = math.inf

    def _hand_out(self, awaited: list[Rows | _Statement | None], results: list[PGresult], sent_at: float) -> None:
        first_error, came_at = None, time.monotonic()
        for target, result in zip(awaited, results, strict=False):
            status, error = result.status, None
            if status == ExecStatus.FATAL_ERROR and first_error is None:
                error = first_error = psycopg.errors.error_from_result(result)
            if isinstance(target, Rows):
                target.error, target.sent_at, target.came_at = error, sent_at, came_at
                if first_error is None:
                    target.received = self._load(result) if result.ntuples else []
            elif target is not None and status != ExecStatus.COMMAND_OK:
                del self.prepared[target]
        if first_error is not None:
            raise first_error

    def _load(self, result: PGresult) -> list[Any]:
        self._loader.set_pgresult(result)
        rows = self._loader.load_rows(0, result.ntuples, tuple)
        self._loader.set_pgresult(None)  # or an idle connection would keep its last rows
        return rows
