"""Every method on each runner that has it, with our scheduler and worker. `drive.py` runs the engines."""

import json
import math
import os
import subprocess
import sys
from collections import Counter

import pytest

from configs.schema.fleet import Model
from configs.schema.methods import METHODS
from serve.engine.options import engine_environment
from tests.chances import pearson_p
from tests.endpoint import ONE_THREAD
from tests.heads import BLOCK, CANDIDATE_HEADS, FOLDERS, SAMPLED_PROMPT, A, B, build_heads, own_choices
from tests.parity import exact_chances
from tests.v2_on_cpu.environment import ROOT, V2_ENV

RUNS = [
    (method, runner)
    for method in FOLDERS
    for runner in METHODS[method].runners
    if METHODS[method].reads_hidden_states or runner == "V2"
]
# The passes that keep a drafter's cache whole. On V2 a block drafter stores its context without one.
PASSES_AT_K_0 = {
    ("mtp", "V1"),
    ("mtp", "V2"),
    ("eagle3", "V1"),
    ("eagle3", "V2"),
    ("peagle", "V1"),
    ("dflash", "V1"),
}
every_run = pytest.mark.parametrize(("method", "runner"), RUNS)
every_drafter = pytest.mark.parametrize(("method", "runner"), [run for run in RUNS if run[0] != "ngram"])


@pytest.fixture(scope="module")
def heads(tiny, tmp_path_factory):
    return build_heads(tmp_path_factory.mktemp("heads"), tiny / "target")


@pytest.fixture(scope="module")
def report(heads, tmp_path_factory):
    """Both runners work at once, on a core each."""
    root, processes = tmp_path_factory.mktemp("reports"), {}
    for runner, env in (("V1", {}), ("V2", V2_ENV)):
        model = Model(name="tiny", model="a/b", accelerator="cpu", env=env | ONE_THREAD)
        (root / runner).mkdir()
        methods = [method for method, its_runner in RUNS if its_runner == runner]
        methods += (
            ["hybrid", "asynchronous_peagle", "draft_model"]
            if runner == "V1"
            else [*CANDIDATE_HEADS, "sampled_drafts"]
        )
        with (root / runner / "log").open("w") as log:
            processes[runner] = subprocess.Popen(
                [sys.executable, "-m", "tests.serve.engine.drive", heads, root / runner, *methods],
                env=os.environ | engine_environment(model) | {"VLLM_HOST_IP": "127.0.0.1"},
                cwd=ROOT,
                stdout=log,
                stderr=log,
            )

    def read(method, runner):
        assert processes[runner].wait() == 0, (root / runner / "log").read_text()[-4000:]
        found = json.loads((root / runner / f"{method}.json").read_text())
        assert "error" not in found, found["error"]
        return found

    yield read
    for process in processes.values():
        process.kill()
        process.wait()


def assert_the_targets_own(heads, method, run):
    """With two words, a fault could leave the text as it is. It would not leave the logprobs."""
    texts = run["texts"]
    own = own_choices(heads / FOLDERS[method][0], [(text["prompt"], text["output"]) for text in texts])
    for text, (tokens, logprobs) in zip(texts, own, strict=True):
        assert text["output"] == tokens
        if not text["grammar"]:
            assert text["logprobs"] == pytest.approx(logprobs, abs=1e-3)


@pytest.mark.engine
@every_run
def test_output_is_the_targets_own_while_k_changes(report, heads, method, runner):
    found = report(method, runner)
    assert (found["v2"], found["asynchronous"]) == (runner == "V2", runner == "V2")
    assert not found["equal_drafts"]  # The workers have said that the CPU's backend takes any lengths.
    for name in ("jumping", "adaptive"):
        assert_the_targets_own(heads, method, found[name])
    drafts = found["jumping"]["drafts"]
    assert {draft["verified"] for draft in drafts} == set(range(BLOCK + 1))
    assert any(draft["accepted"] > 1 for draft in drafts)
    assert any(draft["accepted"] < draft["verified"] for draft in drafts)


@pytest.mark.engine
@pytest.mark.parametrize(("name", "runner"), [*RUNS, ("asynchronous_peagle", "V1"), ("sampled_drafts", "V2")])
def test_seeded_text_is_the_same_at_every_k(report, name, runner):
    changing, at_0 = report(name, runner)["seeded"]
    assert changing["sampled"] == at_0["sampled"] != []
    assert len(set(*at_0["sampled"])) > 1


