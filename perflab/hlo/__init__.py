"""Read what XLA compiled: dump it, parse it, profile it, compare it and check it."""

from perflab.hlo.checking import check
from perflab.hlo.cross import can_cross_compile
from perflab.hlo.diffing import diff
from perflab.hlo.dumping import dump
from perflab.hlo.parsing import parse
from perflab.hlo.profiling import profile

__all__ = ["can_cross_compile", "check", "diff", "dump", "parse", "profile"]
