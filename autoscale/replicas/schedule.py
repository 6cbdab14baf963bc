"""The minimum that a policy's schedule sets at a moment."""

from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from configs.schema.policy import DAYS, Policy, Window


def minimum_at(policy: Policy, now_s: float) -> int:
    """`now_s` is Unix time. A window opens early, so that its replicas are ready when it starts."""
    if not policy.schedule:
        return policy.min_replicas
    zone = ZoneInfo(policy.timezone)
    now, soon = (datetime.fromtimestamp(now_s + lead_s, zone) for lead_s in (0, policy.replica_start_s))
    return max([policy.min_replicas, *(w.min_replicas for w in policy.schedule if _overlaps(w, now, soon))])


def _overlaps(window: Window, first: datetime, last: datetime) -> bool:
    for days in range(-1, (last.date() - first.date()).days + 1):
        day = first.date() + timedelta(days)
        if DAYS[day.weekday()] in window.days:
            start = datetime.combine(day, window.start, first.tzinfo)
            end = datetime.combine(day + timedelta(window.end <= window.start), window.end, first.tzinfo)
            if start <= last and first < end:
                return True
    return False
