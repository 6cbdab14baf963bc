"""Samples, the history and a replica's decisions, with a stand-in for the engine."""

import random
import shutil
import stat
import time
from types import SimpleNamespace

import pytest

from autoscale.speculation.trial import TRIAL_DRAFTS, Tally, has_fallen, wins
from cluster.learn.selection import select
from configs.errors import UserError
from configs.schema.fleet import Model
from serve.learning.folder import KEPT_DRAFTERS, LearningFolder
from serve.learning.learner import Learner
from serve.learning.samples import Exchange
from serve.protocol.reports import LearningRound
from tests.configs.checking import check
from tests.configs.published import QWEN
from tests.serve.gateway.stand_ins import in_a_loop

ANSWER = list(range(10))


def model_in(folder, drafter="/drafter", **learn):
    speculation = {"drafter": drafter, "learn": {"dir": str(folder / "learned"), **learn}}
    return Model(name="org/chat", model="/target", speculation=speculation)


def replica(model, problem=None):
    loaded = []

    async def reload(folder):
        loaded.append(folder.rpartition("/")[2])
        return problem if loaded[-1] != "drafter" else None

    return Learner(model, "head", reload), loaded


def promote(model, number):
    (folder := LearningFolder.of(model)).create()
    folder.drafter(number).mkdir()
    with folder.editing() as rounds:
        rounds.append(LearningRound(number, time.time(), "promoted", held_out=(0.5, 0.6)))
    return folder


@in_a_loop
async def test_samples_are_private_bounded_and_expire_also_under_an_earlier_drafter(tmp_path):
    model, earlier = model_in(tmp_path, max_mib=1), LearningFolder.of(model_in(tmp_path, "/earlier"))
    (folder := LearningFolder.of(model)).create()
    earlier.create()
    earlier.samples.add(Exchange(time.time() - 8 * 86_400, [1], ANSWER))
    for number in range(300):
        folder.samples.add(Exchange(time.time() - 300 + number, [number], ANSWER))
    await replica(model)[0].tick(Tally())
    assert [each.prompt[0] for each in folder.samples.newest_first()] == list(range(299, 43, -1))
    assert earlier.samples.count() == 0
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (folder.root, *folder.root.glob("samples/*"))}
    assert modes == {0o700, 0o600}


@in_a_loop
async def test_a_full_disk_is_a_warning_until_there_is_room(tmp_path, monkeypatch):
    learner, _ = replica(model_in(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
        learner.keep([1], ANSWER)
        await learner.tick(Tally())
    assert "less than 1 GiB free" in learner.problem
    learner.keep([2], ANSWER)
    await learner.tick(Tally())
    assert (learner.problem, learner.state.samples) == (None, 1)


@in_a_loop
async def test_replicas_change_one_at_a_time_and_all_go_back_when_acceptance_falls_in_one(tmp_path):
    (first, first_loads), (second, second_loads) = (replica(model := model_in(tmp_path)) for _ in range(2))
    folder = promote(model, 1)
    await first.tick(Tally(800, 1000))
    with folder.lock("swap"):
        await second.tick(Tally())
    assert (first_loads, second_loads, first.state.gain) == (["1"], [], pytest.approx(0.1))
    await second.tick(Tally())
    await first.tick(Tally(1100, 1500))
    await second.tick(Tally())
    assert first_loads == second_loads == ["1", "drafter"]
    assert folder.rounds()[0].note == "live acceptance fell from 80% to 60%"


@in_a_loop
async def test_a_drafter_that_holds_up_stays_and_its_live_acceptance_is_recorded(tmp_path):
    learner, loads = replica(model := model_in(tmp_path))
    folder = promote(model, 1)
    for counts in (
        Tally(800, 1000),
        Tally(800 + TRIAL_DRAFTS * 9 // 10, 1000 + TRIAL_DRAFTS),
        Tally(6000, 99_000),
    ):
        await learner.tick(counts)
    assert (loads, folder.rounds()[0].live) == (["1"], (0.8, 0.9))


@in_a_loop
async def test_a_drafter_that_does_not_load_is_rolled_back(tmp_path):
    learner, loads = replica(model := model_in(tmp_path), problem="a bad file")
    folder = promote(model, 1)
    for _ in range(3):
        await learner.tick(Tally())
    assert (loads, folder.rounds()[0].outcome) == (["1", "drafter"], "rolled back")


def test_tidying_ends_a_killed_round_and_keeps_only_the_latest_drafters(tmp_path):
    for number in range(1, 6):
        folder = promote(model_in(tmp_path), number)
    folder.update(5, outcome="running")
    (folder.root / "rounds/5.private").mkdir()
    folder.tidy()
    assert [each.outcome for each in folder.rounds()] == ["replaced", *["promoted"] * KEPT_DRAFTERS, "failed"]
    assert sorted(path.name for path in folder.root.glob("rounds/*")) == ["2", "3", "4"]


def test_a_candidate_is_judged_on_later_prompts_that_no_drafter_has_seen():
    exchanges = [Exchange(number, [number % 60], ANSWER) for number in reversed(range(70))]
    training, held_out = select(exchanges, seen_until_s=50.5, longest=100, most_tokens=10**6)
    assert [text.tokens[0] for text in training + held_out] == list(range(60))
    assert len(held_out) == 9
    with pytest.raises(UserError, match="4 of them new"):
        select(exchanges, seen_until_s=55.5, longest=100, most_tokens=10**6)


@pytest.mark.parametrize(("change", "low", "high"), [(-0.05, 0, 0), (0, 0, 8), (0.1, 95, 100)])
def test_only_a_better_candidate_wins_and_only_a_worse_one_is_rolled_back(change, low, high):
    chance = random.Random(0)

    def tally(share, drafts):
        return Tally(sum(chance.random() < share for _ in range(drafts)), drafts)

    verdicts = [
        wins(*([tally(0.75 + more, 40) for _ in range(30)] for more in (0, change))) for _ in range(100)
    ]
    assert low <= sum(verdicts) <= high
    falls = sum(has_fallen(tally(0.75, 5000), tally(0.75 + change, 5000)) for _ in range(10))
    assert falls >= 9 if change < 0 else falls == 0


@pytest.mark.parametrize(
    ("drafter", "more", "cause"),
    [
        (None, {"method": "ngram"}, "only a `drafter`"),
        (QWEN, {"placement": "separate"}, "beside its target"),
        (QWEN | {"quantization_config": {"quant_method": "fp8"}}, {}, "quantised"),
    ],
)
def test_a_drafter_that_cannot_be_tuned_is_refused(tmp_path, drafter, more, cause):
    (problem,) = check(tmp_path, QWEN, drafter, more | {"learn": {"dir": "kept"}}).problems
    assert cause in problem
