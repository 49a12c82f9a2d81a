"""Copies of the caller's arrays, for a function that donates its inputs or writes to them."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import ModuleType
from typing import Any

from perflab.timing.waiting import framework


def is_donated(value: Any) -> bool:
    return framework(value) == "jax" and value.is_deleted()


def copy_arrays(value: Any, copies: dict[int, Any]) -> Any:
    """Copy each array, and each container on the way to one. Everything else is shared."""
    if id(value) in copies:
        return copies[id(value)]
    if not any(True for _ in _arrays(value, set())):
        return value
    copies[id(value)] = value  # what a cycle of references will find
    if framework(value):
        result = _copy(value)
    else:
        children, rebuild = _open(value)
        result = rebuild([copy_arrays(child, copies) for child in children])
    copies[id(value)] = result
    return result


def _arrays(value: Any, seen: set[int]) -> Iterator[Any]:
    if framework(value):
        yield value
    elif id(value) not in seen:
        seen.add(id(value))
        for child in _open(value)[0]:
            yield from _arrays(child, seen)


def _copy(array: Any) -> Any:
    if framework(array) == "numpy":
        return array.copy(order="K") if array.flags.writeable else array
    if framework(array) == "torch":
        clone = array.detach().clone()
        if isinstance(array, sys.modules["torch"].nn.Parameter):
            return type(array)(clone, array.requires_grad)
        return clone.requires_grad_(array.requires_grad)
    return array.copy().block_until_ready()


def _open(value: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """What a container holds, and how to make another like it."""

    def like(target: Callable[[Any], Any], keys: list[Any]) -> Callable[[list[Any]], Any]:
        def rebuild(children: list[Any]) -> Any:
            twin = copy.copy(value)
            target(twin).update(zip(keys, children, strict=True))
            return twin

        return rebuild

    if isinstance(value, dict):
        return list(value.values()), like(lambda twin: twin, list(value))
    if isinstance(value, list | tuple):
        return list(value), getattr(value, "_make", type(value))
    if "jax" in sys.modules:
        with suppress(ValueError):  # it is a leaf
            tree = sys.modules["jax"].tree_util
            children, structure = tree.tree_flatten(value, is_leaf=lambda x: x is not value)
            if not tree.treedef_is_leaf(structure):
                return children, structure.unflatten
    # Callables are left alone: a model's hooks and its optimiser refer to the one that exists.
    if hasattr(value, "__dict__") and not (callable(value) or isinstance(value, ModuleType)):
        return list(vars(value).values()), like(vars, list(vars(value)))
    return [], lambda _: value
