import json
import re

import pytest
from huggingface_hub import constants
from hypothesis import given, settings
from hypothesis import strategies as st

from configs.checks.preflight import Findings, check_file
from configs.load.catalogue import recipe_names
from configs.schema.methods import METHODS
from tests.configs.checking import check, write
from tests.configs.published import (
    GEMMA,
    GEMMA_MOE,
    HUB,
    KIMI,
    MIXED,
    QWEN,
    QWEN_27B,
    QWEN_MOE,
    SMALL_QWEN,
    THREE_MTP_LAYERS,
    assistant,
    dflash,
    dspark,
    eagle3,
    head,
    speculator,
)

PAIRS = {
    "mtp": (QWEN_27B, None),
    "gemma4_mtp": (GEMMA, assistant(GEMMA)),
    "eagle3": (QWEN, eagle3(QWEN)),
    "peagle": (QWEN, eagle3(QWEN, pard_token=5)),
    "dflash": (QWEN, dflash(QWEN)),
    "dspark": (QWEN, dspark(QWEN)),
    "draft_model": (QWEN, SMALL_QWEN),
    "ngram": (QWEN, None),
}
DRAFTED = [name for name, method in METHODS.items() if method.needs_drafter]
CPU, GPU = {"accelerator": "cpu"}, {"accelerator": "MI300X"}
V1, V2 = ({"env": {"VLLM_USE_V2_MODEL_RUNNER": value}} for value in (0, 1))
STAGES = {"engine": {"pipeline_parallel_size": 2}}


def case(method, **keys):
    target, drafter = PAIRS[method]
    return {"target": target, "drafter": drafter, "speculation": {}} | keys


def scaled(kind, key="rope_type"):
    return QWEN | {"max_position_embeddings": 131072, "rope_scaling": {key: kind, "factor": 8.0}}


def drafting(**engine):
    return {"engine": engine}


@pytest.fixture
def cached_hub(tmp_path, monkeypatch):
    for name, config in HUB.items():
        repository = tmp_path / f"models--{name.replace('/', '--')}"
        for path, text in (
            ("refs/main", "0" * 40),
            (f"snapshots/{'0' * 40}/config.json", json.dumps(config)),
        ):
            (repository / path).parent.mkdir(parents=True)
            (repository / path).write_text(text)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.mark.usefixtures("cached_hub")
def test_every_published_setup_passes_every_check():
    found = {name: check_file(name) for name in recipe_names() if not name.startswith("cpu")}
    assert len(found) > 40
    assert {name: findings for name, findings in found.items() if findings != Findings()} == {}


@pytest.mark.parametrize("method", METHODS)
def test_each_method_adapts_k_but_not_across_data_parallel_ranks(tmp_path, method):
    speculation = {"method": method, "k": "adaptive"}
    findings = check(tmp_path, *PAIRS[method], speculation, **GPU)
    assert findings == Findings(warnings=findings.warnings[:1] if method == "draft_model" else [])
    (problem,) = check(tmp_path, *PAIRS[method], speculation, engine={"data-parallel-size": "2"}).problems
    assert "engine.data_parallel_size: data-parallel ranks cannot agree on K" in problem


