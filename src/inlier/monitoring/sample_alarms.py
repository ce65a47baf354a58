"""Alarms on a sequence of separately scored samples, such as vibration snapshots."""

from dataclasses import dataclass

from inlier.monitoring.alarms import (
    ALARM_CLEARED,
    ALARM_ON,
    ALARM_RAISED,
    CLEAR_ROW_COUNT,
    should_raise_alarm,
)


@dataclass
class SampleAlarm:
    """Applies the hysteresis of a monitor's alarms to one verdict at a time."""

    is_raised: bool = False
    flagged_run_length: int = 0
    normal_run_length: int = 0

    def add_verdict(self, is_anomaly: bool) -> str:
        """Return the alarm status after this sample: "raised", "on", "cleared" or empty."""
        self.flagged_run_length = self.flagged_run_length + 1 if is_anomaly else 0
        self.normal_run_length = 0 if is_anomaly else self.normal_run_length + 1
        if self.is_raised:
            self.is_raised = self.normal_run_length < CLEAR_ROW_COUNT
            return ALARM_ON if self.is_raised else ALARM_CLEARED
        # No moving average carries one sample's score into the next, so every flagged sample is strong.
        self.is_raised = bool(should_raise_alarm(self.flagged_run_length, is_strong=True))
        return ALARM_RAISED if self.is_raised else ""
