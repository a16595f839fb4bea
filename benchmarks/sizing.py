"""Prints the table of docs/scaling.md. These are estimates from shapes: nothing is run.

python -m benchmarks.sizing
"""

import math
from itertools import product

import torch
from transformers import AutoModelForCausalLM, Qwen2Config

from benchmarks.speed.workloads import SHAPES
from ponder.commands.footprint import Footprint
from ponder.commands.planning import LARGEST_BATCH, USABLE
from ponder.core.settings import GrpoSettings
from ponder.engine import room
from ponder.models.sizes import keys_and_values
from ponder.train.costs import LOGIT_BYTES
from ponder.train.passes import HEAD_SHARE

PROMPTS, GROUP, PROMPT, REPLY = 128, 8, 200, 2048
MEMORY, SHARE = 84e9, 0.4  # an H100's 80 GiB, less its context; how much of each peak rate is reached
FLOPS, BYTES, IN_NODE, BETWEEN_NODES = (SHARE * rate for rate in (989e12, 3.35e12, 450e9, 400e9))


def row(name: str, lora: int, ranks: int) -> list[str]:
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config := Qwen2Config(**SHAPES[name]))
    model = Footprint.expected(GrpoSettings(model="m", data="d", out="o", dtype="bfloat16", lora=lora), skeleton)
    length, count = PROMPT + REPLY, skeleton.num_parameters()
    per_key = 2 * keys_and_values(config)
    per_token = 2 * config.hidden_size * config.num_hidden_layers + config.vocab_size * LOGIT_BYTES / HEAD_SHARE
    label = [name.removeprefix("qwen2.5-").upper(), "LoRA" if lora else "All", str(ranks)]
    slot = length * per_key + config.vocab_size * room.LOGIT_BYTES
    for shards in (1, ranks):
        rows = min((MEMORY - model.sampling(shards)) * USABLE * room.KV_SHARE // slot, room.MAX_ROWS)
        batch = min((MEMORY - model.learning(shards)) * USABLE // per_token, LARGEST_BATCH[0])
        if rows >= 1 and batch >= length:
            break
    sizes = [f"{size(shards) / 1e9:.0f}" for size in (model.sampling, model.learning)]
    if rows < 1 or batch < length:
        return [*label, "Does not fit", *sizes, "", ""]

    replies = PROMPTS * GROUP / ranks
    reading = math.ceil(replies / rows) * model.weights + replies * per_key * (PROMPT + REPLY / 2)
    sampling = REPLY * max(reading / BYTES, replies * 2 * count / FLOPS)
    tokens = replies * (REPLY + PROMPT / GROUP)
    attention = 4 * config.hidden_size * config.num_hidden_layers * length / 2
    # The forward pass, the same again to recompute it, and the backward pass.
    learning = tokens * ((6 if lora else 8) * count + 4 * attention) / FLOPS
    sent = 8 * model.trained * (ranks > 1)
    if shards > 1:
        sent = model.weights + math.ceil(tokens / batch) * (2 * model.weights + 4 * model.trained)
    seconds = sampling + learning + sent / (IN_NODE if ranks <= 8 else BETWEEN_NODES)
    return [*label, "Sharded" if shards > 1 else "Whole", *sizes, f"{rows:.0f}", f"{float(f'{seconds:.2g}'):,.0f} s"]


def table() -> str:
    head = ["Model", "Trains", "GPUs", "Held", "GB, sampling", "GB, learning", "Replies at a time", "A step"]
    lines = [
        f"| {' | '.join(cells)} |" for cells in [head, *(row(*each) for each in product(SHAPES, (0, 16), (1, 8, 64)))]
    ]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


if __name__ == "__main__":
    print(table())
