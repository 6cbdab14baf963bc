"""Tunes a whole draft model on its target's answers. It needs their tokens only, and not the target."""

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

from autoscale.speculation.trial import Tally
from cluster.train.run import Folder, Judgement, StageProgress, Text, TrainingPlan, read_texts, write
from configs.errors import UserError
from configs.schema.fleet import is_true

PASSES, WARM_UP_SHARE = 3, 0.05
_OPENING_TOKENS = 64


class Batch(NamedTuple):
    """Texts in one row, with their common beginning, such as a system prompt, only once."""

    tokens: list[int]
    positions: list[int]
    owners: list[int]
    """For each token, its text's place in the batch, or -1 in the common beginning."""
    asked: list[int]
    """The places whose next token is part of an answer."""

    @classmethod
    def of(cls, texts: Sequence[Text]) -> "Batch":
        common = _common(texts)
        batch = cls(list(texts[0].tokens[:common]), list(range(common)), [-1] * common, [])
        for owner, text in enumerate(texts):
            start = len(batch.tokens) - common
            batch.asked.extend(range(start + text.prompt_tokens - 1, start + len(text.tokens) - 1))
            batch.tokens.extend(text.tokens[common:])
            batch.positions.extend(range(common, len(text.tokens)))
            batch.owners.extend([owner] * (len(text.tokens) - common))
        return batch

    def predict(self, model: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """The logits at each asked place, and the token that came next."""
        tokens, positions, owners, asked = (torch.tensor(each, device=model.device) for each in self)
        may_see = ((owners[:, None] == owners) | (owners < 0)).tril()
        with torch.autocast(model.device.type, torch.bfloat16, enabled=model.device.type != "cpu"):
            output = model(
                tokens[None], may_see[None, None], positions[None], logits_to_keep=asked, use_cache=False
            )
        return output.logits[0].float(), tokens[asked + 1]


def tune(plan: TrainingPlan, folder: Folder, report: Callable[[StageProgress], None]) -> None:
    report(StageProgress("Loading the drafter"))
    recipe, texts = plan.recipe, read_texts(folder)
    training, held_out = texts[: -plan.held_out], texts[-plan.held_out :]
    trusted = is_true(plan.model["engine"].get("trust_remote_code"))
    model: Any = AutoModelForCausalLM.from_pretrained(
        str(recipe.parent), dtype="auto", trust_remote_code=trusted, attn_implementation="sdpa"
    )
    stored_as = model.dtype
    model.to("cpu" if plan.model["accelerator"] == "cpu" else "cuda", torch.float32)
    report(StageProgress("Judging the present drafter"))
    before = _tallies(model, held_out, recipe.batch_tokens)
    _fit(model, training, plan, report)
    report(StageProgress("Judging the candidate"))
    model.to(stored_as).save_pretrained(folder.root)  # It is judged as it is stored, after rounding.
    write(folder.judgement, Judgement(before, _tallies(model.float(), held_out, recipe.batch_tokens)))


def batches(texts: Sequence[Text], most_tokens: int) -> Iterator[Batch]:
    """In the order given."""
    taken: list[Text] = []
    for text in texts:
        together = [*taken, text]
        if (
            taken
            and sum(len(each.tokens) for each in together) - len(taken) * _common(together) > most_tokens
        ):
            yield Batch.of(taken)
            together = [text]
        taken = together
    if taken:
        yield Batch.of(taken)


def _common(texts: Sequence[Text]) -> int:
    """Each text keeps its prompt's last token, from which its answer's first is predicted."""
    columns = zip(*(each.tokens[: each.prompt_tokens - 1] for each in texts), strict=False)
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))


def _fit(
    model: Any, texts: Sequence[Text], plan: TrainingPlan, report: Callable[[StageProgress], None]
) -> None:
    """The learning rate falls to 0 by the last step, or by the time limit if that comes first."""
    chance, steps = random.Random(0), []
    for _ in range(PASSES):
        alike = sorted(
            chance.sample(texts, len(texts)),
            key=lambda text: text.tokens[: min(_OPENING_TOKENS, text.prompt_tokens // 2)],
        )
        grouped = list(batches(alike, plan.recipe.batch_tokens))
        steps += chance.sample(grouped, len(grouped))
    model.get_input_embeddings().requires_grad_(False)
    optimizer = torch.optim.AdamW(
        [each for each in model.parameters() if each.requires_grad], weight_decay=0, fused=True
    )
    began_s = time.monotonic()
    for step, batch in enumerate(steps):
        done = max((step + 0.5) / len(steps), (time.monotonic() - began_s) / (plan.seconds or math.inf))
        if done >= 1:
            break
        optimizer.param_groups[0]["lr"] = plan.recipe.lr * min(done / WARM_UP_SHARE, 1 - done)
        loss = torch.nn.functional.cross_entropy(*batch.predict(model))
        if not loss.isfinite():
            raise UserError("the loss overflowed")
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        report(StageProgress("Training", step + 1, len(steps), loss.item()))


@torch.no_grad()
def _tallies(model: Any, texts: Sequence[Text], most_tokens: int) -> list[Tally]:
    """For each text: how many of its answer's tokens the drafter would have guessed."""
    tallies = []
    for batch in batches(texts, most_tokens):
        logits, truth = batch.predict(model)
        owners, is_right = torch.tensor(batch.owners)[batch.asked], (logits.argmax(-1) == truth).cpu()
        tallies += [
            Tally(int(is_right[owners == n].sum()), int((owners == n).sum())) for n in owners.unique()
        ]
    return tallies
