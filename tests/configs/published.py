"""`config.json` files in the layouts and at about the sizes of the published checkpoints. None is a copy."""

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


def decoder(architecture, kind, vocabulary, hidden, layers, heads, kv_heads, width, context, **more):
    return {
        "architectures": [architecture],
        "model_type": kind,
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": width,
        "max_position_embeddings": context,
        "head_dim": 128,
        "tie_word_embeddings": False,
    } | more


def multimodal(architecture, kind, *sizes, **more):
    text = decoder(architecture, f"{kind}_text", *sizes, **more)
    return {"architectures": text.pop("architectures"), "model_type": kind, "text_config": text}


def gemma(hidden, layers, heads, kv_heads, global_kv_heads, width, **more):
    return multimodal(
        *("Gemma4ForConditionalGeneration", "gemma4", 262144, hidden, layers, heads, kv_heads, width, 262144),
        head_dim=256,
        global_head_dim=512,
        num_global_key_value_heads=global_kv_heads,
        hidden_activation="gelu_pytorch_tanh",
        sliding_window=1024,
        layer_types=([SLIDING] * 5 + [FULL]) * (layers // 6),
        tie_word_embeddings=True,
        **more,
    )


def qwen35(hidden, layers, heads, kv_heads, width, **experts):
    names = ("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe")
    return multimodal(
        *(names if experts else ("Qwen3_5ForConditionalGeneration", "qwen3_5")),
        *(248320, hidden, layers, heads, kv_heads, width, 262144),
        head_dim=256,
        layer_types=([LINEAR] * 3 + [FULL]) * (layers // 4),
        linear_num_key_heads=16,
        linear_num_value_heads=48,
        mtp_num_hidden_layers=1,
        **experts,
    )


def head(target, architecture, depth=1, **more):
    text = target.get("text_config", target)
    sizes = (text["vocab_size"], text["hidden_size"], depth, 32, 8, 12288, text["max_position_embeddings"])
    return decoder(architecture, "qwen3", *sizes) | more


def depth_of(target):
    return target.get("text_config", target)["num_hidden_layers"]


def eagle3(target, **more):
    return head(target, "LlamaForCausalLMEagle3", draft_vocab_size=32000) | more


def dflash(target, **more):
    taps = {"mask_token_id": 4, "target_layer_ids": [1, depth_of(target) // 2, depth_of(target) - 1]}
    block = {"block_size": 16, "dflash_config": taps, "num_target_layers": depth_of(target)}
    return head(target, "DFlashDraftModel", 5, **block) | more


def dspark(target, **more):
    block = {"block_size": 7, "markov_rank": 256, "mask_token_id": 4, "target_layer_ids": [1, 9, 17]}
    return head(target, "Qwen3DSparkModel", 5, **block) | more


def assistant(target):
    narrow = gemma(1024, 6, 16, 8, 2, 8192)["text_config"]
    return {
        "architectures": ["Gemma4AssistantForCausalLM"],
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": target["text_config"]["hidden_size"],
        "text_config": narrow,
    }


def speculator(target, name, algorithm, architectures=(), **more):
    """The Speculators library's layout."""
    layer = head(target, "", 1 if "eagle" in algorithm else 5)
    del layer["architectures"]
    taps = "eagle_aux_hidden_state_layer_ids" if "eagle" in algorithm else "aux_hidden_state_layer_ids"
    return {
        "architectures": [f"{algorithm.title()}DraftModel"],
        "speculators_model_type": algorithm,
        "speculators_config": {"verifier": {"name_or_path": name, "architectures": list(architectures)}},
        "transformer_layer_config": layer,
        "target_hidden_size": None,
        "draft_vocab_size": 32000,
        taps: [2, depth_of(target) // 2, depth_of(target)],
    } | more


QWEN = decoder("Qwen3ForCausalLM", "qwen3", 151936, 4096, 36, 32, 8, 12288, 40960)
SMALL_QWEN = decoder("Qwen3ForCausalLM", "qwen3", 151936, 1024, 28, 16, 8, 3072, 40960)
QWEN_MOE = decoder("Qwen3MoeForCausalLM", "qwen3_moe", 151936, 2048, 48, 32, 4, 6144, 40960)
QWEN_MOE |= {"num_experts": 128, "moe_intermediate_size": 768}
THREE_MTP_LAYERS = decoder("Glm4MoeForCausalLM", "glm4_moe", 151552, 4096, 46, 96, 8, 10944, 131072)
THREE_MTP_LAYERS |= {"num_nextn_predict_layers": 3}
QWEN_27B = qwen35(5120, 64, 24, 4, 17408)
QWEN_35B = qwen35(2048, 40, 16, 2, None, num_experts=256, moe_intermediate_size=512)
QWEN_122B = qwen35(3072, 48, 32, 2, None, num_experts=256, moe_intermediate_size=1024)
GEMMA = gemma(5376, 60, 32, 16, 4, 21504, num_experts=None)
GEMMA_MOE = gemma(2816, 30, 16, 8, 2, 2112, num_experts=128, moe_intermediate_size=704)
LATENT = {
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
KIMI = multimodal(
    *("KimiK25ForConditionalGeneration", "kimi_k25", 163840, 7168, 61, 64, 64, 18432, 262144),
    architectures=["DeepseekV3ForCausalLM"],
    n_routed_experts=384,
    n_shared_experts=1,
    moe_intermediate_size=2048,
    first_k_dense_replace=1,
    num_nextn_predict_layers=0,
    quantization_config={"config_groups": {"group_0": {"weights": {"num_bits": 4, "group_size": 32}}}},
    **LATENT,
)
MINIMAX = multimodal(
    *("MiniMaxM3SparseForConditionalGeneration", "minimax_m3_vl", 200064, 6144, 60, 64, 4, 3072, 1048576),
    dense_intermediate_size=12288,
    hidden_act="swigluoai",
    num_local_experts=128,
    n_shared_experts=1,
    moe_layer_freq=[0] * 3 + [1] * 57,
) | {"quantization_config": {"quant_method": "mxfp8"}}

MIXED = {"layer_types": [SLIDING] * 4 + [FULL], "sliding_window": 2048}
_GEMMAS = {"gemma-4-26B-A4B-it": GEMMA_MOE, "gemma-4-31B-it": GEMMA}
_QWENS = {
    "Qwen3.5-27B": QWEN_27B,
    "Qwen3.5-122B-A10B": QWEN_122B,
    "Qwen3.6-27B": QWEN_27B,
    "Qwen3.6-35B-A3B": QWEN_35B,
}
HUB = {
    "Qwen/Qwen3-32B": decoder("Qwen3ForCausalLM", "qwen3", 151936, 5120, 64, 64, 8, 25600, 40960),
    "Qwen/Qwen3-0.6B": SMALL_QWEN,
    **{f"google/{name}": target for name, target in _GEMMAS.items()},
    **{f"google/{name}-assistant": assistant(target) for name, target in _GEMMAS.items()},
    **{f"z-lab/{name}-DFlash": dflash(target, **MIXED) for name, target in (_GEMMAS | _QWENS).items()},
    **{
        f"RedHatAI/{name}-speculator.{algorithm}": speculator(
            target, f"google/{name}", algorithm, block_size=8
        )
        for name, target in _GEMMAS.items()
        for algorithm in ("eagle3", "dspark")
    },
    **{f"Qwen/{name}": target for name, target in _QWENS.items()},
    "Qwen/Qwen3-8B": QWEN,
    "RedHatAI/Qwen3-8B-Thinking-speculator.eagle3": speculator(
        QWEN, "Qwen/Qwen3-8B", "eagle3", ["LlamaForCausalLM"]
    ),
    "RedHatAI/Qwen3-8B-speculator.peagle": speculator(QWEN, "Qwen/Qwen3-8B", "peagle", mask_token_id=151669),
    "z-lab/Qwen3-8B-DFlash-b16": dflash(QWEN),
    "deepseek-ai/dspark_qwen3_8b_block7": dspark(QWEN),
    "Qwen/Qwen3-30B-A3B": QWEN_MOE,
    "RedHatAI/Qwen3-30B-A3B-speculator.dflash": speculator(
        QWEN_MOE, "Qwen/Qwen3-30B-A3B", "dflash", ["Qwen3MoeForCausalLM"], block_size=8
    ),
    "moonshotai/Kimi-K2.5": KIMI,
    "lightseekorg/kimi-k2.5-eagle3-mla": head(KIMI, "Eagle3DeepseekV2ForCausalLM", **LATENT),
    "z-lab/Kimi-K2.5-DFlash": dflash(KIMI, block_size=8),
    "MiniMaxAI/MiniMax-M3-MXFP8": MINIMAX,
    "Inferact/MiniMax-M3-EAGLE3": eagle3(MINIMAX),
}
