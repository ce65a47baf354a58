"""Condition monitoring of sensor logs: a monitor, its alarms, and streams that score rows as they arrive."""

from inlier.monitoring import schema  # noqa: F401  (registers the schema)
from inlier.monitoring.alarms import Alarm
from inlier.monitoring.monitor import Monitor
from inlier.monitoring.stream import Stream, Verdict, Verdicts

__all__ = ["Alarm", "Monitor", "Stream", "Verdict", "Verdicts"]
