"""One HLO instruction, and how to read one from text."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from perflab.hlo.shapes import Shape, parse_shape
from perflab.hlo.sources import FrameTables, Location
from perflab.hlo.syntax import GROUP, NAME, SPACE, STRING, fields, integers, split_commas, unquote

CONTROL_FLOW = frozenset({"while", "call", "conditional", "async-start", "call-start"})
# These only name or regroup buffers: nothing runs for them.
BOOKKEEPING = frozenset(
    {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
    | {"add-dependency", "opt-barrier", "async-update", "async-done", "call-done"}
)
CALLING_ATTRIBUTES = (
    *("condition", "body", "calls", "to_apply", "select", "scatter"),
    *("branch_computations", "true_computation", "false_computation", "called_computations"),
)

_HEAD = re.compile(
    rf"(ROOT\s++)?(?:%?({NAME})\s*+=\s*+)?((?:[a-z][a-z0-9]*+)?(?>(?:{GROUP})+))\s*+"
    rf"([a-z][\w-]*+)(?=\()({GROUP})"
)
_ATTRIBUTE = re.compile(
    rf"{SPACE},{SPACE}([\w-]++)="
    rf'((?>(?:[^,\n()\[\]{{}}"/]++|{STRING}|{GROUP}|/(?![/*])|,(?=[\d\[{{]))+))'
)
_TRIP_COUNT = re.compile(r'known_trip_count\\?":\{(?:\\?"n\\?":\\?"?([0-9]{1,19}))?')


@dataclass(slots=True, eq=False, repr=False)
class Instruction:
    """The parser fills this in. Nothing changes it afterwards."""

    name: str
    opcode: str
    shape: Shape
    operands: tuple[str, ...]  # names within the same computation
    operand_shapes: tuple[Shape, ...]  # empty for a lone instruction printed without them
    literal: str  # a constant's value, or a parameter's number
    attributes: Mapping[str, str]  # as printed
    called: tuple[str, ...]  # computations; a loop gives its condition, then its body
    op_name: str | None
    location: Location | None  # its own; Module.locate looks further
    is_root: bool
    text: str
    computation: str = ""

    @property
    def custom_call_target(self) -> str | None:
        return unquote(self.attributes.get("custom_call_target", "")) or None

    @property
    def trip_count(self) -> int | None:
        """How often a `while` runs its body, if XLA knows."""
        match = _TRIP_COUNT.search(self.attributes.get("backend_config", ""))
        return int(match[1] or 0) if match else None

    @property
    def window(self) -> dict[str, tuple[int, ...]]:
        """A window's size, stride and dilations, with one number for each dimension."""
        printed = fields(self.attributes.get("window", ""))
        return {key: integers(value) for key, value in printed.items() if key != "pad"}

    @property
    def brief(self) -> str:
        """Its text without layouts, metadata or the backend's settings."""
        kept = [
            f", {key}={value}"
            for key, value in self.attributes.items()
            if key not in ("metadata", "backend_config", "frontend_attributes")
        ]
        inside = self.literal[:60] or ", ".join(self.operands or map(str, self.operand_shapes))
        head = f"{self.name} = " if self.name else ""
        return f"{head}{self.shape} {self.opcode}({inside}){''.join(kept)}"

    def __repr__(self) -> str:
        return self.brief


def read_instruction(
    text: str, start: int = 0, frames: FrameTables | None = None
) -> tuple[Instruction, int]:
    """Read the instruction at `start`, and say where it ends. Raises ValueError."""
    if not (head := _HEAD.match(text, start)):
        raise ValueError("expected an instruction, such as `%a = f32[8] add(%b, %c)`")
    root, name, shape, opcode, inside = head.groups()
    attributes, end = read_attributes(text, head.end())
    has_literal = opcode in ("constant", "parameter")
    operands, operand_shapes = ((), ()) if has_literal else _operands(inside[1:-1])
    metadata = fields(attributes["metadata"]) if "metadata" in attributes else {}
    instruction = Instruction(
        name=name or "",
        opcode=opcode,
        shape=parse_shape(shape),
        operands=operands,
        operand_shapes=operand_shapes,
        literal=inside[1:-1] if has_literal else "",
        attributes=attributes,
        called=tuple(
            callee.lstrip("%")
            for key in CALLING_ATTRIBUTES
            if key in attributes
            for callee in split_commas(attributes[key].strip("{}"))
        ),
        op_name=metadata.get("op_name") or None,
        location=(frames or FrameTables()).locate(metadata) if metadata else None,
        is_root=bool(root),
        text=text[start:end],
    )
    return instruction, end


def read_attributes(text: str, start: int) -> tuple[dict[str, str], int]:
    """Read every `, key=value` from `start` on, and say where they end."""
    attributes = {}
    while attribute := _ATTRIBUTE.match(text, start):
        attributes[attribute[1]] = attribute[2].rstrip()
        start = attribute.end()
    return attributes, start


def _operands(text: str) -> tuple[tuple[str, ...], tuple[Shape, ...]]:
    """XLA prints an operand as its name, its shape, or both."""
    names, shapes = [], []
    for item in split_commas(text):
        shape, _, name = (item, "", "") if item[-1] in ")]}" else item.rpartition(" ")
        if name:
            names.append(name.lstrip("%"))
        if shape:
            shapes.append(parse_shape(shape.strip()))
    return tuple(names), tuple(shapes)
