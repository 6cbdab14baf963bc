"""The heads that Speculators trains, and the options that each is trained with."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Algorithm:
    depth_option: str
    """Speculators' name for how far ahead the head learns to draft."""
    depth: int
    layers: int
    anchor: int = 0
    """The positions of its block that hold no draft."""
    slides: bool = False
    """Whether it uses sliding-window attention. A one-layer head that does makes each layer a KV group."""
    options: dict[str, object] = field(default_factory=dict)


ALGORITHMS = {
    # A norm for each tapped layer, or the one with the largest activations would drown the others.
    "eagle3": Algorithm("ttt_steps", depth=3, layers=1, options={"fc_norm": True, "norm_before_fc": False}),
    "peagle": Algorithm("num_depths", depth=7, layers=1, options={"norm_before_fc": True}),
    "dflash": Algorithm("block_size", depth=15, layers=5, anchor=1, slides=True),
    "dspark": Algorithm("block_size", depth=8, layers=5, slides=True),
}
