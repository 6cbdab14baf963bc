"""The K controller: how many tokens to draft, from measured acceptance and measured step cost."""

from autoscale.speculation.controller import Controller
from autoscale.speculation.graphs import Graphs
from autoscale.speculation.messages import DrafterTraits, Explanation, Knowledge, Load, Plan, Reason, Step

__all__ = [
    "Controller",
    "DrafterTraits",
    "Explanation",
    "Graphs",
    "Knowledge",
    "Load",
    "Plan",
    "Reason",
    "Step",
]
