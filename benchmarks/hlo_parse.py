"""How fast `hlo.parse` reads a large compiled program. Run `python benchmarks/hlo_parse.py`."""

import re
import time
from statistics import median

import jax
import jax.numpy as jnp
from jaxlib._hlo import hlo_module_from_text

from perflab import hlo
from perflab.display import duration, table

INSTRUCTIONS = 50_000


def loss(weights, x):
    for w in weights:
        x = x + jax.nn.gelu(jax.nn.softmax(x @ w @ x.T) @ x)
    return jnp.mean(x**2)


def enlarge(module) -> str:
    """Repeat a real program's computations under new names, which is quicker than compiling."""
    start = re.search(r"^%", module.text, re.MULTILINE).start()
    header, body = module.text[:start], module.text[start:]
    copies = range(INSTRUCTIONS // len(module.instructions))
    plain = body.replace("ENTRY ", "")
    return header + "".join(re.sub(r"%(?=\w)", f"%c{n}_", plain) for n in copies) + body


def seconds(parser, text: str) -> float:
    start = time.perf_counter()
    parser(text)
    return time.perf_counter() - start


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    args = ([jnp.ones((64, 64))] * 4, jnp.ones((128, 64)))
    rows = []
    for target in [None, "h100"] if hlo.can_cross_compile() else [None]:
        text = enlarge(hlo.dump(jax.grad(loss), *args, target=target).optimized)
        count = len((module := hlo.parse(text)).instructions)
        if count != sum(len(c.instructions()) for c in hlo_module_from_text(text).computations()):
            raise SystemExit("XLA's own parser finds another number of instructions.")
        # A few turns each are enough for calls this long, and keep the benchmark short.
        turns = [(seconds(hlo.parse, text), seconds(hlo_module_from_text, text)) for _ in range(3)]
        time_s, ratio = median(t[0] for t in turns), median(ours / xla for ours, xla in turns)
        what = f"{count:,} instructions for {target or 'the CPU'}, {len(text) / 1e6:.0f} MB"
        measured = f"{duration(time_s)}, {ratio:.2f}× XLA's own parser"
        rows.append([f"parse {what}", "a few seconds", measured, "yes" if time_s <= 3 else "no"])

    start = time.perf_counter()
    same = hlo.diff(module, text).same
    rows.append(["parse and diff the last", "", duration(time.perf_counter() - start), ""])
    if not same:
        raise SystemExit("A program differs from itself.")
    print(table(["what", "target", "measured", "met"], rows))


if __name__ == "__main__":
    main()
