"""`perflab hlo`."""

from pathlib import Path
from typing import Annotated

import typer


def hlo(
    path: Annotated[
        Path, typer.Argument(metavar="FILE|DIR", help="Compiled HLO text, or an XLA dump folder.")
    ],
    other: Annotated[
        Path | None, typer.Argument(metavar="[OTHER]", help="Show what changed in this one.")
    ] = None,
    module: Annotated[
        str, typer.Option(metavar="NAME", help="Choose a folder's program by part of its name.")
    ] = "",
    passes: Annotated[
        bool, typer.Option("--passes", help="List what each pass in a folder changed.")
    ] = False,
) -> None:
    """Summarize a compiled program, or compare two."""
    from perflab.errors import InputError
    from perflab.hlo import diff, folders, listings, parse

    if other and passes:
        raise InputError("--passes takes one folder. To compare two passes, name their two files.")
    if other:
        print(diff(folders.main_file(path, module), folders.main_file(other, module)))
    elif passes:
        print(listings.passes(folders.choose(path, module)))
    else:
        summary = parse(folders.main_file(path, module))
        if path.is_dir():
            print(listings.programs(path, folders.choose(path, module)), end="\n\n")
        print(summary)
