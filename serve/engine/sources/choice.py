"""Which sources an engine gets."""

from serve.engine.capabilities import drafts_in_pool, pooled_head
from serve.engine.sources.base import DraftSource, SourceContext
from serve.engine.sources.draft_loop import DraftLoopSource
from serve.engine.sources.in_step import InStepSource
from serve.engine.sources.lookup import LookupSource
from serve.engine.sources.ngram import NgramSource
from serve.engine.sources.pool import PoolModelSource
from serve.engine.sources.pool_head import PoolHeadSource


def sources_for(context: SourceContext) -> list[DraftSource]:
    """The drafter, and then the sources that may replace its drafts."""
    drafter = _drafter(context)(context)
    return [drafter, LookupSource(context, drafter)] if context.allowed.replacements else [drafter]


def _drafter(context: SourceContext) -> type[DraftSource]:
    config = context.scheduler.vllm_config
    if drafts_in_pool(config):
        return PoolHeadSource if pooled_head(config) else PoolModelSource
    if config.speculative_config.method == "ngram":
        return NgramSource
    return DraftLoopSource if context.allowed.draft_loop else InStepSource
