"""The short form of `make rehearse`. All speeds here are simulated."""

from statistics import mean

import pytest

from configs.load.loading import load_fleet
from serve.engine.options import engine_options
from tests.heads import build_heads
from tests.rehearsal import machines
from tests.rehearsal.configs import GPU_RECIPES, config_for
from tests.rehearsal.contest import TABLE, graphed_batches, rehearse
from tests.rehearsal.graphs import V2Graphs
from tests.rehearsal.report import MOST_GRAPHS, misses


@pytest.fixture(scope="module")
def heads(tiny, tmp_path_factory):
    return build_heads(tmp_path_factory.mktemp("heads"), tiny / "target")


@pytest.fixture(autouse=True)
def variables(monkeypatch):
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "1")  # So that what a recipe sets is undone.
    monkeypatch.delenv("SPECFLEET_PROFILE_SECONDS")


def graphs_of(recipe, heads, k=None, **engine):
    """Ours, or stock vLLM's at this K."""
    (model,) = load_fleet(recipe).fleet.models
    options = engine_options(model) | engine
    if k is not None:
        options["speculative_config"] = k and options["speculative_config"] | {"num_speculative_tokens": k}
    return V2Graphs(config_for(model, options, heads), is_ours=k is None), model.speculation.max_k


@pytest.mark.parametrize("recipe", ["minimax-m3", "kimi-k2.5-dflash", "qwen3-8b-dspark"])
def test_a_recipe_meets_its_goals_with_a_slow_host(heads, recipe):
    result = rehearse(recipe, heads, ("3", "21", "5 mixed"), host_times=(0.04,))
    assert misses(result) == []
    assert min(score.full_share for score in result.scores) > 0.6


@pytest.mark.parametrize(
    "recipe", [name for name in GPU_RECIPES if "peagle" not in name and "pool" not in name]
)
def test_every_k_has_the_graphs_that_stock_has_with_at_most_three_times_as_many(heads, recipe):
    ours, max_k = graphs_of(recipe, heads)
    for k in (0, 2, max_k):
        stock, _ = graphs_of(recipe, heads, k)
        assert graphed_batches(stock, k) <= graphed_batches(ours, k)
    assert ours.count <= MOST_GRAPHS * stock.count


@pytest.mark.parametrize("max_num_seqs", [1, 3, 10, 100, 256])
def test_the_target_and_its_head_have_graphs_up_to_any_largest_batch(heads, max_num_seqs):
    ours, max_k = graphs_of("qwen3-8b-eagle3", heads, max_num_seqs=max_num_seqs)
    for k in range(max_k + 1):
        batches = graphed_batches(ours, k)
        assert batches >= graphed_batches(
            graphs_of("qwen3-8b-eagle3", heads, k, max_num_seqs=max_num_seqs)[0], k
        )
        for batch in batches:
            _, padded = ours.dispatch(batch, batch * (k + 1), k + 1, k + 1)
            assert ours.as_data.dispatch(batch * (k + 1), k, has_prefill=False)[1] == padded
            # vLLM's table, which names the Ks of a head's passes, has room for one at each batch size.
            assert ours.drafter_is_graphed(batch, padded, k + 1, k) or k <= max_k - max_num_seqs


def test_vllms_own_table_still_hides_graphs(heads):
    (model,) = load_fleet("minimax-m3").fleet.models
    table = V2Graphs(config_for(*TABLE.launch(model, {1: 4, 8: 3, 64: 2, 256: 1}), heads), is_ours=False)
    assert graphed_batches(graphs_of("minimax-m3", heads, 2)[0], 2) - graphed_batches(table, 2)


@pytest.mark.parametrize("pair", machines.sweeps())
def test_the_simulated_device_gives_the_published_step_times(pair):
    machine, (plain_s, ratios) = machines.machine(pair), machines.published_steps(pair)

    def ratio(k):
        tokens = machines.SWEPT_REQUESTS * (k + 1)
        return (machine.target_s(tokens) + machine.drafter_s(machines.SWEPT_REQUESTS, tokens, k, k)) / plain_s

    assert machine.target_s(machines.SWEPT_REQUESTS) == pytest.approx(plain_s)
    for k in dict(ratios):
        assert ratio(k) == pytest.approx(mean(each for its_k, each in ratios if its_k == k), rel=0.1)
