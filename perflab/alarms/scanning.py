"""Find the few stretches of a long log that may hold an alarm, without reading it line by line.

A stretch starts at any 19 bytes in a row of an alarm's fixed wording, so a phrase that a terminal
broke in two is still found. Those bytes hold a whole aligned 8-byte word. One vectorised look-up
for each word therefore rules out nearly all of the log, for every phrase at once.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from perflab.errors import InputError

MAX_LINE_BYTES = 8_000_000
_OPENINGS = (b"Constant folding an instruction is taking > ", b' custom_call_target="__cudnn$conv')
_CLOSINGS = (b"This isn't necessarily a bug; constant-folding", b'"cudnn_conv_backend_config":{"')
# Words that other programs also log, such as "The operation took", are left out.
_PHRASES = (
    b"xla/service/slow_operation_alarm.cc:",
    b"Trying algorithm eng",
    b" for conv <unknown> is taking",
    b"] Very slow compile? If you want to file a bug",
    b"Very slow compile?  If you want to file a bug",
    b"Slow compile? XLA was built without",
    b"Slow compile?  XLA was built without",
    b"Argument initializat",
    b"ation is slow. Consider changing --hlo_argument_mode",
    b"Acquiring the GIL in PyUserContext::",
)
_PASTE_BYTES = 1 << 16  # a log this short is read whole, however narrowly it is wrapped
_BEFORE, _AFTER = 384, 768
# An instruction has little fixed wording, and when many ranks print at once, all their openings
# come before it. So each word of an opening extends the stretch, until a closing takes that back.
_BYTES_FOR_EACH_OPENING, _MAX_OPENINGS = 1024, 4096
_PLAIN, _OPENS, _CLOSES = 1, 2, 3
_HASH_BITS = 18


class Stretch(NamedTuple):
    """Whole lines of a log."""

    text: str
    first_line: int
    continues: bool  # nothing was skipped since the stretch before


def stretches(blocks: Iterable[bytes], name: str) -> Iterator[Stretch]:
    carried = b""  # an unfinished line, after the lines that the next hit may need as its context
    line = 1  # the number of the first line in `carried`
    openings = 0
    read_to = wanted_to = 0  # offsets from the start of `carried`
    for index, (block, is_last) in enumerate(_with_end(blocks)):
        data = carried + block
        if is_last and index == 0 and len(data) <= _PASTE_BYTES:
            yield Stretch(data.decode(errors="replace"), 1, False)
            return
        end = len(data) if is_last else _line_start(data, len(data))
        if len(data) > MAX_LINE_BYTES:
            _check_line_length(data, line, name)
        ranges = [[0, wanted_to]] if wanted_to > 0 else []
        for hit, role in _hits(data, end):
            if hit - _BEFORE > wanted_to or not ranges:
                ranges.append([max(hit - _BEFORE, 0), 0])
            openings = openings if hit - _BEFORE <= wanted_to else 0
            openings = min(max(openings + (role == _OPENS) - (role == _CLOSES), 0), _MAX_OPENINGS)
            ranges[-1][1] = wanted_to = hit + _AFTER + openings * _BYTES_FOR_EACH_OPENING
        counted_to = 0
        for first, last in ranges:
            start = max(_line_start(data, first), read_to)
            if (stop := _line_end(data, last, end)) > start:
                line += _newlines(data, counted_to, start)
                yield Stretch(data[start:stop].decode(errors="replace"), line, start == read_to)
                counted_to, read_to = start, stop
        keep = max(read_to, _line_start(data, max(end - _BEFORE, 0)))
        line += _newlines(data, counted_to, keep)
        carried, read_to, wanted_to = data[keep:], read_to - keep, wanted_to - keep


def _with_end(blocks: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
    held = b""
    for block in blocks:
        if held:
            yield held, False
        held = block
    yield held, True


def _line_start(data: bytes, at: int) -> int:
    """A progress bar's carriage return ends a line too, unless a line feed may follow it."""
    start = data.rfind(b"\n", 0, at) + 1
    return max(start, data.rfind(b"\r", start, max(at - 1, 0)) + 1)


def _line_end(data: bytes, at: int, end: int) -> int:
    return data.find(b"\n", at, end) + 1 or end


def _newlines(data: bytes, start: int, stop: int) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8)[start:stop] == ord("\n")))


def _check_line_length(data: bytes, first_line: int, name: str) -> None:
    for offset, line in enumerate(data.split(b"\n")):
        if len(line) > MAX_LINE_BYTES and max(map(len, line.split(b"\r"))) > MAX_LINE_BYTES:
            raise InputError(
                f"{name}, line {first_line + offset}: this line is over the limit of "
                f"{MAX_LINE_BYTES // 10**6} MB. If the file is a log, shorten its lines first, "
                "as with `cut -c -100000`."
            )


def _hits(data: bytes, end: int) -> Iterable[tuple[int, int]]:
    """The offset and role of each aligned word inside some phrase, with rare false ones."""
    if end < 16:
        return []
    roles = _roles()
    role = roles.take(_hash(np.frombuffer(data, np.uint64, end // 8)))
    found = np.flatnonzero(role != 0)
    words = _every_word(data, end)
    far_left, left, right, far_right = (
        roles.take(_hash(words[np.minimum(found * 8 + shift, len(words) - 1)])) != 0
        for shift in (-8, -4, 4, 8)
    )
    found = found[(left & (far_left | right)) | (right & far_right)]
    return zip((found * 8).tolist(), role[found].tolist(), strict=True)


def _every_word(data: bytes, end: int) -> NDArray[np.uint64]:
    """The overlapping 8-byte words that start at each byte."""
    return np.ndarray((end - 7,), np.uint64, data, strides=(1,))


def _hash(words: NDArray[np.uint64]) -> NDArray[np.int64]:
    mixed = words * np.uint64(0x9E3779B97F4A7C15)
    mixed >>= np.uint64(64 - _HASH_BITS)
    return mixed.view(np.int64)


@cache
def _roles() -> NDArray[np.uint8]:
    """By the hash of a word, what kind of phrase has it. 0 is none."""
    table = np.zeros(1 << _HASH_BITS, np.uint8)
    for role, phrases in {_PLAIN: _PHRASES, _OPENS: _OPENINGS, _CLOSES: _CLOSINGS}.items():
        for phrase in phrases:
            table[_hash(_every_word(phrase, len(phrase)))] = role
    return table
