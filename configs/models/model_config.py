"""A checkpoint's `config.json`, read without trusting it: a value of the wrong type counts as absent."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

_LARGEST_COUNT = 1 << 40
_MTP_LAYERS = (
    "num_nextn_predict_layers",
    "mtp_num_hidden_layers",
    "num_mtp_modules",
    "mtp_config.num_nextn_predict_layers",
)
_ALWAYS_WITH_MTP = ("mimov2", "longcat_flash", "step3p5", "step3p7", "minimax_m3", "dots3_note")
_NESTED_TEXT_SETTINGS = ("text_config", "llm_config", "transformer_layer_config")


@dataclass(frozen=True)
class ModelConfig:
    values: Mapping[str, Any]
    name: str = ""
    """The checkpoint's hub name or folder."""

    @classmethod
    def of(cls, content: Mapping[str, Any], name: str = "") -> Self:
        """Bring the language model's settings to the top, from a multimodal or a Speculators file."""
        outer = ModelConfig(content)
        parts = [outer, *map(outer.section, _NESTED_TEXT_SETTINGS)]
        values = {key: value for part in parts for key, value in part.values.items() if value is not None}
        if architectures := [word for part in parts for word in part.words("architectures")]:
            values["architectures"] = architectures
        if outer.text("model_type"):
            values["model_type"] = outer.text("model_type")
        return cls(values, name)

    def get(self, *keys: str) -> Any:
        """The value of the first key that is set. `a.b` is the key `b` in the section `a`."""
        for key in keys:
            value: Any = self.values
            for part in key.split("."):
                value = value.get(part) if isinstance(value, Mapping) else None
            if value is not None:
                return value
        return None

    def count(self, *keys: str) -> int:
        """The first value among these keys that is a positive integer, or 0."""
        return next((n for n in map(self.get, keys) if type(n) is int and 0 < n < _LARGEST_COUNT), 0)

    def text(self, *keys: str) -> str:
        return next((value for value in map(self.get, keys) if isinstance(value, str)), "")

    def section(self, key: str) -> "ModelConfig":
        value = self.get(key)
        return ModelConfig(value if isinstance(value, Mapping) else {})

    def words(self, key: str) -> list[str]:
        return [item for item in self._list(key) if isinstance(item, str)]

    def numbers(self, key: str) -> list[int]:
        return [item for item in self._list(key) if type(item) is int]

    def _list(self, key: str) -> list[object]:
        value = self.get(key)
        return value if isinstance(value, list) else []

    @property
    def label(self) -> str:
        """Its architectures and its type, in lower case."""
        return " ".join([*self.words("architectures"), self.text("model_type")]).lower()

    @property
    def vocabulary(self) -> int:
        return self.count("vocab_size", "padded_vocab_size")

    @property
    def hidden(self) -> int:
        return self.count("hidden_size", "n_embd", "d_model")

    @property
    def layers(self) -> int:
        return self.count("num_hidden_layers", "n_layer", "num_layers")

    @property
    def heads(self) -> int:
        return self.count("num_attention_heads", "n_head")

    @property
    def kv_heads(self) -> int:
        return self.count("num_key_value_heads") or self.heads

    @property
    def latent_kv(self) -> int:
        """The width of what latent attention (MLA) caches, or 0 for other attention."""
        return self.count("kv_lora_rank")

    @property
    def experts(self) -> int:
        return self.count("n_routed_experts", "num_local_experts", "num_experts")

    @property
    def mtp_layers(self) -> int:
        if "mimov2" not in self.label and self.get(*_MTP_LAYERS) is not None:  # vLLM overrules MiMo V2's.
            return self.count(*_MTP_LAYERS)
        return int(any(family in self.label for family in _ALWAYS_WITH_MTP))

    @property
    def has_linear_attention(self) -> bool:
        return "linear_attention" in self.words("layer_types") or bool(self.count("linear_num_value_heads"))
