"""Counting compilations by JAX, torch.compile and Triton."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_JAX_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"


@contextmanager
def counting_compiles() -> Iterator[Callable[[], int]]:
    """Yield a function whose value rises whenever a framework that is imported compiles."""
    count = 0

    def on_jax_event(event: str, duration_secs: float, **_: Any) -> None:
        nonlocal count
        count += event == _JAX_COMPILE_EVENT

    def on_triton_compile(**details: Any) -> Any:
        nonlocal count
        count += 1
        return users_hook(**details) if users_hook else None

    def total() -> int:
        counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {})
        return count + counters.get("stats", {}).get("unique_graphs", 0)

    with ExitStack() as undo:
        if jax := sys.modules.get("jax"):
            jax.monitoring.register_event_duration_secs_listener(on_jax_event)
            undo.callback(jax.monitoring.unregister_event_duration_listener, on_jax_event)
        if triton := sys.modules.get("triton"):
            users_hook = triton.knobs.runtime.jit_post_compile_hook
            triton.knobs.runtime.jit_post_compile_hook = on_triton_compile
            undo.callback(setattr, triton.knobs.runtime, "jit_post_compile_hook", users_hook)
        yield total
