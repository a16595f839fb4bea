"""The lengths at which a model changes its ways, which no short check would reach."""

import math
from typing import Any

ORIGINAL = "original_max_position_embeddings"


def scalings(config: Any, *kinds: str) -> list[dict[str, Any]]:
    """Those of its rotary embeddings that are of these kinds. A model has one, or one for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [each for each in (rope, *rope.values()) if isinstance(each, dict) and each.get("rope_type") in kinds]


def context(config: Any) -> int | None:
    """Qwen's users add YaRN's factor to a config, and leave its stated length as it is."""
    stated = getattr(config, "max_position_embeddings", None)
    scaled = [each.get(ORIGINAL, 0) * (each.get("factor") or 1) for each in scalings(config, "yarn")]
    return stated and int(max([stated, *scaled]))


def switch(config: Any) -> float:
    """LongRoPE rotates all of a pass's tokens in another way once any sequence in it is longer than this."""
    return min((each.get(ORIGINAL, math.inf) for each in scalings(config, "longrope")), default=math.inf)


def widest_padded(config: Any) -> float:
    """Past this width a model goes by a token's place in the batch, and so takes padding for text."""
    if getattr(config, "attn_temperature_tuning", False):  # Llama 4
        return int(config.floor_scale) - 1
    if hasattr(config, "index_topk_blocks") and set(config.layer_types) != {"full_attention"}:  # MiniMax-M3
        return int(config.index_block_size * config.index_topk_blocks)
    return (config.model_type == "inkling_text" and config.log_scaling_n_floor) or math.inf
