"""Attention of one new token in each row over its slot of the pool, in Triton.

Lengths and the pool's address are read on the device, so a captured launch serves every length and every pool.
A row's keys are split among several programs, and their partial softmaxes merged, so that few rows fill a GPU.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ponder.models.attention import Layer
from ponder.models.compiled.rows import spaced

PROGRAMS = 512  # a few for each multiprocessor of a large GPU
MAX_SPLITS = 16


def attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor, pool: Tensor, positions: Tensor) -> Tensor:
    """Attend to the slots and to the new keys and values, and store those. A row at position -1 is padding.

    `pool` holds the address, the slots and the length of a [layers, 2, slots, heads, length, width] tensor.
    """
    rows, heads, _, width = query.shape
    kv_heads, padded = key.shape[1], max(16, triton.next_power_of_2(width))
    splits = max(1, min(PROGRAMS // (rows * kv_heads), MAX_SPLITS))
    sums = query.new_empty(rows, heads, splits, padded, dtype=torch.float32)
    scales = query.new_empty(rows, heads, splits, 2, dtype=torch.float32)
    out = query.new_empty(query.shape)
    queries, keys, values = (spaced(each, each.shape[1] * width) for each in (query, key, value))
    common = (*queries, pool, positions, sums, scales, layer.index, splits, layer.scale)
    shape = {"HEADS": kv_heads, "GROUP": heads // kv_heads, "WIDTH": width, "PADDED": padded, "CAP": layer.softcap}
    block = max(16, min(64, 16384 // (padded * query.itemsize)))  # keys at a time, to fit shared memory
    members = max(16, triton.next_power_of_2(heads // kv_heads))
    _split[rows, kv_heads, splits](*common, layer.window or 2**30, **shape, QUERIES=members, BLOCK=block)
    _merge[rows, heads](*common, *keys, *values, out, **shape, SPLITS=MAX_SPLITS)
    return out


@triton.jit
def _slot(
    pool: tl.tensor,
    like: tl.tensor,
    plane: tl.tensor,
    row: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    # Without the hint the compiler cannot know the alignment, and loads one number at a time.
    start = tl.multiple_of(tl.load(pool).to(tl.pointer_type(like.dtype.element_ty)), 16)
    return start + ((plane * tl.load(pool + 1) + row) * HEADS + head) * tl.load(pool + 2) * WIDTH


@triton.jit
def _capped(scores: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    if CAP is not None:
        scores = CAP * (2 / (1 + tl.exp(-2 * scores / CAP)) - 1)  # tanh
    return scores


@triton.jit(do_not_specialize=["layer", "splits", "window"])
def _split(
    query: tl.tensor,
    query_stride: tl.tensor,
    pool: tl.tensor,
    positions: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    layer: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    CAP: tl.constexpr,
    QUERIES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """For the queries that share a key head, over one part of the past: max s, Σ exp(s - max) and Σ exp(s - max)·v."""
    row, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    keys = _slot(pool, query, 2 * layer, row, head, HEADS, WIDTH)
    values = _slot(pool, query, 2 * layer + 1, row, head, HEADS, WIDTH)
    position = tl.maximum(tl.load(positions + row).to(tl.int32), 0)
    oldest = tl.maximum(position - window + 1, 0)
    span = tl.cdiv(position - oldest, splits * BLOCK) * BLOCK
    first = oldest + split * span
    end = tl.minimum(first + span, position)

    member, column = tl.arange(0, QUERIES), tl.arange(0, PADDED)[None, :]
    query += row * query_stride + head * GROUP * WIDTH
    q = tl.load(query + member[:, None] * WIDTH + column, (member[:, None] < GROUP) & (column < WIDTH), 0.0)
    top = tl.full([QUERIES], -1e30, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    weighted = tl.zeros([QUERIES, PADDED], tl.float32)
    for start in range(first, end, BLOCK):
        place = start + tl.arange(0, BLOCK)
        offsets, present = place[:, None] * WIDTH + column, (place[:, None] < end) & (column < WIDTH)
        k, v = tl.load(keys + offsets, present, 0.0), tl.load(values + offsets, present, 0.0)
        scores = _capped(tl.dot(q, tl.trans(k), input_precision="ieee") * scale, CAP)
        scores = tl.where(place[None, :] < end, scores, -float("inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        total = total * decay + tl.sum(weights, 1)
        weighted = weighted * decay[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        top = higher

    part = ((row * HEADS + head) * GROUP + member) * splits + split
    tl.store(sums + part[:, None] * PADDED + column, weighted, member[:, None] < GROUP)
    tl.store(scales + 2 * part, top, member < GROUP)
    tl.store(scales + 2 * part + 1, total, member < GROUP)


@triton.jit(do_not_specialize=["layer", "splits"])
def _merge(
    query: tl.tensor,
    query_stride: tl.tensor,
    pool: tl.tensor,
    positions: tl.tensor,
    sums: tl.tensor,
    scales: tl.tensor,
    layer: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    key: tl.tensor,
    key_stride: tl.tensor,
    value: tl.tensor,
    value_stride: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    CAP: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """For one query: join the parts and the new token, whose key and value then enter the pool."""
    row, member = tl.program_id(0), tl.program_id(1)
    head, query_head = member // GROUP, row * HEADS * GROUP + member
    column, split = tl.arange(0, PADDED), tl.arange(0, SPLITS)
    q = tl.load(query + row * query_stride + member * WIDTH + column, column < WIDTH, 0.0)
    k = tl.load(key + row * key_stride + head * WIDTH + column, column < WIDTH, 0.0)
    v = tl.load(value + row * value_stride + head * WIDTH + column, column < WIDTH, 0.0)
    own = _capped(tl.sum(q.to(tl.float32) * k.to(tl.float32), 0) * scale, CAP)

    part = query_head * splits + split
    tops = tl.load(scales + 2 * part, split < splits, -1e30)
    totals = tl.load(scales + 2 * part + 1, split < splits, 0.0)
    parts = tl.load(sums + part[:, None] * PADDED + column[None, :], split[:, None] < splits, 0.0)
    top = tl.maximum(tl.max(tops, 0), own)
    decay, weight = tl.exp(tops - top), tl.exp(own - top)
    weighted = tl.sum(parts * decay[:, None], 0) + weight * v.to(tl.float32)
    result = weighted / (tl.sum(totals * decay, 0) + weight)
    tl.store(out + query_head * WIDTH + column, result.to(q.dtype), column < WIDTH)

    position = tl.load(positions + row)
    if (member % GROUP == 0) & (position >= 0):
        place = position * WIDTH + column
        tl.store(_slot(pool, query, 2 * layer, row, head, HEADS, WIDTH) + place, k, column < WIDTH)
        tl.store(_slot(pool, query, 2 * layer + 1, row, head, HEADS, WIDTH) + place, v, column < WIDTH)
