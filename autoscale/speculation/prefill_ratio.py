"""Prompt tokens for each generated token. A drafter that sleeps at K=0 is spared reading them."""

from collections.abc import Iterable

MEMORY_REQUESTS = 10


class PrefillRatio:
    def __init__(self) -> None:
        self._prompts: dict[str, int] = {}
        self._generated: dict[str, int] = {}
        self._past_prompts = self._past_generated = 0.0

    def update(self, batch: Iterable[tuple[str, int, int]]) -> float:
        """Takes each request with its prompt tokens yet to be computed, and the tokens it has generated.

        Finished requests tell how long answers are. The running ones' ratio can only fall, so it is a
        ceiling: a long answer is not held back by the short ones before it.
        """
        prompts = generated = 0
        for request, uncomputed, so_far in batch:
            prompts += self._prompts.setdefault(request, max(uncomputed, 0))
            generated += so_far + 1
            self._generated[request] = so_far + 1
        return min(self._past_prompts / max(self._past_generated, 1), prompts / max(generated, 1))

    def forget(self, request: str) -> None:
        if request in self._prompts:
            kept = 1 - 1 / MEMORY_REQUESTS
            self._past_prompts = kept * self._past_prompts + self._prompts.pop(request)
            self._past_generated = kept * self._past_generated + self._generated.pop(request)
