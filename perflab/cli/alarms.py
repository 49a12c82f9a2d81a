"""`perflab alarms`."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from perflab.errors import InputError


def alarms(
    logs: Annotated[
        list[str],
        typer.Argument(metavar="LOG...", help="Text, .gz or .ipynb files. - is standard input."),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print every alarm as JSON.")] = False,
) -> None:
    """Find XLA's slow-operation alarms in logs, and say what they mean."""
    from perflab.alarms import Alarm, parse, summarize

    paths = [None if log == "-" else Path(log) for log in logs]
    for path in filter(None, paths):  # before a long log is read in vain
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name the logs in it, as in {path / '*.log'}.")
        if not path.exists():
            raise InputError(f"Cannot read {path}: there is no such file.")
    found: list[Alarm] = [alarm for path in paths for alarm in parse(path or sys.stdin)]
    if as_json:
        print(json.dumps({"alarms": list(map(dataclasses.asdict, found))}, indent=2))
    else:
        print(summarize(found))
