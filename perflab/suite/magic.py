"""`%measure EXPR`: the `%timeit` that waits for the device."""

from typing import Any

from perflab.errors import InputError
from perflab.timing.measuring import measure
from perflab.timing.results import Timing


def load_ipython_extension(shell: Any) -> None:
    """Called by `%load_ext perflab`."""
    from IPython.core.magic import no_var_expand

    @no_var_expand  # braces in the expression are Python's, not IPython's
    def measure_line(line: str) -> Timing:
        """Time an expression and wait for its arrays: %measure f(x)"""
        expression = line.strip()
        try:
            compile(expression, "<%measure>", "eval")
        except SyntaxError:
            raise InputError(
                "%measure takes one expression, whose value it waits for.\n"
                "  wrong: %measure y = f(x)\n"
                "  right: %measure f(x)"
            ) from None
        return measure(eval(f"lambda: (\n{expression}\n)", shell.user_ns), name=expression)

    shell.register_magic_function(measure_line, "line", "measure")
