"""Which samples a round trains on, and which it judges by."""

from collections.abc import Iterable
from typing import NamedTuple

from cluster.train.run import Text
from configs.errors import UserError
from serve.learning.samples import SHORTEST_ANSWER, Exchange

FEWEST_TO_TRAIN, FEWEST_TO_JUDGE, MOST_TO_JUDGE = 24, 8, 200
JUDGED_SHARE = 6


class Selection(NamedTuple):
    training: list[Text]
    held_out: list[Text]


def select(
    newest_first: Iterable[Exchange], seen_until_s: float, longest: int, most_tokens: int
) -> Selection:
    """The newest requests are held out, unless a drafter has seen them or an earlier one had the same prompt.

    `seen_until_s` is when the last tuned drafter took its samples. A text has at most `longest` tokens.
    """
    firsts: dict[int, tuple[float, Text]] = {}  # By prompt. An older request replaces a newer one.
    for time_s, prompt, answer in newest_first:
        if len(prompt) + SHORTEST_ANSWER <= longest:
            text, name = Text([*prompt, *answer][:longest], len(prompt)), hash(tuple(prompt))
            most_tokens -= 0 if name in firsts else len(text.tokens)
            if name in firsts or most_tokens >= 0:
                firsts[name] = time_s, text
    in_order = sorted(firsts.values(), key=lambda each: each[0])
    unseen = sum(time_s > seen_until_s for time_s, _ in in_order)
    judged = min(max(len(in_order) // JUDGED_SHARE, FEWEST_TO_JUDGE), MOST_TO_JUDGE, unseen)
    if judged < FEWEST_TO_JUDGE or len(in_order) - judged < FEWEST_TO_TRAIN:
        raise UserError(
            f"too little traffic: {len(in_order)} different requests, {unseen} of them new; "
            f"it needs {FEWEST_TO_TRAIN + FEWEST_TO_JUDGE} and {FEWEST_TO_JUDGE}, from keys that allow it"
        )
    texts = [text for _, text in in_order]
    return Selection(texts[:-judged], texts[-judged:])
