"""Parts of the V2 adapter that need a GPU, with that part stood in for."""

import random
from types import SimpleNamespace

import pytest
import torch

from autoscale.speculation import Load, Step
from serve.engine.api.profile_cache import ProfileCache
from serve.engine.cpu import spinning
from serve.engine.instructions import seconds_in
from serve.engine.scheduling.planner import _after_cuts
from serve.engine.workers import sampler_v2
from serve.engine.workers.step_timer import StepTimer

MAX_K = 4


@pytest.mark.parametrize("seed", range(20))
def test_a_draft_is_accepted_while_it_matches_what_the_target_sampled(monkeypatch, seed):
    rng = random.Random(seed)
    drafts = [rng.choices([-1, 0, 1], [1, 5, 5], k=rng.randint(0, MAX_K)) for _ in range(6)]
    own = [rng.choices([0, 1], k=len(draft) + 1) for draft in drafts]
    monkeypatch.setattr(
        sampler_v2.gumbel, "gumbel_sample", lambda *_, **__: torch.tensor([t for row in own for t in row])
    )
    inputs = torch.tensor([token for draft in drafts for token in (rng.randrange(2), *draft)])
    starts = torch.tensor([0, *map(len, own)]).cumsum(0)
    tokens, counts = sampler_v2.verify_by_sampling(
        inputs, None, inputs, starts, *[None] * 6, MAX_K, use_fp64=False
    )
    for draft, sampled, row, count in zip(drafts, own, tokens.tolist(), counts.tolist(), strict=True):
        matching = next((n for n, token in enumerate(draft) if token != sampled[n]), len(draft))
        assert row[:count] == sampled[: matching + 1]


def test_a_step_is_timed_from_the_sampling_of_the_one_before_even_if_the_next_is_launched(monkeypatch):
    times_ms = iter([5.0, 15.0, 55.0])

    class Event(SimpleNamespace):
        def record(self):
            self.at = next(times_ms)

        def synchronize(self):
            assert self.at

        def elapsed_time(self, later):
            return later.at - self.at

    monkeypatch.setattr(torch.cuda, "Event", Event)
    timer, outputs = StepTimer(), [SimpleNamespace(get_output=SimpleNamespace) for _ in range(3)]
    for output in outputs:
        timer.mark_sampled()
        timer.report_with(output)
    assert [seconds_in(output.get_output()) for output in outputs] == [None, 0.01, 0.04]


def test_tokens_that_vllm_cut_are_not_counted_as_rejected():
    assert _after_cuts([7, 7, 7], [0, 5, 1], cut=0) == [7, 7, 7]
    assert _after_cuts([7, 7, 7], [0, 5, 1], cut=12) == [2, 5, 2]
    assert _after_cuts([7, 7, 7], [0, 0, 0], cut=21) == [0, 0, 0]


def test_a_profile_is_found_again_only_for_the_same_options(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    steps = [Step(Load(2, 0, 8, 0), 3, (3, 3), (1, 0), 0.25)]
    (cache := ProfileCache({"model": "a"}, 20)).write(steps)
    assert ProfileCache({"model": "a"}, 20).read() == steps
    assert ProfileCache({"model": "b"}, 20).read() == []
    with monkeypatch.context() as patch:
        patch.setenv("VLLM_ROCM_USE_AITER", "1")
        assert ProfileCache({"model": "a"}, 20).read() == []
    cache.path.write_bytes(cache.path.read_bytes()[:-9])
    assert cache.read() == []


def test_a_cache_that_cannot_be_written_costs_only_the_profile(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "file"))
    (cache := ProfileCache({}, 20)).write([Step(Load(1, 0, 8, 0), 0, (0,), (0,), 0.25)])
    assert cache.read() == []


def test_threads_stop_spinning_while_they_are_kept_from_their_cores(monkeypatch):
    clock, spins = SimpleNamespace(wall=0.0, cpu=0.0), []
    monkeypatch.setenv("LD_PRELOAD", "libiomp5.so")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(
        spinning,
        "time",
        SimpleNamespace(
            monotonic=lambda: clock.wall,
            process_time=lambda: 2 * clock.wall,
            thread_time=lambda: clock.cpu / 2,
        ),
    )
    openmp = SimpleNamespace(kmp_get_blocktime=lambda: 5, kmp_set_blocktime=spins.append)
    monkeypatch.setattr(spinning, "ctypes", SimpleNamespace(CDLL=lambda _: openmp))
    threads, spun = spinning.Spinning(), []
    for second in range(20):
        with threads.watching_a_step():
            spun += [second] * bool(spins[-1])
            clock.wall, clock.cpu = clock.wall + 1, clock.cpu + (0.5 if 2 <= second < 10 else 2)
    assert spun == [0, 1, 2, 7, 16, 17, 18, 19]