@pytest.mark.parametrize(("right", "wrong"), [(a, b) for a in DRAFTED for b in METHODS if a != b])
def test_a_method_that_contradicts_the_drafter_is_refused_with_the_right_one(tmp_path, right, wrong):
    problems = check(tmp_path, *PAIRS[right], {"method": wrong}).problems
    assert all("speculation.method" in problem for problem in problems)
    if METHODS[wrong].needs_drafter:
        assert f"write `method: {right}`" in problems[-1]
    else:  # The schema refuses this, before the drafter's config is read.
        assert "leave `method` out to have it read from the drafter" in problems[-1]


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        # The drafter against the target.
        (
            case("eagle3", drafter=eagle3(QWEN, vocab_size=128256)),
            "drafter: .*128256 tokens, the target's 151936",
        ),
        (case("eagle3", drafter=eagle3(QWEN, draft_vocab_size=200000)), "from 200000 tokens.* 151936"),
        (case("dspark", drafter=dspark(QWEN, mask_token_id=151936)), "mask token 151936"),
        (case("eagle3", drafter=eagle3(QWEN, hidden_size=2560)), "hidden size of 2560, the target's is 4096"),
        (case("eagle3", drafter=eagle3(QWEN, target_hidden_size=5120)), "5120, the target's is 4096"),
        (case("gemma4_mtp", target=GEMMA_MOE), "hidden size of 5376, the target's is 2816"),
        (case("gemma4_mtp", target=QWEN | {"vocab_size": 262144, "hidden_size": 5376}), "only for gemma4"),
        (case("dspark", drafter=dspark(QWEN, target_layer_ids=[1, 36])), r"\[1, 36\], and the target has 36"),
        (case("dflash", drafter=dflash(QWEN, num_target_layers=32)), "on 32 layers, and the target has 36"),
        (case("eagle3", target=QWEN | {"num_hidden_layers": 4}), r"vLLM's choice, \[2, 2, 1\]"),
        (
            case("eagle3", drafter=speculator(QWEN, "meta/Llama-3.1-8B", "eagle3", ["LlamaForCausalLM"])),
            "trained for meta/Llama-3.1-8B .LlamaForCausalLM., and the target is .*Qwen3ForCausalLM",
        ),
        (
            case("eagle3", drafter=head(QWEN, "EagleLlamaForCausalLM")),
            "EAGLE-1 or -2, which is not supported",
        ),
        (case("mtp", target=GEMMA), "no MTP layers; name a `drafter` .its own is for gemma4_mtp"),
        ({"target": eagle3(QWEN)}, r"\.model: this is a drafter for eagle3"),
        (
            case("mtp", target=QWEN | {"model_type": "minimax_m2", "num_mtp_modules": 3}, **GPU),
            "cannot run the MTP layers of .*minimax_m2.*; name a `drafter`",
        ),
        *(
            (
                case("dflash", drafter=drafter, **GPU),
                f"no head of the architecture {drafter['architectures'][0]}",
            )
            for drafter in (
                dflash(QWEN, architectures=["DominoDraftModel"]),
                head(QWEN, "DominoDraftModel", 5),
                eagle3(QWEN, architectures=["Eagle3GptOssForCausalLM"]),
                dspark(QWEN, architectures=["LlamaDSparkModel"]),
            )
        ),
        # Lengths.
        *(
            ({"target": target, "engine": {"max_model_len": 200000}, **GPU}, "context of 131072 tokens")
            for target in (scaled("llama3"), scaled("yarn"), scaled("yarn", "type"), scaled("longrope"))
        ),
        (
            {
                "engine": {
                    "max_model_len": 65536,
                    "hf_overrides": {"rope_scaling": {"type": "yarn", "factor": 4}},
                }
            },
            "raise max_position_embeddings in `hf_overrides` too",
        ),
        (case("dflash", speculation={"k": 16}), r"\.k: k is 16, .*block size of 16 holds at most 15"),
        (case("dspark", speculation={"max_k": 8}), r"\.max_k: max_k is 8, .*at most 7"),
        (case("mtp", target=THREE_MTP_LAYERS, speculation={"max_k": 4}), "use 3"),
        ({"engine": {"max_model_len": "64K"}}, "65536 is beyond the target's context of 40960"),
        (case("eagle3", speculation=drafting(max_model_len=50000)), "beyond the drafter's context"),
        # Parallelism.
        ({"tensor_parallel": 3}, "target's 32 attention heads cannot be split 3 ways; use 1, 2, 4 or 8"),
        (
            {"target": QWEN | {"num_attention_heads": 24}, "tensor_parallel": 6},
            "8 KV heads cannot be split 6",
        ),
        ({"target": QWEN_27B, "tensor_parallel": 3}, "16 linear-attention heads"),
        (
            case("draft_model", tensor_parallel=2, speculation=drafting(draft_tensor_parallel_size=1)),
            "1 ways",
        ),
        (case("peagle", **STAGES), "V1 model runner does not pass them on"),
        (case("dflash", target=QWEN_MOE, drafter=dflash(QWEN_MOE), **STAGES, **GPU), "every pipeline stage"),
        (
            case("mtp", speculation={"placement": "separate"}),
            "placement: .*share the target's weights.* never",
        ),
        (case("dflash", speculation={"placement": "separate"}), "token by token; use `colocated`"),
        # Runners, backends and exactness.
        (case("dspark", **CPU), "dspark runs only on vLLM's V2 model runner, and a CPU has only V1"),
        (case("dspark", **GPU, **V1), "VLLM_USE_V2_MODEL_RUNNER: .*this selects V1"),
        (case("peagle", **V2), "peagle runs only on vLLM's V1"),
        (
            case("dflash", drafter=dflash(QWEN, **MIXED), **CPU),
            "sliding and full layers runs only on vLLM's V2",
        ),
        ({"env": {"VLLM_USE_V2_MODEL_RUNNER": "maybe"}}, "use 0 or 1"),
        (case("dflash", speculation=drafting(attention_backend="rocm_aiter_unified_attn")), "is causal"),
        ({"engine": {"attention_backend": "TRITON_ATN"}}, "did you mean `TRITON_ATTN`"),
        ({"engine": {"attention_config": '{"backend": "FLASHINFER"}'}, **GPU}, "needs an NVIDIA GPU"),
        ({"engine": {"attention_config.backend": "TRITON_MLA"}}, "is for latent attention"),
        ({"target": KIMI, "engine": {"attention_backend": "TRITON_ATTN"}}, "use TRITON_MLA"),
        (case("mtp", **CPU), "enable_prefix_caching: false"),
        (
            case(
                "dspark",
                speculation=drafting(draft_sample_method="probabilistic", enable_adaptive_verification=True),
                engine={"watermark_config": {"key": 1}},
            ),
            "trimmed by confidence",
        ),
        ({"speculation": {"method": "ngram"} | drafting(enable_adaptive_verification=True)}, "only a head"),
        (
            case("dflash", drafter=dflash(QWEN, architectures=["DFlash2DraftModel"]), **CPU),
            "a candidate head",
        ),
        (
            case("dflash", drafter=dflash(QWEN, architectures=["LiLiCorrDraftModel"]), **CPU),
            "a candidate head",
        ),
        # Memory.
        ({"target": KIMI, "tensor_parallel": 2, **GPU}, "MI300X's 192; use tensor_parallel 4$"),
        ({"target": KIMI, "tensor_parallel": 2, "accelerator": "mi355x"}, "288; use tensor_parallel 4$"),
        ({"engine": {"gpu_memory_utilization": 0.1}, **GPU}, "lower max_model_len, or raise gpu_memory_util"),
        ({"engine": {"kv_cache_memory_bytes": "1G"}, **GPU}, "40960 tokens needs 5.6 GiB of KV cache"),
        # Options.
        ({"engine": {"max-model-length": 9}}, r"engine.max_model_length: .*did you mean `max_model_len`"),
        ({"engine": {"tensor_parallel": 2}}, "move it out of `engine`"),
        ({"engine": {"gpu_memory_utilization": 90}}, "such as 0.9"),
        ({"engine": {"max_num_seqs": "many"}}, "use a whole number"),
        (case("eagle3", speculation=drafting(atention_backend="x")), "did you mean `attention_backend`"),
        ({"engine": {"disable-log-requests": True}}, "`disable_log_requests` was removed: delete it$"),
        ({"engine": {"rope_theta": 1e6}}, "removed: delete it, and use `hf_overrides`"),
        (case("eagle3", speculation=drafting(disable_by_batch_size=8)), "removed: delete it"),
        ({"engine": {"disable_prefix_caching": True}}, "see `vllm serve --help`"),
        ({"engine": {"no_enable_prefix_cachng": True}}, "did you mean `no_enable_prefix_caching`"),
        # Protections that would not be there.
        ({"engine": {"ssl_cert_reqs": 2}}, "would be ignored: no client certificate .* in a proxy"),
        ({"engine": {"ssl-ca-certs": "ca.pem"}}, "would be ignored: no client certificate"),
        ({"engine": {"ssl_ciphers": "AES256"}}, "would be ignored"),
        ({"engine": {"uds": "/run/vllm.sock"}}, "listens for HTTP on a TCP port"),
        ({"engine": {"config": "with-a-key.yaml"}}, "that file is not read"),
        ({"engine": {"api_key": "k"}}, "set SPECFLEET_API_KEY"),
        ({"engine": {"allowed_origins": ["https://a.example"]}}, "--allow-origin"),
        ({"engine": {"root_path": "/llm"}}, "have your proxy remove the prefix"),
        # Adapters.
        *(
            ({"engine": {"enable_lora": True, "lora_modules": given}, **GPU}, "/gone/sql does not exist")
            for given in (
                "sql=/gone/sql",
                ["sql=./gone/sql"],
                [{"name": "sql", "path": "/gone/sql"}],
                ['{"name": "sql", "path": "~/gone/sql"}'],
            )
        ),
        ({"engine": {"enable_lora": True, "lora_modules": "sql=/"}}, "holds no adapter"),
        ({"engine": {"lora_modules": "sql=org/sql"}}, "only with `enable_lora: true`"),
        # Damaged files.
        ({"target": b"\xef\xbb\xbf" + json.dumps(QWEN).encode()}, "without a byte-order mark"),
        ({"target": b"{"}, "not a model's configuration"),
        ({"target": b"[" * 100_000}, "not a model's configuration"),
        ({"target": None}, "holds no keys"),
        ({"target": QWEN | {"hidden_size": "4096"}}, "hidden_size '4096'; make that a whole number"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else re.sub(r"\W+", " ", value),
)
def test_a_mistake_is_refused_once_with_its_line(tmp_path, setup, message):
    (problem,) = check(tmp_path, **setup).problems
    assert re.search(rf"fleet\.yaml:\d+: models\[0\].*{message}", problem)


