"""The checkpoints that tests serve: real ones from the hub, and tiny ones made here. Run it to download."""

import copy
import json
import shutil

from configs.models.checkpoints import Checkpoint

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TINY_CONTEXT = 256
TINY_DRAFTER_CONTEXT = 160


def folder(name):
    return str(Checkpoint(name).fetch())


def build_tiny(root):
    """A two-layer Llama over bytes, and a noisy copy with a shorter context, which drafts fairly well."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    # The last byte-level symbol gives way to the end-of-text token. ASCII does not use it.
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet())[:-1], "</s>"]
    bytewise = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, []))
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bytewise, eos_token="</s>")

    torch.manual_seed(0)
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(
        vocab_size=256,
        num_hidden_layers=2,
        max_position_embeddings=TINY_CONTEXT,
        initializer_range=0.1,
        eos_token_id=255,
        **shape,
    )
    target = LlamaForCausalLM(config)
    drafter = copy.deepcopy(target)
    drafter.config.max_position_embeddings = TINY_DRAFTER_CONTEXT
    for weight in drafter.parameters():
        weight.data += 0.003 * torch.randn_like(weight)
    for name, model in (("target", target), ("drafter", drafter)):
        model.save_pretrained(root / name)
        tokenizer.save_pretrained(root / name)
    return root


def build_adapter(root, target, seed, strength):
    """A LoRA adapter for a tiny Llama. The stronger it is, the less the drafter knows of it."""
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(seed)
    rank, weights = 8, {}
    shape = json.loads((target / "config.json").read_text())
    outputs = shape["hidden_size"]
    for layer in range(shape["num_hidden_layers"]):
        for module, inputs in {
            "self_attn.o_proj": outputs,
            "mlp.down_proj": shape["intermediate_size"],
        }.items():
            name = f"base_model.model.model.layers.{layer}.{module}"
            weights[f"{name}.lora_A.weight"] = 0.1 * torch.randn(rank, inputs)
            weights[f"{name}.lora_B.weight"] = strength * torch.randn(outputs, rank)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ["o_proj", "down_proj"]}
    root.mkdir()
    save_file(weights, root / "adapter_model.safetensors")
    (root / "adapter_config.json").write_text(json.dumps(config))
    return root


def adapters_for(target):
    """vLLM's options for two adapters. A drafter still suits the `mild` one, and not the `wild` one."""
    strengths = enumerate({"mild": 0.002, "wild": 0.3}.items())
    modules = [
        f"{name}={build_adapter(target.with_name(name), target, seed, strength)}"
        for seed, (name, strength) in strengths
    ]
    return {"enable_lora": True, "max_loras": 2, "lora_modules": modules}


def build_random_drafter(root):
    """SmolLM2's vocabulary with random weights."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(folder(SMALL), num_hidden_layers=4, tie_word_embeddings=False)
    AutoModelForCausalLM.from_config(config).save_pretrained(root)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(f"{folder(SMALL)}/{name}", root)
    return root


if __name__ == "__main__":
    for name in (SMALL, MEDIUM, EMBEDDER, RERANKER):
        folder(name)
