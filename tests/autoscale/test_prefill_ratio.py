"""A drafter that can sleep pays for the prompts that it reads."""

import pytest

from autoscale.speculation import Controller, Load, Step
from autoscale.speculation.prefill_ratio import PrefillRatio


def after_answers(prompt, generated):
    ratio = PrefillRatio()
    for number in range(20):
        ratio.update([(str(number), prompt, 0)])
        ratio.update([(str(number), -5, generated - 1)])
        ratio.forget(str(number))
    return ratio


def test_nothing_is_charged_before_a_request_has_ended():
    assert PrefillRatio().update([("a", 4000, 0)]) == 0


def test_a_new_request_is_expected_to_be_like_the_last():
    assert after_answers(600, 30).update([("a", 600, 0)]) == pytest.approx(20)


def test_a_long_answer_outgrows_the_short_ones_before_it():
    ratio = after_answers(600, 1)
    ratio.update([("a", 50, 0)])
    assert ratio.update([("a", -98, 99)]) == 0.5


@pytest.mark.parametrize(("reads_per_token", "drafts"), [(0.5, True), (100, False)])
def test_long_prompts_with_short_answers_are_not_drafted(reads_per_token, drafts):
    """Drafts halve a token's 100 ms, and a prompt token takes the drafter 1 ms."""
    controller, verified = Controller(choices=(0, 3)), 0
    for step in range(300):
        controller.pin(3 * (step // 10 % 2))
        k = controller.choose(load := Load(1, 0, 500, 0, reads_per_token=reads_per_token))
        read = 200 * (k > 0 and step % 3 == 0)
        seconds = 0.1 + 0.03 * k + 0.001 * read
        controller.observe(Step(load, k, (verified,), (verified,), seconds, caught_up_tokens=read))
        verified = k
    controller.pin(None)
    controller.choose(load)
    assert (controller.explain().best_k > 0) == drafts
