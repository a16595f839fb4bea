"""Fitting a job into memory: refusing one that cannot fit, and sizing the parts of one that can.

Sampling and the backward pass take turns, so each may use all that the weights and the optimiser leave.
"""

import gc
import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from statistics import median_low
from typing import Any, get_args

from ponder.commands.footprint import Footprint, width_of
from ponder.commands.refusals import refusal, savings, shortening
from ponder.core import team
from ponder.core.errors import PonderError
from ponder.core.events import log
from ponder.core.fields import Recompute, flag
from ponder.core.run import PLANNED, Row
from ponder.core.settings import GrpoSettings, Running, Training
from ponder.engine.room import KV_SHARE
from ponder.models import memory, quantized, sizes
from ponder.models.device import choose_device
from ponder.models.policy import Policy
from ponder.train.batching import PROMPTS_LONG
from ponder.train.costs import Costs, can_recompute_cheaply

USABLE = 0.85  # of the room that is left; the rest is for temporaries and fragmentation
# For a GPU and for anything else: the batch worth recomputing for, and the batch past which nothing is gained.
SMALLEST_BATCH, LARGEST_BATCH = (2048, 512), (16384, 1024)


def admit(settings: Running, earlier: Row, skeleton: Any) -> None:
    """Refuse a job from the model's config alone, before its weights are read."""
    if isinstance(settings, Training):
        quantized.require_trainable(skeleton.config, lora=bool(settings.lora))
    gc.collect()  # a model that an earlier job left behind
    device, least = choose_device(settings.device), _least(settings, skeleton)  # which may import peft
    taken, allowed = memory.standing(device, settings.memory)
    if (needed := taken + least) <= allowed:
        return
    advice = []
    for flags, smaller in savings(settings, skeleton).items():
        with suppress(PonderError):  # peft cannot adapt every model
            if (size := _least(smaller, skeleton) + memory.used(device)) < max(allowed, 0.9 * needed):
                advice.append(f"With {flags} it needs at least {memory.gigabytes(size)}.")
    if isinstance(settings, Training) and not settings.quantize and settings.parallel != "replicated":
        enough = (
            count for count in (2**n for n in range(1, 11)) if taken + _least(settings, skeleton, count) < allowed
        )
        if settings.device != "cpu" and (count := next(enough, None)):
            advice.append(f"Sharded over {count} such devices, it would fit: see --devices.")
    raise refusal(settings, earlier, needed, allowed, advice)


def plan(settings: Running, policy: Policy, longest: int, earlier: Row, prompts: Sequence[int] = (0,)) -> Row:
    """Values for `kv_gb` and, in training, for `parallel` and the batches. All ranks get the same.

    No sequence has over `longest` tokens, and `prompts` are lengths. A run that resumes with the same device and
    cap keeps its `earlier` sizes while they fit at all, because sizes affect rounding.
    """
    if (earlier.get("device"), earlier.get("memory")) != (settings.device, settings.memory):
        earlier = {name: value for name, value in earlier.items() if name not in PLANNED}
    taken, allowed = min(
        team.gather(memory.standing(policy.device, settings.memory)), key=lambda pair: pair[1] - pair[0]
    )
    attempt = partial(team.leading(_plan), settings, policy, longest, prompts, earlier, taken, allowed)
    *preferred, last = _ways(settings, team.size())
    for shards in preferred:
        with suppress(PonderError):
            return attempt(shards) | {"parallel": "replicated"}
    return attempt(last) | ({"parallel": "sharded"} if last > 1 else {})


def _ways(settings: Running, ranks: int) -> list[int]:
    """The numbers of shards that are open to a job, the faster first."""
    if not isinstance(settings, Training) or ranks == 1 or settings.quantize:
        return [1]
    return {None: [1, ranks], "replicated": [1], "sharded": [ranks]}[settings.parallel]


