"""Catch what XLA writes to file descriptor 2, which Python's own redirection never sees."""

import os
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO

from perflab.alarms.alarm import Alarm
from perflab.alarms.parsing import parse
from perflab.alarms.summary import summarize
from perflab.display import Block, Displayable

_STDERR = 2
# The descriptor belongs to the whole process, and threads may leave their captures in any order.
_open_logs: list["Log"] = []
_lock = threading.Lock()


@dataclass(eq=False, repr=False)
class Log(Displayable):
    """What was written to standard error during a capture, or so far if it is still open."""

    _file: IO[bytes]
    _outer: int  # a descriptor for where standard error went before
    _data: bytes | None = None

    @property
    def text(self) -> str:
        return self._read().decode(errors="replace")

    @property
    def alarms(self) -> list[Alarm]:
        return parse(self.text)

    def _read(self) -> bytes:
        if self._data is not None:
            return self._data
        descriptor = self._file.fileno()  # seeking would move the writers' position too
        return os.pread(descriptor, os.fstat(descriptor).st_size, 0)

    def _blocks(self) -> Sequence[Block]:
        return summarize(self.alarms)._blocks()


@contextmanager
def capture(*, echo: bool = True) -> Iterator[Log]:
    """Record standard error, of child processes too, and put it back however the block ends.

    What was recorded is passed on to standard error at the end, unless `echo` is false.

    >>> with capture(echo=False) as log:
    ...     _ = os.write(2, b"Very slow compile? If you want to file a bug")
    >>> log.alarms[0].kind
    'slow_compile'
    """
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "3":
        warnings.warn(
            "TF_CPP_MIN_LOG_LEVEL=3 hides every alarm. Set it to 2 or less.", stacklevel=3
        )
    with tempfile.TemporaryFile() as file:
        _flush()
        log = Log(file, os.dup(_STDERR))
        try:
            with _lock:
                _open_logs.append(log)
                os.dup2(file.fileno(), _STDERR)
            yield log
        finally:
            _flush()
            _restore(log)
            log._data = log._read()
            if echo:
                with suppress(OSError), open(_STDERR, "wb", closefd=False) as stderr:
                    stderr.write(log._data)


def _restore(log: Log) -> None:
    with _lock:
        later = _open_logs[_open_logs.index(log) + 1 :]
        os.dup2(log._outer, later[0]._outer if later else _STDERR, inheritable=not later)
        os.close(log._outer)
        _open_logs.remove(log)


def _flush() -> None:
    for stream in (sys.stderr, sys.__stderr__):
        with suppress(AttributeError, OSError, ValueError):  # it may be None, or closed
            stream.flush()  # type: ignore[union-attr]
