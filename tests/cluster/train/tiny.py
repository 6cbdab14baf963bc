"""A target that is just deep enough for a head, with work for it."""

ENGINE = {
    "dtype": "float32",
    # Steps and a cache so small that prompts are read in parts, and requests are preempted.
    "block_size": 32,
    "max_num_batched_tokens": 64,
    "max_num_seqs": 12,
    "max_model_len": 128,
    "kv_cache_memory_bytes": 2**20,
}
TOO_LONG = "Count them all: " + "one, " * 30
PROMPTS = [*(f"What is {n} and {7 * n % 11}?" + " Be brief." * (n % 3) for n in range(29)), TOO_LONG]
SIZES = {"max_tokens": 40, "batch_tokens": 192, "depth": 3, "vocabulary": 128, "lr": 0.005}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ '>' if add_generation_prompt }}"
)


def build_target(folder, shallow):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(shallow, num_hidden_layers=4)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(shallow, chat_template=TEMPLATE).save_pretrained(folder)


def flags(**changes):
    return [f"--{key.replace('_', '-')}={value}" for key, value in (SIZES | changes).items()]
