"""What a draft model has missed while it slept, by request and by cached block.

A mistake here costs acceptance, never an answer: the target verifies every draft against its own cache.
"""

from collections.abc import Callable, Iterable, Sequence

from serve.engine.instructions import Span


class Backlog:
    """A `write` is the span that a step has the target compute. It may start early, if in doubt."""

    def __init__(self, block_size: int, blocks_of: Callable[[str], Sequence[int]]) -> None:
        self._block_size = block_size
        self._blocks_of = blocks_of
        self._first_missed: dict[str, int] = {}
        self._stale_blocks: set[int] = set()

    def admit(self, write: Span) -> None:
        """A request starts, or starts again. Blocks from the prefix cache may lack the drafter's part."""
        self.forget(write.request)
        cached = self._blocks_of(write.request)[: write.start // self._block_size]
        stale = next((place for place, block in enumerate(cached) if block in self._stale_blocks), None)
        if stale is not None:
            self._first_missed[write.request] = stale * self._block_size
        # Until `record` says otherwise: a request admitted later in this step may already find these.
        self._stale_blocks.update(self._blocks(*write))

    def miss_everything(self, requests: Iterable[str], blocks: int) -> None:
        self._first_missed, self._stale_blocks = dict.fromkeys(requests, 0), set(range(blocks))

    def forget(self, request: str) -> None:
        self._first_missed.pop(request, None)

    def missed(self, write: Span) -> int:
        return max(write.start - self._first_missed.get(write.request, write.start), 0)

    def is_current(self, request: str) -> bool:
        return request not in self._first_missed

    def catch_up(self, starts: Iterable[tuple[str, int]], budget: int) -> list[Span]:
        """Spans that bring these requests up to these positions, in order, within a budget of tokens."""
        spans = []
        for request, position in starts:
            if self.is_current(request):
                continue
            start = self._first_missed.pop(request)
            end = min(position, start + budget)
            if end < position:
                self._first_missed[request] = end
            if end > start:
                spans.append(Span(request, start, end))
                budget -= end - start
                whole = end if end == position else end - end % self._block_size
                self._stale_blocks.difference_update(self._blocks(request, start, whole))
        return spans

    def record(self, writes: Iterable[Span], drafter_runs: bool) -> None:
        size = self._block_size
        for request, start, end in writes:
            opens_block = (start - 1) // size != (end - 1) // size
            if drafter_runs and self.is_current(request):
                if opens_block:
                    self._stale_blocks.difference_update(self._blocks(request, start, end))
            elif opens_block or self.is_current(request):
                self._first_missed.setdefault(request, start)
                self._stale_blocks.update(self._blocks(request, start, end))

    def _blocks(self, request: str, start: int, end: int) -> Sequence[int]:
        return self._blocks_of(request)[start // self._block_size : -(-end // self._block_size)]
