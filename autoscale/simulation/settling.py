"""The K that the real controller settles on, once it has seen a simulated engine at every K."""

from collections.abc import Callable

import numpy as np

from autoscale.speculation import Controller, Load, Step

ROUNDS = 8
_GOLDEN = (5**0.5 - 1) / 2  # Its multiples cover 0 to 1 more evenly than random draws, so few steps will do.


def settled_k(
    choices: tuple[int, ...],
    batch: int,
    context_tokens: int,
    acceptance: float,
    step_s: Callable[[float, int], float],
) -> int:
    if len(choices) == 1:
        return choices[0]
    controller = Controller(choices)
    load = Load(decoding=batch, waiting=0, context_tokens=batch * context_tokens, prefill_tokens=0)
    ks = choices * ROUNDS
    luck = (np.arange(1, len(ks) * batch + 1) * _GOLDEN % 1).reshape(len(ks), batch)
    runs = np.log(luck) // np.log(np.clip(acceptance, 0.001, 0.999))
    for k, run in zip(ks, runs, strict=True):
        accepted = tuple(np.minimum(run, k).astype(int).tolist())
        controller.observe(Step(load, k, (k,) * batch, accepted, step_s(batch, k)))
    controller.plan(load)
    return controller.explain().best_k
