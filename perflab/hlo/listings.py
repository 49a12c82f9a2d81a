"""Tables of what a dump folder holds."""

from pathlib import Path

from perflab.display import Page, Table, byte_size
from perflab.errors import InputError
from perflab.hlo import folders
from perflab.hlo.diffing import diff
from perflab.hlo.modules import shorten
from perflab.hlo.parsing import parse

_SHOWN = 15


def programs(folder: Path, chosen: folders.Compilation) -> Page:
    """The largest programs in a folder, and which one is shown."""
    found = sorted(folders.programs(folder), key=lambda program: -program.text_bytes)
    showing = f"Showing {chosen.latest.name}."
    if not chosen.optimized:
        showing += " The folder has no optimized form of this program."
    if len(found) == 1:
        return Page([showing])
    rows = [[each.name, byte_size(each.text_bytes), len(each.passes)] for each in found[:_SHOWN]]
    advice = f"The folder holds {len(found)} programs. Choose another with --module NAME."
    return Page([Table(["program", "text", "passes"], rows), f"{showing} {advice}"])


def passes(program: folders.Compilation) -> Page:
    """The passes that changed a program, and how."""
    if not program.passes:
        raise InputError(
            f"No passes of {program.name} were dumped. Use hlo.dump(..., passes=True), or "
            "XLA_FLAGS=--xla_dump_hlo_pass_re=.*"
        )
    before = parse(program.unoptimized or program.passes[0][1])
    rows: list[list[object]] = [["(start)", len(before.instructions), ""]]
    for name, path in program.passes:
        if change := diff(before, after := parse(path)):
            counts = ", ".join(f"{count:+} {op}" for op, count in change.op_counts.items())
            rows.append([name, len(after.instructions), shorten(counts or "same opcodes", 80)])
        before = after
    return Page([program.name, Table(["after pass", "instructions", "change"], rows)])
