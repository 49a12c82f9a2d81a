"""The pieces of HLO's text form. Every repeat is atomic, so no input can make one backtrack."""

import codecs
import re

MAX_NESTING = 40

STRING = r'"[^"\\\n]*+(?>(?:\\.[^"\\\n]*+)*)"'
SPACE = r"\s*+(?>(?:(?:/\*[^*\n]*+\*/|//[^\n]*+)\s*+)*)"
NAME = r"[A-Za-z_][\w.\-]*+"


def _bracketed(depth: int) -> str:
    inner = f"|{_bracketed(depth - 1)}" if depth > 1 else ""
    return rf'[(\[{{](?>(?:[^()\[\]{{}}"]++|{STRING}{inner})*)[)\]}}]'


GROUP = _bracketed(MAX_NESTING)
COMMENT = re.compile(r"/\*[^*\n]*+\*/")
_ITEM = re.compile(rf'(?>(?:[^,()\[\]{{}}"]++|{STRING}|{GROUP})+)')
_FIELD = re.compile(rf"(?<!\w)(\w++)=({STRING}|[^\s{{}}]*+)")


def split_commas(text: str) -> list[str]:
    """Split at the commas that no bracket encloses."""
    if "/*" in text:
        text = COMMENT.sub("", text)
    items = _ITEM.findall(text) if "[" in text or "(" in text else text.split(",")
    return [stripped for item in items if (stripped := item.strip())]


def fields(text: str) -> dict[str, str]:
    """
    >>> fields('{op_name="jit(f)/add" source_line=3}')
    {'op_name': 'jit(f)/add', 'source_line': '3'}
    """
    return {key: unquote(value) for key, value in _FIELD.findall(text)}


_ESCAPE = re.compile(rb"\\(?:[0-3][0-7]{2}|x[0-9a-fA-F]{2}|[nrt\"'\\])")


def unquote(text: str) -> str:
    """Undo XLA's C escapes, which spell a non-ASCII character as its UTF-8 bytes in octal."""
    if not text.startswith('"'):
        return text
    text = text[1:-1]
    if "\\" not in text:
        return text
    raw = text.encode(errors="replace")
    if b"\\" in _ESCAPE.sub(b"", raw):
        return text  # not C-escaped after all: a paste has already halved the backslashes
    return codecs.escape_decode(raw)[0].decode(errors="replace")


def integers(text: str) -> tuple[int, ...]:
    """The whole numbers in an attribute such as `{0,2}` or `3x3`."""
    return tuple(map(int, re.findall(r"[0-9]{1,19}", text)))
