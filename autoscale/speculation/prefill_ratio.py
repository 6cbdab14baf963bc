"""Prompt tokens for each generated token. A drafter that sleeps at K=0 does not have to read them."""

from collections.abc import Iterable

MEMORY_REQUESTS = 10


class PrefillRatio:
    def __init__(self) -> None:
        self._prompts: dict[str, int] = {}
        self._generated: dict[str, int] = {}
        self._past_prompts = self._past_generated = 0.0

    def update(self, batch: Iterable[tuple[str, int, int]]) -> float:
        """The ratio, given each running request's ID, uncomputed prompt tokens and generated tokens.

        Finished requests give the estimate. The running requests' own ratio can only fall, so it is an
        upper limit. That lets a long answer get drafts even if the answers before it were short.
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
