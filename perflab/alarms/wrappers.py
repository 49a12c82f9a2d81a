"""Take off what launchers, containers, loggers, terminals and pastes put around a log's lines.

A wrapper that is not listed here stays on. Its alarms are still found, since messages are matched
anywhere in a line, but it cannot tell one process from another.
"""

import ast
import html
import json
import re
import warnings
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple


class Line(NamedTuple):
    number: int
    process: str  # empty if the line names none
    text: str


_CLOCK = r"\d\d?:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z| ?[+-]\d\d:?\d\d| ?UTC| [AP]M)?"
_DATE = r"(?:\d{2,4}[-/.]\d\d[-/.]\d{2,4}[T _]|[A-Z][a-z]{2} [ \d]\d )"
_LEVEL = r"(?:DEBUG|INFO|NOTICE|WARN(?:ING)?|ERROR|CRITICAL|debug|info|warn(?:ing)?|error)"
_NAME = r"[A-Za-z_][\w.\-]{0,80}+"
# These say nothing about which process wrote the line, and may differ on every line.
_ANONYMOUS = (
    r">(?= |>|$)(?! ?[\d.]{1,12}[a-z]{1,2}:)",  # a Markdown quote, not the end of "taking > 1s:"
    r"[IWEF]\d{4} \d\d:\d\d:[\d.]{1,30} {1,9}\d{1,20} (?!slow_op)[\w.\-]{1,80}:\d{1,9}\]",  # absl
    rf"{_DATE}?{_CLOCK}(?= |\t|$)",
    r"(?:stdout|stderr) [FP](?= |$)",  # Kubernetes
    r"\{[\w.]{1,80}:\d{1,9}\}(?= )",  # Airflow
    rf"{_LEVEL}(?::[\w.\-]{{1,80}}:|:?(?= |$))",
    r"[-|](?= |$)",
    r"#\d{1,4} \d{1,6}\.\d{1,3}(?= |$)",  # docker build
    r"[^|\]]{0,60}?\d%\|[^|]{0,400}+\|[^\[\]]{0,40}+\[[^\]]{0,200}+\]",  # tqdm
)
_NAMING = (
    r"\[[\w@.\-]{1,80}, ?\d{1,9}\] ?<std(?:out|err)>:",  # mpirun --tag-output
    r"\([^()]{0,120}?pid=\d{1,12}[^()]{0,120}+\)",  # Ray
    r"\d{1,9}:(?= |$)",  # srun -l
    r"\[(?!Compiling|/)[^\[\]\"]{1,200}+\](?::|(?= |$|\[[^\]]{1,200}+\][ :]))",  # torchrun, kubectl
    rf"{_NAME} {{1,40}}\|(?= |$)",  # docker compose
    rf"{_NAME}(?= - )",  # a Python logger's name
    rf"(?:{_NAME} )?{_NAME}\[\d{{1,9}}\]:",  # syslog
    r"[\w.\-]{1,80}+(?<=\d):(?= |$)(?! {1,3}\d{1,3}%)",  # pdsh
)
_WRAPPER = re.compile(rf"[ \t]{{0,12}}+(?:({'|'.join(_NAMING)})|{'|'.join(_ANONYMOUS)})[ \t]?")
_LOGGER_NAME = re.compile(rf" {{0,8}}{_NAME}:(?= |$)")
_ENDS_IN_LEVEL = re.compile(rf"{_LEVEL}[\]:]? ?$")
_VARYING = re.compile(
    rf"{_DATE}?{_CLOCK}|\b{_LEVEL}\b|(?<![\d.])\d++\.\d++(?![\d.])\w*+|\b\d++:\d\d\b|\bstd(?:out|err)\b"
    r"|(?i:\b(?:step|epoch|iter\w*+|line|seq|tid|\w{0,9}thread)[ =:#-]?[\d/]*+)"
)
_ANSI = re.compile(r"\x1b(?:\[[0-?]{0,40}+[ -/]?[@-~]|\][^\x07\x1b]{0,2000}+(?:\x07|\x1b\\))")
_LITTER = re.compile(r"[\x00\x08\ufeff\u200b]| \[repeated \d{1,9}x across cluster\].*")
_MARKDOWN_ESCAPE = re.compile(r"(?<!\\)\\([_*\[\]<>$])")
_TEXT_KEYS = ("log", "message", "MESSAGE", "msg", "textPayload", "text", "data", "line", "event")
_PROCESS_KEYS = re.compile(r"rank|pid|pod|container|host|worker|task|process", re.IGNORECASE)
_MAX_DEPTH = 4


