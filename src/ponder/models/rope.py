"""What a config's scaling of rotary embeddings means for the lengths of sequences."""

import math
from typing import Any


def scalings(config: Any, *kinds: str) -> list[dict[str, Any]]:
    """Those of these kinds. A model has one, or one for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [each for each in (rope, *rope.values()) if isinstance(each, dict) and each.get("rope_type") in kinds]


def context(config: Any) -> int | None:
    """Qwen's users add YaRN's factor to a config, and leave its stated length as it is."""
    stated = getattr(config, "max_position_embeddings", None)
    scaled = [each["original_max_position_embeddings"] * (each.get("factor") or 1) for each in scalings(config, "yarn")]
    return stated and int(max([stated, *scaled]))


def switch(config: Any) -> float:
    """LongRoPE rotates all of a pass's tokens in another way once any sequence in it is longer than this."""
    return min((each["original_max_position_embeddings"] for each in scalings(config, "longrope")), default=math.inf)