@pytest.mark.parametrize(
    "setup",
    [
        case("dspark", **CPU, **V2),
        case("dspark", drafter=dspark(QWEN, vocab_size=151937, mask_token_id=151936)),
        case("dflash", speculation={"k": 15}, engine={"attention_backend": "ROCM_AITER_UNIFIED_ATTN"}),
        case("dflash", target=QWEN_27B, drafter=dflash(QWEN_27B, num_target_layers=65)),
        case("eagle3", **STAGES, **GPU),
        case("eagle3", drafter=eagle3(QWEN, hidden_size=1024, target_hidden_size=4096)),
        case("eagle3", drafter=head(QWEN, "LlamaForCausalLM"), speculation={"method": "eagle3"}),
        case("eagle3", drafter=speculator(QWEN, "Qwen/Qwen3-8B", "eagle3", ["LlamaForCausalLM"])),
        case("eagle3", speculation=drafting(draft_sample_method="probabilistic")),
        case(
            "draft_model",
            drafter=QWEN | {"vocab_size": 9},
            speculation=drafting(use_heterogeneous_vocab=True),
        ),
        {"target": QWEN_MOE, "tensor_parallel": 8},
        case("dflash", drafter=dflash(QWEN, architectures=["DFlash2DraftModel"]), **GPU),
        case("dflash", drafter=dflash(QWEN, architectures=["LiLiCorrDraftModel"]), **GPU),
        case("dspark", speculation=drafting(enable_adaptive_verification=True)),
        {"target": KIMI, "tensor_parallel": 2, "engine": {"pipeline_parallel_size": 2}, **GPU},
        {"engine": {"max_model_len": 131072, "hf_overrides": {"rope_scaling": {"factor": 4.0}}}},
        {"target": scaled("linear"), "engine": {"max_model_len": 200000}},
        case(
            "dflash", drafter=dflash(QWEN, architectures=["DominoDraftModel"]), env={"VLLM_PLUGINS": "domino"}
        ),
        {"engine": {"ssl_cert_reqs": 0, "headless": False}},
        {"engine": {"max_model_len": 131072}, "env": {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": 1}},
        {"engine": {"max_model_len": "auto", "no-enable-prefix-caching": True, "compilation_config.mode": 0}},
    ],
)
def test_an_unusual_setup_that_runs_is_not_refused(tmp_path, setup):
    assert check(tmp_path, **setup).problems == []


@pytest.mark.parametrize(
    ("setup", "kind", "message"),
    [
        (case("eagle3", drafter=eagle3(QWEN, max_position_embeddings=2048)), "warnings", "2048 tokens"),
        (case("eagle3", speculation=drafting(rejection_sample_method="synthetic")), "warnings", "by chance"),
        ({"engine": {"middleware": ["auth.Guard"]}}, "warnings", "cannot guard the endpoint"),
        ({"engine": {"enable_lora": True, "lora_modules": "a=org/sql"}}, "unchecked", "ask the hub"),
        (case("draft_model", **GPU), "warnings", "no GPU graphs for a draft model"),
        (CPU, "warnings", "raise kv_cache_memory_bytes"),
        ({"accelerator": "gpu"}, "unchecked", "GPU memory"),
        ({"target": QWEN | {"hybrid_override_pattern": "M*E"}, **GPU}, "unchecked", "GPU memory"),
        (case("eagle3", drafter=eagle3(QWEN, hidden_size=None)), "unchecked", "hidden sizes"),
    ],
)
def test_what_is_slow_or_unknown_is_told_and_not_refused(tmp_path, setup, kind, message):
    findings = check(tmp_path, **setup)
    (line,) = getattr(findings, kind)
    assert message in line
    assert findings.problems == []


def test_linear_attention_keeps_a_state_for_each_draft_token(tmp_path):
    """48 layers of 48 heads of 128 by 128 floats are 144 MiB. The other layers need little here."""
    sizes = {"linear_num_value_heads": 48, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    target = QWEN_27B | {"text_config": QWEN_27B["text_config"] | sizes | {"mamba_ssm_dtype": "float32"}}
    engine = {"kv_cache_memory_bytes": "512M", "max_model_len": 64}

    def problems(max_k):
        (tmp_path / str(max_k)).mkdir()
        speculation = {"method": "mtp", "max_k": max_k}
        return check(tmp_path / str(max_k), target, speculation=speculation, engine=engine, **GPU).problems

    assert problems(2) == []
    assert "needs 1.1 GiB of KV cache" in problems(7)[0]


def test_a_folder_whose_name_would_overrule_the_method_gets_a_warning(tmp_path):
    (tmp_path / "dflash-trials").mkdir()
    (warning,) = check(tmp_path / "dflash-trials", QWEN, SMALL_QWEN).warnings
    assert "goes by the `dflash`" in warning


@pytest.mark.usefixtures("cached_hub")
def test_a_head_for_a_sibling_of_the_target_gets_a_warning(tmp_path):
    drafter = speculator(QWEN_27B, "Qwen/Qwen3.5-27B", "eagle3")
    (warning,) = check(tmp_path, drafter=drafter, model="Qwen/Qwen3.6-27B").warnings
    assert "trained for Qwen/Qwen3.5-27B, not Qwen/Qwen3.6-27B" in warning


def test_a_host_that_serves_checks_for_its_own_accelerator(tmp_path):
    file = write(tmp_path, *PAIRS["dspark"])
    assert [len(check_file(file, serving_on=host).problems) for host in ("gpu", "cpu")] == [0, 1]


def test_the_schemas_mistakes_come_all_at_once_and_then_the_preflights(tmp_path):
    file = write(tmp_path, QWEN, dflash(QWEN, hidden_size=2560))
    file.write_text("""\
models:
  - name: a
    model: ./target
    acelerator: MI355X
    tensor-parallel: 3
    engine:
      port: 1
      host: here
      max_model_ln: 9
      data_parallel_size: 2
    speculation:
      drafter: ./drafter
      lookup: sometimes
      k: 20
      placement: separate
  - model: ./target
    speculation:
      method: dflash
      draftr: ./drafter
  - name: c
    speculation: {drafter: ./gone}
  - {name: a, model: ./target}
""")
    assert problem_lines(file) == [4, 7, 8, 13, 16, 19, 20]
    file.write_text("""\
models:
  - name: a
    model: ./target
    accelerator: MI355X
    tensor-parallel: 3
    engine:
      max_model_ln: 9
    speculation:
      drafter: ./drafter
      k: 20
  - name: c
    model: ./target
    speculation: {drafter: ./gone}
""")
    assert problem_lines(file) == [5, 7, 9, 10, 13]


def problem_lines(file):
    return sorted({int(problem.split(":")[1]) for problem in check_file(file).problems})


def paths(section, above=()):
    for key, value in section.items():
        yield (*above, key)
        yield from paths(value, (*above, key)) if isinstance(value, dict) else ()


JUNK = st.recursive(
    st.sampled_from([None, True, False, 0, 1, -1, 10**30, 2.5, float("inf"), "", "8", "~nobody", "auto"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["a", "factor"]), inner),
    max_leaves=3,
)
ENGINE = {
    **dict.fromkeys(("pipeline_parallel_size", "decode_context_parallel_size", "cpu_offload_gb"), 1),
    "max_model_len": 4096,
    "gpu_memory_utilization": 0.9,
    "kv_cache_memory_bytes": "9G",
    "kv_cache_dtype": "fp8",
    "lora_modules": {"name": "a", "path": "org/a"},
    "attention_config": {"backend": "TRITON_ATTN"},
    "hf_overrides": {"rope_scaling": {"factor": 2}},
}


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.sampled_from([*PAIRS.values(), (KIMI, speculator(KIMI, "a/b-1", "dspark", ["A"]))]), st.data())
def test_damage_to_any_value_gives_findings_with_lines(tmp_path_factory, pair, data):
    speculation = {"k": 2, "max_k": 3, "engine": {"max_model_len": 64}}
    setup = {"target": pair[0], "drafter": pair[1] or {}, "engine": ENGINE, "tensor_parallel": 2, **GPU}
    setup = json.loads(json.dumps(setup))
    for _ in range(3):
        whole = {"setup": setup, "speculation": speculation}
        *above, key = data.draw(st.sampled_from([path for path in paths(whole) if len(path) > 1]))
        for part in above:
            whole = whole[part]
        whole[key] = data.draw(JUNK)
    folder = tmp_path_factory.getbasetemp() / "damaged"
    folder.mkdir(exist_ok=True)
    findings = check(folder, speculation=speculation, **setup)
    for line in (*findings.problems, *findings.warnings, *findings.unchecked):
        assert re.search(r"fleet\.yaml:\d+: models\[0\]", line)


@pytest.mark.parametrize("variable", ["VLLM_API_KEY", "SPECFLEET_API_KEY"])
@pytest.mark.parametrize("serving_on", [None, "cpu"])
def test_an_api_key_under_env_is_refused_by_name_and_not_shown(tmp_path, variable, serving_on):
    holding = {"env": {variable: "sesame"}}
    in_pool = {"drafter": SMALL_QWEN, "speculation": {"placement": "separate", "pool": holding}}
    for keys in (holding, in_pool):
        (problem,) = check_file(write(tmp_path, **keys), serving_on).problems
        assert f"{variable} here would not guard the endpoint; delete it, and export it" in problem
        assert "sesame" not in problem
