"""Tiny checkpoints of the real architectures that draft from hidden states, with their targets.

Every model here says only `a` or `b`, so a head with random weights is right about half of the time.
"""

import json
import shutil

from tests.models import TINY_CONTEXT

A, B, MASK = 64, 65, 254
BLOCK = 4
SAMPLED_PROMPT = [10, 20, 30]
WIDTH, VOCABULARY, RANK = 128, 256, 16
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": TINY_CONTEXT,
    "tie_word_embeddings": False,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": 255,
}
CANDIDATE_HEADS = {"dflash2": "selector", "lilicorr": "correlator"}  # Both are `method: dflash`, on V2.
# Each method's target and drafter. vLLM lets a path that holds a method's name overrule `method`.
FOLDERS = {
    "mtp": ("mimo", None),
    "gemma4_mtp": ("gemma", "assistant"),
    "eagle3": ("llama", "eagle3"),
    "peagle": ("llama", "peagle"),
    "dflash": ("llama", "dflash"),
    "dspark": ("llama", "dspark"),
    "draft_model": ("llama", "small"),
    "ngram": ("llama", None),
}


def speculation(root, method):
    """A model's `model` and `speculation`, for a fleet file."""
    target, drafter = FOLDERS[method]
    source = {"drafter": str(root / drafter)} if drafter else {}
    return {"model": str(root / target), "speculation": {"method": method, "max_k": BLOCK, **source}}


def build_heads(root, tokenizer_folder):
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    for name, config, weights in (*_llamas(), *_eagles(), *_blocks(), _mimo(), *_gemmas(), _hybrid()):
        (root / name).mkdir()
        (root / name / "config.json").write_text(json.dumps(config | {"dtype": "float32"}))
        save_file({key: weight.clone() for key, weight in weights.items()}, root / name / "model.safetensors")
        for file in tokenizer_folder.glob("tokenizer*"):
            shutil.copy(file, root / name)
    return root


def own_choices(folder, texts):
    """For each prompt and output: Transformers' best token at each place in the output, and its logprob."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder)
    for prompt, output in texts:
        with torch.no_grad():
            best = (
                model(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1].log_softmax(-1).max(-1)
            )
        yield best.indices.tolist(), best.values.tolist()


def _random(*shape):
    import torch

    return torch.randn(shape) / shape[-1] ** 0.5


def _two_words(rows=VOCABULARY, width=WIDTH):
    weight = 0 * _random(rows, width)
    weight[A] = 3 * _random(width)
    weight[B] = -weight[A]
    return weight


def _norms(*names):
    return {f"{name}.weight": 1 + _random(WIDTH) for name in names}


def _made(config, architecture=None):
    """The `config.json` and the weights of a new model of Transformers'."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(config)
    config.architectures = [architecture or type(model).__name__]
    weights = model.state_dict()
    weights["lm_head.weight"] = _two_words(*weights["lm_head.weight"].shape)
    return json.loads(config.to_json_string(use_diff=False)), weights


def _layers(weights):
    return {name.removeprefix("model."): w for name, w in weights.items() if name.startswith("model.layers.")}


def _llamas():
    from transformers import LlamaConfig

    for name, layers in (("llama", 4), ("small", 1)):
        yield name, *_made(LlamaConfig(num_hidden_layers=layers, **SHAPE))


