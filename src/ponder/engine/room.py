"""How sampling divides its memory: a slot for each running trace, packed weights, and room for a prefill."""

from ponder.core.errors import PonderError
from ponder.models import sizes
from ponder.models.device import arithmetic
from ponder.models.policy import Policy

KV_SHARE = 0.7  # of the memory for sampling; the rest is for a prefill
MAX_ROWS = 256
LOGIT_BYTES = 16  # a logit in float32, and what a draw makes of it
SMALLEST_PIECE, LARGEST_PIECE = 64, 2048  # tokens in one pass of a prefill


class Room:
    """Sizes are in bytes. `limit` is for the slots and the packed weights, and `width` is that of a key's numbers."""

    def __init__(self, policy: Policy, limit: int, width: int) -> None:
        self.limit, self.logits = limit, policy.vocabulary * LOGIT_BYTES
        self._keys = sizes.keys_and_values(policy.config) * width
        self._layer = sizes.activations(policy.config) * arithmetic(policy.core.get_input_embeddings().weight).itemsize
        self._stock = bool(policy.fallback)

    @property
    def spare(self) -> int:
        return int(self.limit * (1 / KV_SHARE - 1))

    @property
    def piece(self) -> int:
        """How many tokens a prefill takes at a time."""
        return min(max(self.spare // (self._keys + self._layer), SMALLEST_PIECE), LARGEST_PIECE)

    def slot(self, length: int) -> int:
        # The stock cache takes all of its prompts in one pass.
        return length * (self._keys + self._layer * self._stock) + self.logits

    def slots(self, length: int, packed: int = 0) -> int:
        """How many sequences of this length run at once. Packed weights are worth up to a quarter of them."""
        if (needed := length * self._keys) > self.limit:
            raise PonderError(
                f"One sequence of {length} tokens needs {needed / 1e9:.2g} GB for its keys and values, and the "
                f"limit is {self.limit / 1e9:.2g} GB. Lower --max-tokens, or allow more with --memory or --kv-gb."
            )
        slots, packing = max(self.limit // self.slot(length), 1), -(-packed // self.slot(length))
        return min(slots - packing * (4 * packing <= slots), MAX_ROWS)
