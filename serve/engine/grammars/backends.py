"""vLLM's grammar compilers, by name.

vLLM chooses one for each grammar, but then compiles all with the one that the engine's first grammar
needed. One client's unusual schema could therefore change, or break, everyone's until a restart.
"""

from pkgutil import resolve_name
from typing import Any

from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.structured_output.request import get_structured_output_key

_CLASSES = {
    "xgrammar": "backend_xgrammar:XgrammarBackend",
    "guidance": "backend_guidance:GuidanceBackend",
    "outlines": "backend_outlines:OutlinesBackend",
    "lm-format-enforcer": "backend_lm_format_enforcer:LMFormatEnforcerBackend",
}


class Backends:
    def __init__(self, config: Any) -> None:
        self._config = config
        self._built: dict[str, Any] = {}

    def named(self, name: str) -> Any:
        if name not in self._built:
            model = self._config.model_config
            self._built[name] = resolve_name(f"vllm.v1.structured_output.{_CLASSES[name]}")(
                self._config, tokenizer=cached_tokenizer_from_config(model), vocab_size=model.get_vocab_size()
            )
        return self._built[name]

    def compile(self, params: Any) -> Any:
        """`params` are sampling parameters that vLLM has validated, which is when it chooses the backend."""
        grammar = params.structured_outputs
        return self.named(grammar._backend).compile_grammar(
            *get_structured_output_key(grammar), stop_token_ids=params.all_stop_token_ids
        )