@pytest.mark.engine
def test_sampled_drafts_on_v2_share_the_targets_noise(report):
    sampled, greedy = (report(name, "V2")["seeded"][0] for name in ("sampled_drafts", "draft_model"))
    assert sampled["sampled"] == greedy["sampled"]
    assert sampled["seeded_hits"] > greedy["seeded_hits"]


@pytest.mark.engine
@every_drafter
def test_k_sets_the_passes_of_a_sequential_drafter_and_the_controller_is_told_them(report, method, runner):
    steps = report(method, runner)["jumping"]["steps"]
    assert {step["k"] for step in steps} == set(range(BLOCK + 1))
    for step in steps:
        passes = min(step["k"], 1) if METHODS[method].drafts_block else step["k"]
        has_short_blocks = METHODS[method].drafts_block and runner == "V2"
        assert step["told"] == (step["k"] if has_short_blocks else passes)
        assert step["passes"] - step["catches_up"] == max(passes, (method, runner) in PASSES_AT_K_0)


@pytest.mark.engine
@every_drafter
def test_lookups_beside_the_drafter_leave_the_output_the_targets_own(report, heads, method, runner):
    run = report(method, runner)["lookup"]
    assert_the_targets_own(heads, method, run)
    assert {draft["looked_up"] for draft in run["drafts"] if draft["accepted"]} == {True, False}


@pytest.mark.engine
@pytest.mark.parametrize(("method", "runner"), [("eagle3", "V2"), ("draft_model", "V1")])
def test_a_prediction_and_the_memory_draft_what_no_drafter_could_and_change_no_token(report, method, runner):
    runs = report(method, runner)["known"]
    assert all(run["tokens"] == runs["alone"]["tokens"] for run in runs.values())
    assert min(runs["predicted"]["copied"], runs["remembered"]["copied"]) >= 20
    assert runs["alone"]["copied"] == runs["wrong"]["copied"] == 0, "another tenant's answer has drafted"
    assert (runs["predicted"]["longest"] > BLOCK) == (runner == "V1")


@pytest.mark.engine
@pytest.mark.parametrize("method", ["eagle3", "dflash", "draft_model"])
@pytest.mark.parametrize("runner", ["V1", "V2"])
def test_a_running_drafter_takes_new_weights_and_the_target_keeps_its_own(report, heads, method, runner):
    runs = report(method, runner)["reloaded"]
    for run in runs:
        assert_the_targets_own(heads, method, run)
    own, scrambled, again, _ = ([draft["accepted"] for draft in run["drafts"]] for run in runs)
    assert own == again != scrambled
    assert [bool(run["problem"]) for run in runs[1:]] == [False, False, True]


@pytest.mark.engine
@pytest.mark.parametrize("runner", ["V1", "V2"])
def test_a_new_source_needs_only_its_own_class(report, heads, runner):
    run = report("eagle3", runner)["new source"]
    assert_the_targets_own(heads, "eagle3", run)
    replaced = [draft for draft in run["drafts"] if draft["looked_up"]]
    assert max(draft["verified"] for draft in replaced) == BLOCK
    assert all(draft["accepted"] == draft["verified"] for draft in replaced)


@pytest.mark.engine
@pytest.mark.parametrize("name", CANDIDATE_HEADS)
def test_a_head_that_chooses_among_candidates_is_exact_while_k_changes(report, heads, name):
    found = report(name, "V2")
    for run in ("jumping", "lookup", "adaptive"):
        assert_the_targets_own(heads, "dflash", found[run])
    drafts = found["jumping"]["drafts"]
    assert {draft["verified"] for draft in drafts} == set(range(BLOCK + 1))
    assert any(0 < draft["accepted"] < draft["verified"] for draft in drafts)


@pytest.mark.engine
@pytest.mark.parametrize(("method", "runner"), [("eagle3", "V2"), ("draft_model", "V1")])
def test_a_profile_times_many_shapes_and_leaves_nothing_behind(report, heads, method, runner):
    run = report(method, runner)["profiled"]
    assert {(0,), (BLOCK,), (0,) * 4, (BLOCK,) * 4} <= set(map(tuple, run["shapes"]))
    assert any(len(set(shape)) > 1 for shape in run["shapes"])
    assert run["left"] == {"requests": 0, "steps": 0}
    assert_the_targets_own(heads, method, run)


