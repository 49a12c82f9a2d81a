"""Is A really slower than B, why, and what fixes it?"""

from perflab import suite
from perflab.suite.claims import claim
from perflab.suite.magic import load_ipython_extension as load_ipython_extension
from perflab.timing.agreement import OutputMismatch
from perflab.timing.measuring import compare, measure

__all__ = ["OutputMismatch", "claim", "compare", "measure", "suite"]
