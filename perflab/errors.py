"""The errors that every part of perflab shares."""

import importlib
from types import ModuleType


class InputError(ValueError):
    """Bad usage or bad input. The command line prints the message and exits with status 2."""


class MissingPackage(ImportError):
    """A package is not installed. The message holds the command that installs it."""


def install_hint(extra: str = "") -> str:
    """Say how to install perflab's own requirements, or those of one extra."""
    target = f'".[{extra}]"' if extra else "."
    return f"Run `pip install {target}` in the perflab checkout."


def require(module: str, *, extra: str = "") -> ModuleType:
    """Import a module, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing(error, extra=extra) from error


def missing(error: ModuleNotFoundError, *, extra: str = "") -> MissingPackage:
    """Reword a failed import so that it says what to do."""
    return MissingPackage(f"This needs {error.name}, which is not installed. {install_hint(extra)}")
