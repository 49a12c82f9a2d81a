"""One description of a result, shown as text, HTML or Markdown.

Results describe themselves as a list of blocks that hold plain strings. All escaping happens
here, so that text from a log, a program or a parameter stays text wherever it is shown.
"""

import getpass
import html
import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Code:
    text: str


@dataclass(frozen=True)
class Table:
    """Rows of cells. A cell is shown as `str(cell)`, and `None` as nothing."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]

    def lines(self) -> list[list[str]]:
        return [
            ["" if cell is None else _one_line(str(cell)) for cell in row]
            for row in (self.header, *self.rows)
        ]


Block = str | Heading | Code | Table  # a plain string is a paragraph


class Displayable:
    """Base of every result. Declare subclasses with `@dataclass(frozen=True, repr=False)`."""

    def _blocks(self) -> Sequence[Block]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return as_text(self._blocks())

    def _repr_html_(self) -> str:
        return as_html(self._blocks())

    def to_markdown(self) -> str:
        """Markdown for a bug report, with no home folder or host name in it."""
        return as_markdown(self._blocks())


@dataclass(frozen=True, repr=False)
class Page(Displayable):
    """Blocks that belong to no result, such as a notebook's own table."""

    blocks: Sequence[Block]

    def _blocks(self) -> Sequence[Block]:
        return self.blocks


def table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> Page:
    """A table that prints as text and shows as HTML in Jupyter."""
    return Page([Table(header, rows)])


def as_text(blocks: Sequence[Block]) -> str:
    parts = []
    for block in blocks:
        if isinstance(block, Table):
            lines = block.lines()
            widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
            lines.insert(1, ["-" * width for width in widths])
            parts.append(
                "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
            )
        elif isinstance(block, Code):
            parts.append("\n".join("    " + line for line in printable(block.text).splitlines()))
        else:
            parts.append(printable(block if isinstance(block, str) else block.text))
    return "\n\n".join(parts)


def as_html(blocks: Sequence[Block]) -> str:
    def element(tag: str, text: str) -> str:
        return f'<{tag} style="text-align:left">{html.escape(printable(text))}</{tag}>'

    parts = []
    for block in blocks:
        if isinstance(block, Table):
            header, *rows = block.lines()
            head = "".join(element("th", cell) for cell in header)
            body = "".join(f"<tr>{''.join(element('td', c) for c in row)}</tr>" for row in rows)
            parts.append(
                f'<table style="margin-left:0"><thead><tr>{head}</tr></thead>'
                f"<tbody>{body}</tbody></table>"
            )
        elif isinstance(block, Code):
            parts.append(element("pre", block.text))
        elif isinstance(block, Heading):
            parts.append(f"<p>{element('strong', block.text)}</p>")
        else:
            parts.append(element("p", block))
    # No colours, so that it suits any theme. The classes keep MathJax off "__cudnn$conv".
    return f'<div class="perflab tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def as_markdown(blocks: Sequence[Block]) -> str:
    def inline(text: str) -> str:
        return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", _one_line(anonymise(text)).strip())

    parts = []
    for block in blocks:
        if isinstance(block, Table):
            lines = [[inline(cell) for cell in line] for line in block.lines()]
            lines.insert(1, ["---"] * len(block.header))
            parts.append("\n".join(f"| {' | '.join(line)} |" for line in lines))
        elif isinstance(block, Code):
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", block.text))])
            parts.append(f"{fence}\n{printable(anonymise(block.text))}\n{fence}")
        elif isinstance(block, Heading):
            parts.append(f"**{inline(block.text)}**")
        else:
            parts.append(inline(block))
    return "\n\n".join(parts) + "\n"


# An underscore inside a word is plain text in Markdown, and names read better without escapes.
_MARKDOWN_SYNTAX = re.compile(
    r"[\\`*\[\]<>|&~$@#]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=^\d)[.)](?= )|:(?=//)"
)
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_HOME_FOLDERS = re.compile(r"(?:/home/|/Users/|\b[A-Za-z]:\\+Users\\+)[^/\\\s\"']+")


def printable(text: str) -> str:
    """Spell out control characters, which could otherwise drive a terminal."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def _one_line(text: str) -> str:
    return printable(re.sub(r"\r?\n|\t", " ", text))


def anonymise(text: str) -> str:
    """Take home folders, and this machine's user and host names, out of paths and text."""
    with suppress(RuntimeError, KeyError, OSError):  # a container may have no user entry
        if len(home := str(Path.home())) > 1:
            text = re.sub(rf"{re.escape(home)}(?![\w.-])", "~", text)
        text = text.replace(f"/{getpass.getuser()}/", "/USER/")
    text = _HOME_FOLDERS.sub("~", text)
    if host := socket.gethostname():
        text = re.sub(rf"(?<![\w-]){re.escape(host)}(?![\w-])", "HOST", text)
    return text


def number(value: float) -> str:
    """Three significant digits, with no exponent for everyday sizes."""
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e9 else f"{value:.3g}"


def time_unit(value_s: float) -> tuple[float, str]:
    """The factor and the unit in which a number of seconds reads best."""
    units = ((1.0, "s"), (1e3, "ms"), (1e6, "µs"))
    return next((unit for unit in units if abs(value_s) * unit[0] >= 0.9995), (1e9, "ns"))


def duration(value_s: float) -> str:
    """
    >>> duration(0.01807)
    '18.1 ms'
    """
    factor, unit = time_unit(value_s)
    return f"{number(value_s * factor)} {unit}"


def byte_size(count: float) -> str:
    """
    >>> byte_size(3.4e9)
    '3.4 GB'
    """
    units = ((1e9, "GB"), (1e6, "MB"), (1e3, "kB"))
    scale, unit = next((unit for unit in units if abs(count) >= 0.9995 * unit[0]), (1, "B"))
    return f"{number(count / scale)} {unit}"
