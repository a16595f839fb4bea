"""Choosing the fastest decoder that is exact."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ponder.core.events import log
from ponder.engine.compiled import CompiledDecoder
from ponder.engine.decoder import Decoder
from ponder.engine.graphs import GraphedDecoder, Graphs, Record, Recorder
from ponder.engine.pooled import PooledDecoder
from ponder.engine.stock import StockDecoder, UncachedDecoder
from ponder.models.compiled import library
from ponder.models.policy import Policy
from ponder.models.shortcuts import Forwards, replaced

LONG = 1100  # tokens, which give each part of the attention kernel more than one block

DecoderKind = Callable[[Policy, int, int], Decoder]  # from a policy, slots and the longest sequence


def choose_decoder(policy: Policy) -> DecoderKind:
    if not policy.fallback:
        reason = policy.sample.fault("decoded", partial(_decode, policy, PooledDecoder))
        if not reason:
            return graphed(policy, Recorder()) if policy.device.type == "cuda" else _compiled(policy)
        policy.fall_back(reason)
    if reason := policy.sample.fault("cached", partial(_decode, policy, StockDecoder)):
        log.warning("The stock cache is not exact either, so sampling will be very slow: %s.", reason)
        return UncachedDecoder
    return StockDecoder


def _compiled(policy: Policy) -> DecoderKind:
    if not library.suits(policy.core.get_input_embeddings().weight):
        return PooledDecoder
    if reason := policy.sample.fault("compiled", partial(_decode, policy, CompiledDecoder)):
        log.warning("Sampling runs with plain attention, which is slower: %s.", reason)
        return PooledDecoder
    return CompiledDecoder


def graphed(policy: Policy, record: Record) -> DecoderKind:
    kind = partial(GraphedDecoder, graphs=Graphs(policy, record))
    run, plain = (partial(_decode, policy, each) for each in (kind, PooledDecoder))
    length = min(policy.context or LONG, LONG)
    if reason := policy.sample.fault("graphed", run) or policy.sample.fault_beside("graphed", run, plain, length):
        log.warning("Sampling runs without CUDA graphs, which is slower: %s.", reason)
        return PooledDecoder
    return kind


def packs_exactly(policy: Policy, kind: DecoderKind, pack: Callable[[], Forwards]) -> bool:
    def decode(sequences: list[list[int]]) -> list[Tensor]:
        with replaced(pack()):
            return _decode(policy, kind, sequences)

    # The weights may have been trained since the stock logits were taken.
    if reason := policy.sample.fault_beside("packed", decode, partial(_decode, policy, kind)):
        log.warning("Sampling runs without packed weights, which is slower: %s.", reason)
    return not reason


def _decode(policy: Policy, kind: DecoderKind, sequences: list[list[int]]) -> list[Tensor]:
    """Logits for the last three tokens of each sequence: a prefill and two steps, with a fork on the way."""
    rows = list(range(len(sequences)))
    decoder = kind(policy, len(rows) + 1, max(map(len, sequences)))
    states = [decoder.start([sequence[:-2] for sequence in sequences])]
    states.append(decoder.advance([*rows, 0], [sequences[row][-2:-1] for row in [*rows, 0]])[:-1])
    states.append(decoder.advance([len(rows), *rows[1:]], [sequence[-1:] for sequence in sequences]))
    return list(policy.head(torch.stack(states, dim=1)))
