"""Benchmarks across commits: tag them, run them, store their results, and compare those."""

from perflab.bench.comparison import diff
from perflab.bench.files import read
from perflab.bench.passes import forward_backward
from perflab.bench.registry import benchmark
from perflab.bench.runner import run

__all__ = ["benchmark", "diff", "forward_backward", "read", "run"]
