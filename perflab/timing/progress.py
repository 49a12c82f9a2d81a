"""A progress bar for long measurements, shown only where a person is watching a notebook."""

import html
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_QUIET_S = 1.0  # shorter measurements show nothing; longer ones update this often


def _watched() -> bool:
    """papermill and nbval run cells with input turned off, and JupyterLab with it on."""
    ipython = sys.modules.get("IPython")
    kernel = getattr(ipython and ipython.get_ipython(), "kernel", None)
    request = kernel.get_parent() if hasattr(kernel, "get_parent") and kernel else {}
    return bool(request.get("content", {}).get("allow_stdin"))


@contextmanager
def progress() -> Iterator[Callable[[str, float], None]]:
    """Yield `report(text, fraction)`, to be called between timed blocks."""
    if not _watched():
        yield lambda text, fraction: None
        return

    from IPython.display import display

    handle: Any = None
    due = time.monotonic() + _QUIET_S

    def report(text: str, fraction: float) -> None:
        nonlocal handle, due
        if time.monotonic() < due:
            return
        bar = {"text/html": f'<progress value="{fraction:.2f}"></progress> {html.escape(text)}'}
        if handle is None:
            handle = display(bar, raw=True, display_id=True)
        else:
            handle.update(bar, raw=True)
        due = time.monotonic() + _QUIET_S

    try:
        yield report
    finally:
        if handle is not None:
            handle.update({"text/html": ""}, raw=True)
