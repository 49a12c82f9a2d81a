"""Asking git about the benchmarked code. Nothing here writes to the user's repository."""

import os
import subprocess
import tempfile
from pathlib import Path

from perflab.errors import InputError

# Git sets these for hooks, where they would point every command at the hook's repository.
_INHERITED = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")


def _git(folder: Path, *arguments: str, **variables: str) -> str:
    environment = {key: value for key, value in os.environ.items() if key not in _INHERITED}
    # Git runs a hook whenever it writes an index, and may leave part of one in .git.
    settings = ["core.hooksPath=/dev/null", "core.splitIndex=false", "core.sparseCheckout=false"]
    try:
        done = subprocess.run(
            ["git", *(word for setting in settings for word in ("-c", setting)), *arguments],
            cwd=folder,
            env=environment | {"GIT_OPTIONAL_LOCKS": "0"} | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
    except OSError as error:
        raise InputError(f"Cannot run git in {folder}: {error.strerror}.") from None
    if done.returncode:
        raise InputError(f"git failed in {folder}: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout).removesuffix("\n")


def root(folder: Path) -> Path | None:
    """The top of the working tree that holds this folder."""
    try:
        return Path(_git(folder, "rev-parse", "--show-toplevel")).resolve()
    except InputError:
        return None


def resolve(folder: Path, revision: str) -> str | None:
    """The sha of the commit that a revision names."""
    try:
        return _git(folder, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    except InputError:
        return None


def changed_files(tree: Path) -> list[str]:
    """Tracked files with changes, and Python files that are not tracked yet."""
    status = _git(tree, "status", "--porcelain", "-z", "--no-renames", "--untracked-files=all")
    entries = filter(None, status.split("\0"))
    return [entry[3:] for entry in entries if not entry.startswith("??") or entry.endswith(".py")]


def check_out(tree: Path, sha: str, target: Path) -> None:
    """Fill a folder with a commit's files, and with those of the submodules that are cloned.

    `git worktree add` would register the folder in .git, where a kill would leave the entry
    behind. A private index gives the same work tree with nothing to undo.
    """
    target.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        index = str(Path(scratch, "index"))
        _git(tree, "read-tree", "--no-recurse-submodules", sha, GIT_INDEX_FILE=index)
        _git(tree, f"--work-tree={target}", "checkout-index", "--all", GIT_INDEX_FILE=index)
    for entry in _git(tree, "ls-tree", "-r", "-d", "-z", sha).split("\0"):
        if entry.startswith("160000"):
            facts, name = entry.split("\t", 1)
            if (tree / name / ".git").exists():
                check_out(tree / name, facts.split()[2], target / name)
