"""What a notebook needs: its settings, and figures that name their evidence."""

from perflab.suite.claims import all_hold, compiled, interpreted, measured, quoted
from perflab.suite.settings import start

__all__ = ["all_hold", "compiled", "interpreted", "measured", "quoted", "start"]
