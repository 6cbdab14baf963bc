"""Bounds the text that is tokenised at once.

vLLM does so only for a prompt that must fit the context, and not for `/tokenize` or one that it may
truncate. A tokenizer cannot be interrupted, and takes up to 500 bytes of memory for each byte of text.
"""

import functools
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedTokenizerBase
from vllm.exceptions import VLLMValidationError

from serve.engine.patches.install import patch
from serve.protocol.admission import max_text_bytes


def patch_tokenizers(max_model_len: int) -> None:
    """It patches the base class, since templates and media processors use copies of the tokenizer."""
    limit = max_text_bytes(max_model_len)
    for name in ("__call__", "encode"):
        patch(PreTrainedTokenizerBase, name, _limited(getattr(PreTrainedTokenizerBase, name), limit))


def _limited(tokenize: Callable[..., Any], limit: int) -> Callable[..., Any]:
    @functools.wraps(tokenize)
    def limited(tokenizer: object, text: object = None, *args: Any, **kwargs: Any) -> Any:
        for each in text if isinstance(text, list) else [text]:
            if isinstance(each, str) and (len(each) > limit or len(each.encode(errors="replace")) > limit):
                raise VLLMValidationError(
                    f"the text is longer than this model's limit of {limit:,} bytes for one prompt"
                )
        return tokenize(tokenizer, text, *args, **kwargs)

    return limited