def _eagles():
    from transformers import LlamaConfig

    config, weights = _made(LlamaConfig(num_hidden_layers=1, **SHAPE), "LlamaForCausalLMEagle3")
    config |= {"draft_vocab_size": VOCABULARY // 2, "eagle_aux_hidden_state_layer_ids": [1, 2, 3]}
    weights = _layers(weights) | _norms("norm", "layers.0.hidden_norm")
    for name in (f"layers.0.self_attn.{part}_proj.weight" for part in "qkv"):
        weights[name] = _random(len(weights[name]), 2 * WIDTH)  # It reads a token and a hidden state.
    weights |= {
        "fc.weight": _random(WIDTH, 3 * WIDTH),
        "lm_head.weight": _two_words(VOCABULARY // 2),
        "d2t": (0 * _random(VOCABULARY // 2)).long(),
    }
    yield "eagle3", config, weights
    yield "peagle", config | {"pard_token": MASK}, weights | {"mask_hidden": _random(1, 3 * WIDTH)}


def _blocks():
    from transformers import Qwen3Config

    config, weights = _made(Qwen3Config(num_hidden_layers=2, **SHAPE), "DFlashDraftModel")
    weights = _layers(weights) | _norms("norm", "hidden_norm") | {"fc.weight": _random(WIDTH, 2 * WIDTH)}
    taps = {"mask_token_id": MASK, "target_layer_ids": [0, 2]}
    yield "dflash", config | {"block_size": BLOCK + 1, "dflash_config": taps}, weights

    for name, architecture, options, own in _candidate_heads():
        more = {"architectures": [architecture], "block_size": BLOCK + 1, "dflash_config": taps | options}
        yield name, config | more, weights | own

    config = config | taps | {"architectures": ["Qwen3DSparkModel"], "block_size": BLOCK, "markov_rank": RANK}
    heads = {
        "markov_head.markov_w1.weight": _random(VOCABULARY, RANK),
        "markov_head.markov_w2.weight": _two_words(width=RANK),
        "confidence_head.proj.weight": _random(1, WIDTH),
        "confidence_head.proj.bias": 1 + 0 * _random(1),
    }
    yield "dspark", config | {"enable_confidence_head": True}, weights | heads


def _candidate_heads():
    """What DFlash2 and LiLiCorr add to DFlash. Each chooses among a few candidates for every position."""
    taps, group = 2, 16
    weights = {
        f"candidate_selector.{side}_codebook": _random(VOCABULARY, RANK)
        for side in ("predecessor", "successor")
    }
    weights["candidate_selector.hidden_projection.weight"] = _random(RANK, WIDTH)
    for name in (f"layers.{layer}.{part}_conv" for layer in range(2) for part in ("attention", "mlp")):
        weights[f"{name}.base_kernel"] = 0.5 + _random(2, taps, WIDTH)
        weights[f"{name}.kernel_projection.weight"] = 0.1 * _random(2 * taps * WIDTH // group, WIDTH)
    options = {"conv_kernel_size": taps, "conv_group_size": group, "selector_rank": RANK, "selector_top_k": 2}
    yield "selector", "DFlash2DraftModel", options, weights

    linear = {
        "pass_hidden_proj": (WIDTH, WIDTH),
        "context_proj": (WIDTH, WIDTH),
        "factor_input_proj": (WIDTH, 3 * WIDTH),
    }
    linear |= {"feature_mlp.up_proj": (WIDTH, 5), "feature_mlp.down_proj": (WIDTH, WIDTH)}
    linear |= dict.fromkeys(("out_head", "in_head", "anchor_out_head"), (RANK, WIDTH))
    shapes = {f"{name}.weight": shape for name, shape in linear.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in linear.items()}
    shapes |= {"feature_norm.weight": (5,), "feature_norm.bias": (5,), "same_slot_bias": (4,)}
    shapes |= {"slot_embedding": (1, 1, BLOCK, 1, WIDTH), "rank_embedding": (1, 1, 1, 2, WIDTH)}
    shapes["relative_slot_bias"] = (4, 2 * BLOCK + 1)
    weights = {name: _random(*shape) for name, shape in shapes.items()} | _norms("output_norm", "anchor_norm")
    options = {"hidden_size": 0, "candidate_topk": 2, "num_heads": 4, "mlp_ratio": 1, "num_layers": 0}
    options |= {"factor_dim": RANK, "vector_eps": 1e-6, "logit_scale": 1.0}
    yield (
        "correlator",
        "LiLiCorrDraftModel",
        {f"lilicorr_{name}": value for name, value in options.items()},
        {f"lilicorr.{name}": weight for name, weight in weights.items()},
    )


def _mimo():
    """MiMo is Qwen2 with one more layer, which predicts a further token."""
    from transformers import Qwen2Config

    config, weights = _made(Qwen2Config(num_hidden_layers=2, **SHAPE), "MiMoForCausalLM")
    layer = {name.removeprefix("layers.0."): w for name, w in _layers(weights).items() if ".0." in name}
    layer |= _norms("token_layernorm", "hidden_layernorm", "final_layernorm")
    layer["input_proj.weight"] = _random(WIDTH, 2 * WIDTH)
    weights |= {f"model.mtp_layers.0.{name}": weight for name, weight in layer.items()}
    return "mimo", config | {"num_nextn_predict_layers": 1}, weights


def _hybrid():
    """Qwen3-Next has the linear attention of Qwen3.5, and needs no torchvision. Every expert is used."""
    from transformers import Qwen3NextConfig

    linear = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    experts = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    config, weights = _made(Qwen3NextConfig(**SHAPE | linear | experts | layers))
    for name in [name for name in weights if ".experts." in name]:  # Its files hold each expert apart.
        prefix, _, fused = name.rpartition(".")
        parts = fused.split("_")[:-1]
        for expert, weight in enumerate(weights.pop(name)):
            for part, rows in zip(parts, weight.chunk(len(parts)), strict=True):
                weights[f"{prefix}.{expert}.{part}_proj.weight"] = rows
    weights["model.layers.0.linear_attn.conv1d.weight"].normal_(std=0.5)
    layer = {
        name.replace("layers.1.", "layers.0."): w for name, w in _layers(weights).items() if ".1." in name[:9]
    }
    layer |= _norms("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
    layer["fc.weight"] = _random(WIDTH, 2 * WIDTH)
    weights |= {f"mtp.{name}": weight for name, weight in layer.items()}
    return "hybrid", config | {"num_nextn_predict_layers": 1}, weights


def _gemmas():
    from transformers import Gemma4AssistantConfig, Gemma4TextConfig

    def text(**changes):
        plain = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "global_head_dim": 64}
        layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
        return Gemma4TextConfig(sliding_window=32, **SHAPE | plain | layers | changes)

    yield "gemma", *_made(text())
    narrower = text(hidden_size=WIDTH // 2, tie_word_embeddings=True)
    config, weights = _made(Gemma4AssistantConfig(text_config=narrower, backbone_hidden_size=WIDTH))
    weights["model.embed_tokens.weight"] = weights.pop("lm_head.weight")
    yield "assistant", config, weights
