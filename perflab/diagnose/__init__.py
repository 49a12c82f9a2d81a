"""Name the cause of a slow function, the line, and the fix."""

from perflab.diagnose.explaining import explain

__all__ = ["explain"]
