"""The K controller: how many tokens to draft, from measured acceptance and measured step cost."""

from autoscale.speculation.controller import Controller
from autoscale.speculation.messages import Explanation, Knowledge, Load, Plan, Reason, Step
from autoscale.speculation.reading import Reading
from autoscale.speculation.repeats import Repeat, Repeats

__all__ = [
    "Controller",
    "Explanation",
    "Knowledge",
    "Load",
    "Plan",
    "Reading",
    "Reason",
    "Repeat",
    "Repeats",
    "Step",
]
