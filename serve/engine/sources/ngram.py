"""vLLM's `ngram` search. It runs within the step whatever K is, and has no draft for most requests."""

import math
from collections.abc import Sequence
from dataclasses import replace

from autoscale.speculation import DrafterTraits, Load, Plan
from serve.engine.sources.base import Drafts, Scheduled, SourceContext
from serve.engine.sources.in_step import InStepSource

MEMORY_SEARCHES = 500


class NgramSource(InStepSource):
    def __init__(self, context: SourceContext) -> None:
        super().__init__(context)
        self.traits = DrafterTraits(max_passes=0)
        self._searching: list[Scheduled] = []
        self._searches = self._finds = 1.0

    def before_scheduling(self) -> None:
        searched, self._searching = self._searching, []
        kept = math.exp(-len(searched) / MEMORY_SEARCHES)
        self._searches = kept * self._searches + len(searched)
        self._finds = kept * self._finds + sum(bool(each.request.spec_token_ids) for each in searched)

    def offer(self, batch: Sequence[Scheduled], load: Load) -> Load:
        return replace(super().offer(batch, load), found=self._finds / self._searches)

    def draft(self, batch: Sequence[Scheduled], plan: Plan, drafts: Drafts) -> None:
        super().draft(batch, plan, drafts)
        self._searching = [each for each in batch if drafts.lengths.get(each.id)]
