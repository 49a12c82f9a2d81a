"""XLA's slow-operation alarms: find them in a log, catch them live, and say what they mean."""

from perflab.alarms.alarm import Alarm
from perflab.alarms.capturing import capture
from perflab.alarms.parsing import parse
from perflab.alarms.summary import summarize

__all__ = ["Alarm", "capture", "parse", "summarize"]
