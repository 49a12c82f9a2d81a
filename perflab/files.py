"""Writing files so that a kill or a full disk never leaves half of one."""

import os
import uuid
from pathlib import Path


def write_atomically(path: Path, text: str, *, replace: bool = True) -> None:
    """Write all of the text or none of it. With `replace=False`, raise if the path exists."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if not replace:
            try:
                os.link(draft, path)  # unlike a rename, a link fails when the name is taken
                return
            except OSError:  # or this file system has no links; taking the name tells which
                path.touch(exist_ok=False)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