@pytest.mark.engine
def test_our_own_loop_drafts_the_drafters_own_tokens_for_as_long_as_they_pay(report, heads):
    """Its confidences are right only if it has skipped no token that it had yet to read."""
    found = report("draft_model", "V1")
    for name in ("jumping", "lookup", "confident"):
        assert_the_targets_own(heads, "draft_model", found[name])
    given = found["confident"]["given"]
    own = own_choices(heads / "small", [(draft["text"], draft["tokens"]) for draft in given])
    for draft, (tokens, logprobs) in zip(given, own, strict=True):
        assert draft["tokens"] == tokens
        assert draft["confidences"] == pytest.approx(list(map(math.exp, logprobs)), rel=1e-3)
    assert len({len(draft["tokens"]) for draft in given}) >= 3
    assert sum(draft["verified"] for draft in found["confident"]["drafts"]) < sum(
        len(d["tokens"]) for d in given
    )


@pytest.mark.engine
def test_cutting_drafts_by_confidence_keeps_the_targets_distribution(report, heads):
    run = report("draft_model", "V1")["confident"]
    seen = Counter(map(tuple, run["sampled"]))
    assert run["sampled_hits"] > 100

    def p_value(temperature):
        chances = exact_chances(heads / "llama", SAMPLED_PROMPT, 4, temperature, 2, [A, B])
        likely = [ids for ids, chance in chances.items() if chance > 0.02]  # The rest count as one.
        counts, expected = [seen[ids] for ids in likely], [seen.total() * chances[ids] for ids in likely]
        return pearson_p(*([*cells, seen.total() - sum(cells)] for cells in (counts, expected)))

    assert p_value(2) > 1e-4 > p_value(1)


@pytest.mark.engine
def test_peagle_is_exact_when_scheduled_asynchronously_as_on_a_gpu(report, heads):
    found = report("asynchronous_peagle", "V1")
    assert (found["v2"], found["asynchronous"]) == (False, True)
    assert_the_targets_own(heads, "peagle", found["jumping"])
    drafts = found["jumping"]["drafts"]
    assert {draft["verified"] for draft in drafts} == set(range(BLOCK + 1))
    assert any(draft["accepted"] for draft in drafts)


@pytest.mark.engine
@pytest.mark.parametrize(
    ("name", "runner", "limits"),
    [("eagle3", "V2", "mla"), ("eagle3", "V2", "single"), ("asynchronous_peagle", "V1", "mla")],
)
def test_odd_rows_get_their_true_context_and_the_same_text(report, heads, name, runner, limits):
    """The CPU's backend computes. What MLA would make of each batch is worked out beside it."""
    runs = report(name, runner)["odd"]
    run = runs[limits]
    assert run["misread"] == 0 < runs["ignored"]["misread"]
    assert_the_targets_own(heads, "eagle3", run)
    assert run["sampled"] == runs["at K=0"]["sampled"]
    assert set(*run["sampled"]) == {A, B}
    assert run["seeded_hits"]
    looked_up = {draft["looked_up"] for draft in run["drafts"] if draft["accepted"]}
    assert looked_up >= ({True, False} if (runner, limits) == ("V2", "mla") else {False})


@pytest.mark.engine
@pytest.mark.parametrize("name", ["jumping", "lookup"])
def test_linear_attention_follows_drafts_of_changing_and_unequal_lengths(report, heads, name):
    """In bfloat16, so each token's logprob is only near that of the best token in float32."""
    run = report("hybrid", "V1")[name]
    own = own_choices(heads / "hybrid", [(text["prompt"], text["output"]) for text in run["texts"]])
    for text, (_, logprobs) in zip(run["texts"], own, strict=True):
        assert text["logprobs"] == pytest.approx(logprobs, abs=0.25)
    assert any(0 < draft["accepted"] < draft["verified"] for draft in run["drafts"])


@pytest.mark.parametrize("method", METHODS)
def test_a_method_that_one_runner_has_gets_that_runner(method):
    drafter = {"drafter": "a/c"} if METHODS[method].needs_drafter else {}
    env = engine_environment(Model(name="m", model="a/b", speculation={"method": method, **drafter}))
    assert env.get("VLLM_USE_V2_MODEL_RUNNER") == {"peagle": "0", "dspark": "1"}.get(method)