def unwrap(text: str, first_line: int) -> Iterator[Line]:
    """The lines as the process wrote them, each with the name of that process."""
    for number, physical in _rejoin(text, first_line):
        for process, payload in _payloads(physical, "", 0):
            yield Line(number, process, payload)


def _rejoin(text: str, first_line: int) -> Iterator[tuple[int, str]]:
    """Undo a terminal's hard wrap, which may break a wrapper as well as a message."""
    lines = [line.rstrip("\r") for line in text.removesuffix("\n").split("\n")]
    width = max(map(len, lines))
    full = [(a, b) for a, b in pairwise(lines) if len(a) == len(b) == width > 0]
    if all(_look(a) == _look(b) for a, b in full):  # not wrapped: at most, ranks that say the same
        yield from enumerate(lines, first_line)
        return
    pieces: list[str] = []
    for number, (line, following) in enumerate(pairwise([*lines, ""]), first_line):
        pieces.append(line)
        if len(line) < width or not following or _look(following) == _look(pieces[0]):
            yield number - len(pieces) + 1, "".join(pieces)
            pieces = []


def _look(line: str) -> str:
    """How a line starts, whatever its numbers."""
    return re.sub(r" *\d+", "0", line[:24])[: 2 if line.startswith("> ") else 3]


def _payloads(line: str, process: str, depth: int) -> Iterator[tuple[str, str]]:
    for part in _ANSI.sub("", line).split("\r") if "\r" in line or "\x1b" in line else [line]:
        name, text = _peel(_clean(part))
        name = " ".join(f"{process} {name}".split())
        if depth < _MAX_DEPTH and (quoted := _unquote(text)):
            for inner in quoted.text.removesuffix("\n").split("\n"):
                yield from _payloads(inner.rstrip("\r"), f"{name} {quoted.process}", depth + 1)
        else:
            yield name, text


def _clean(line: str) -> str:
    if not (line.isascii() and line.isprintable()) or " [repeated " in line:
        line = _LITTER.sub("", line).replace("\xa0", " ").replace("“", '"').replace("”", '"')
    if "&gt;" in line or "&quot;" in line:
        line = re.sub(r"&#?\w{2,6};", lambda entity: html.unescape(entity[0]), line)
    return _MARKDOWN_ESCAPE.sub(r"\1", line) if "\\" in line else line


def _peel(line: str) -> tuple[str, str]:
    """The process that a line's wrappers name, and the rest of the line."""
    names, at = [], 0
    while at < 1000 and (wrapper := _WRAPPER.match(line, at)):
        at = wrapper.end()
        if wrapper[1] and (name := _VARYING.sub("", wrapper[1]).strip("[]()<>:|-+, ")):
            names.append(name)
        elif _ENDS_IN_LEVEL.search(wrapper[0]) and (logger := _LOGGER_NAME.match(line, at)):
            names.append(logger[0].strip(" :"))
            at = logger.end() + 1
    return " ".join(names), line[at:]


def _unquote(text: str) -> Line | None:
    """The text inside a JSON record, a JSON string or a Python bytes literal."""
    text = text.strip(" ,")
    if (
        len(text) < 3
        or text[-1] not in "}]\"'"
        or not text.startswith(("{", "[{", '"', "b'", 'b"'))
    ):
        return None
    try:
        if text[0] == "b":
            with warnings.catch_warnings(action="ignore"):  # an odd escape is not the user's code
                literal = ast.literal_eval(text) if len(text) < 100_000 else None
            return Line(0, "", literal.decode(errors="replace")) if type(literal) is bytes else None
        if text[0] == '"':
            record = json.loads(f"{{{text}}}" if re.match(r'"\w++": ', text) else text)
        else:
            record = json.loads(text[1:] if text[0] == "[" and text[-1] == "}" else text)
        # A wrapped line of HLO may be one string and no more, but it has no space or line feed.
        if isinstance(record, str) and not re.search(r"\s", record):
            return None
        texts = list(_texts(record))
        return Line(0, " ".join(_process_names(record)), "\n".join(texts)) if texts else None
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value.removesuffix("\n")
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key in _TEXT_KEYS or isinstance(item, dict):
                yield from _texts(item)


def _process_names(value: Any) -> Iterator[str]:
    for key, item in value.items() if isinstance(value, dict) else ():
        if isinstance(item, dict):
            yield from _process_names(item)
        elif _PROCESS_KEYS.search(key) and not isinstance(item, list):
            yield str(item)[:80]
