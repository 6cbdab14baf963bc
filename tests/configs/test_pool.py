"""What a fleet file says of a pool, and what `check` makes of it."""

import pytest

from configs.checks.preflight import Findings
from configs.schema.fleet import Model
from configs.schema.methods import METHODS
from configs.schema.pool import every_replica, pool_model, pool_name
from serve.engine.options import engine_options, pool_options
from tests.configs.checking import check
from tests.configs.published import QWEN, QWEN_27B, SMALL_QWEN
from tests.configs.test_checks import PAIRS

SYNCHRONOUS = {"async_scheduling": False}
NINE_HEADS = SMALL_QWEN | {"num_attention_heads": 9, "num_key_value_heads": 3}


def separate(**keys):
    return {"placement": "separate", **keys}


@pytest.mark.parametrize("method", METHODS)
def test_a_method_is_separated_or_refused_with_the_reason(tmp_path, method):
    findings = check(
        tmp_path,
        *PAIRS[method],
        separate(**{"method": method} if method == "ngram" else {}),
        accelerator="MI355X",
    )
    if method in ("draft_model", "eagle3"):
        assert findings.problems == []
        assert "needs synchronous scheduling" in findings.warnings[0]
    else:
        (problem,) = findings.problems
        assert METHODS[method].stays_colocated in problem


def test_the_drafter_is_split_by_its_pool_and_not_by_its_target(tmp_path):
    keys = {"accelerator": "MI355X", "tensor_parallel": 8, "engine": SYNCHRONOUS}
    assert check(tmp_path, QWEN, NINE_HEADS, separate(pool={"tensor_parallel": 3}), **keys) == Findings()
    (problem,) = check(tmp_path, QWEN, NINE_HEADS, separate(pool={"tensor_parallel": 2}), **keys).problems
    assert (
        "pool.tensor_parallel: the drafter's 9 attention heads cannot be split 2 ways; use 1 or 3" in problem
    )


@pytest.mark.parametrize(
    ("speculation", "engine", "message"),
    [
        ({"pool": {"replicas": 2}}, {}, "a colocated drafter has no pool"),
        (separate(pool={"replicas": 0}), {}, "pool.replicas"),
        (separate(pool={"replica": 2}), {}, "did you mean `replicas`"),
        (separate(pool={"engine": {"max_num_seq": 2}}), {}, "pool.engine.max_num_seq: vLLM has no option"),
        (separate(pool={"engine": {"tensor_parallel_size": 2}}), {}, "use the pool's `tensor_parallel`"),
        (separate(pool={"engine": {"data_parallel_size": 2}}), {}, "`tensor_parallel` and `replicas` only"),
        (separate(pool={"engine": {"kv_cache_memory_bytes": "400G"}}), {}, "pool.tensor_parallel: at"),
        (separate(lookup=False, engine={"draft_sample_method": "probabilistic"}), {}, "whether to sample"),
        (separate(), {"async_scheduling": True}, "needs synchronous scheduling; remove this"),
        (separate(), {"pipeline_parallel_size": 2}, "would idle a pipeline"),
    ],
)
def test_a_mistake_is_named(tmp_path, speculation, engine, message):
    (problem,) = check(tmp_path, QWEN, SMALL_QWEN, speculation, engine=engine, accelerator="MI300X").problems
    assert message in problem


def test_linear_attention_cannot_be_pooled(tmp_path):
    problems = check(tmp_path, QWEN_27B, QWEN_27B, separate(), accelerator="MI355X").problems
    assert any("linear attention" in problem for problem in problems)


def model(target, drafter="a/small", method="draft_model", **pool):
    speculation = separate(drafter=drafter, method=method, pool=pool)
    return Model(name=target, model=f"a/{target}", accelerator="MI355X", speculation=speculation)


def test_models_share_a_pool_when_it_would_be_the_same():
    assert pool_name(model("one")) == pool_name(model("two")) != pool_name(model("one", replicas=2))
    assert pool_name(model("one", method="eagle3")) != pool_name(model("two", method="eagle3"))
    fleet = [model(name, accelerator="MI300X", replicas=3, tensor_parallel=2) for name in ("one", "two")]
    assert [(each.accelerator, each.gpus) for each in every_replica(fleet)] == [("MI355X", 1)] * 2 + [
        ("MI300X", 2)
    ] * 3


def test_the_drafter_loads_in_the_pool_and_not_in_the_target():
    given = model("one").model_copy(update={"engine": {"additional_config.mine": 1, "dtype": "float16"}})
    target, pool = engine_options(given), pool_options(pool_model(given))
    assert "a/small" not in str(target)
    assert (target["additional_config"]["mine"], target["async_scheduling"]) == (1, False)
    assert (pool["speculative_config"]["model"], pool["dtype"]) == ("a/small", "float16")
