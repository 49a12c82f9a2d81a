"""The blocked reduction: flat temporaries, at no more than 1.1× the time of unroll 16."""

from functools import partial

import jax

import perflab
from perflab.display import byte_size, duration, table
from perflab.workloads import scan

ROWS = 20_000
MET = {True: "yes", False: "no", None: "inconclusive"}

run = perflab.suite.start()
rows = []
for name, operation in [("product", scan.PRODUCT), ("sum", scan.SUM)]:
    forms = {
        "blocked": jax.jit(partial(scan.blocked, operation=operation)),
        "unroll 16": jax.jit(partial(scan.sequential, operation=operation, unroll=16)),
    }
    temporaries = []
    for count in (16, 32, 64, 128, 256):
        terms = scan.factors(ROWS, count)
        program = forms["blocked"].lower(terms).compile()
        temporaries.append(program.memory_analysis().temp_size_in_bytes)
        if count in (64, 256):
            result = perflab.compare(forms, terms, check=scan.agree)
            ratio = result.ratio("blocked", "unroll 16")
            times = " against ".join(duration(t.median_s) for t in result.timings.values())
            what = f"{name} of {count} terms: time of blocked over unroll 16's"
            rows.append([what, "1.1× or less", f"{ratio}; {times}", MET[ratio.at_most(1.1)]])
    least, most = min(temporaries), max(temporaries)
    what = f"{name}: temporaries from 16 to 256 terms"
    measured = f"{byte_size(least)} to {byte_size(most)}"
    rows.append([what, "within 10%", measured, MET[most <= 1.1 * least]])
print(run, f"{ROWS:,} rows.", table(["what", "target", "measured", "met"], rows), sep="\n\n")