def _plan(
    settings: Running,
    policy: Policy,
    longest: int,
    prompts: Sequence[int],
    earlier: Row,
    used: int,
    allowed: int,
    shards: int,
) -> Row:
    gpu, model = policy.device.type == "cuda", Footprint.loaded(settings, policy.model)
    rest = used - model.copies * model.weights
    taken = rest + model.sampling(shards)

    def settle(name: str, fits: float, most: float) -> Any:
        if (given := getattr(settings, name)) and given > fits / USABLE:
            log.warning("%s %g may take more memory than there is: about %g fits.", flag(name), given, fits)
        return given or (earlier[name] if earlier.get(name, math.inf) <= fits / USABLE else min(fits, most))

    smaller = [f"{flags} would need less." for flags in savings(settings, policy.core)]
    if allowed < (needed := taken + _short_sequence(settings, policy.config)):
        raise refusal(settings, earlier, needed, allowed, smaller)
    kv_gb = float(f"{(allowed - taken) * USABLE * KV_SHARE / 1e9:.3g}")
    most_kv = kv_gb if gpu else round(memory.total(policy.device) / 4e9, 3)
    if not isinstance(settings, Training):
        return {"kv_gb": settle("kv_gb", kv_gb, most_kv)}

    taken = rest + model.learning(shards)
    room, longest_prompt = (allowed - taken) * USABLE, max(prompts)
    costs = Costs(policy, longest, longest_prompt if shards == 1 else 0)

    def worthwhile(level: Recompute, usual: int, prompt: int) -> int:
        """A batch counts its prompt, and needs room beside it: more, if it has to compute that prompt again."""
        if not isinstance(settings, GrpoSettings) or policy.fallback:
            return usual
        if level == "none" and shards == 1:
            return max(usual, prompt + usual // 2)
        return max(usual, min(PROMPTS_LONG * prompt, prompt + settings.group_size * (longest - longest_prompt)))

    least = partial(worthwhile, usual=SMALLEST_BATCH[not gpu], prompt=median_low(prompts))
    choices = [(level, settings.batch_tokens or least(level)) for level in get_args(Recompute)]
    if settings.recompute:
        choices = [(settings.recompute, 0), *([("layers", 0)] if settings.recompute == "cheap" else [])]
    elif "recompute" in earlier:
        choices.insert(0, (earlier["recompute"], settings.batch_tokens or earlier["batch_tokens"] * USABLE))
    for level, wanted in choices:
        if level == "none" and settings.recompute_above and not settings.recompute:
            continue
        if level != "cheap" or can_recompute_cheaply(policy):
            cost = costs.at(level)
            if (fits := cost.tokens_in(room, longest)) >= max(wanted, longest):
                break
    if fits < longest:
        advice = shortening(settings, cost.longest_in(room), longest)
        advice += ["--recompute layers would need less."] * (level != "layers")
        raise refusal(settings, earlier, taken + cost.of(longest) / USABLE, allowed, advice + smaller)
    batch_tokens = settle("batch_tokens", fits, worthwhile(level, LARGEST_BATCH[not gpu], longest_prompt))
    found = {"kv_gb": settle("kv_gb", kv_gb, most_kv), "recompute": level, "batch_tokens": batch_tokens}

    # A few long sequences should not slow all the others. Shards are gathered for every batch, so those stay large.
    whole, resumed = costs.at("none").longest_in(room), earlier.get("recompute") == level
    worth = "recompute_above" in earlier if resumed else whole >= (settings.batch_tokens or least("none"))
    if level != "none" and (settings.recompute_above or (worth and shards == 1 and not settings.recompute)):
        found["recompute_above"] = settle("recompute_above", whole, math.inf) or None
    return found


def _least(settings: Running, skeleton: Any, ranks: int = 0) -> float:
    """An estimate from below: the weights, what trains them, and one short sequence."""
    model = Footprint.expected(settings, skeleton)
    sequence = _short_sequence(settings, skeleton.config.get_text_config())
    ways = _ways(settings, ranks or team.size())
    return sequence + min(max(model.sampling(shards), model.learning(shards)) for shards in ways)


def _short_sequence(settings: Running, config: Any) -> int:
    return 512 * sizes.keys_and_values(config) * width_of(settings)
