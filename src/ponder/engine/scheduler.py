"""Continuous batching. Replies with the same history share one row, and part when their tokens differ."""

import math
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from itertools import groupby

import torch
from torch import Tensor

from ponder.core.interrupts import Tick
from ponder.engine.decoder import Decoder
from ponder.engine.room import Room
from ponder.thinking.sweep import Sweep

_Row = list[Sweep]
_Move = tuple[int, int, tuple[int, ...]]  # a row's parent, how many tokens it takes back, and those that it is fed


def schedule(
    decoder: Decoder,
    room: Room,
    sweeps: Sequence[Sweep],
    extend: Callable[[list[_Row], Tensor], None],
    tick: Tick,
    done: Callable[[Sweep], None] = lambda sweep: None,
    arrivals: Callable[[], Sequence[Sweep]] = tuple,
    length: float = math.inf,
) -> None:
    """`extend` gives a token to every sweep in some rows, from those rows' states.

    `arrivals` may add sweeps between steps, and `tick` may withdraw some by marking them finished. A sweep that
    grows past `length` tokens is left unfinished.
    """
    waiting = deque(_alike(sweeps))
    rows: list[_Row] = []
    states: list[Tensor] = []
    while rows or waiting:
        tick()
        waiting += _alike(arrivals())
        # Every sweep holds a slot, shared row or not, so that a fork always has somewhere to go.
        if joining := _take(waiting, decoder.seats(sum(map(len, rows))), room, decoder.kind):
            states.append(decoder.start([_history(row[0]) for row in joining]))
            for sweep in (sweep for row in joining for sweep in row):
                sweep.draft.known = len(sweep.draft.trace.tokens)
            rows += joining
        fed = [row[0].draft.known for row in rows]

        # Rows that are being fed forced tokens need no logits.
        ready = [[each for each in row if _wants_token(each)] for row in rows]
        if needed := [index for index, row in enumerate(ready) if row]:
            latest = torch.cat(states)
            extend([ready[index] for index in needed], latest if len(needed) == len(rows) else latest[needed])

        children: dict[_Move, _Row] = {}
        extra, expired = decoder.extra_tokens, decoder.expired()
        for parent, row in enumerate(rows):
            for sweep in row:
                sweep.move_on()
                draft = sweep.draft
                back = fed[parent] - draft.known
                if sweep.finished:
                    done(sweep)
                elif len(sweep.prompt) + len(draft.trace.tokens) > length:
                    continue
                elif (back and not decoder.can_undo) or draft.known == len(draft.trace.tokens) or parent in expired:
                    waiting.appendleft([sweep])  # for a prefill of all that it has so far
                else:
                    run = tuple(draft.trace.tokens[draft.known : draft.known + 1 + extra])
                    children.setdefault((parent, back, run), []).append(sweep)
                    draft.known += len(run)
                    extra -= len(run) - 1
        moves = _arrange(list(children))
        rows = [children[move] for move in moves]
        if moves:
            parents, undo, runs = map(list, zip(*moves, strict=True))
            states = [decoder.advance(parents, runs, undo)]
        else:
            states = []
            decoder.clear()


def _alike(sweeps: Sequence[Sweep]) -> list[_Row]:
    return [list(alike) for _, alike in groupby(sweeps, key=_history)]


def _wants_token(sweep: Sweep) -> bool:
    return not sweep.finished and sweep.draft.known == len(sweep.draft.trace.tokens)


def _history(sweep: Sweep) -> list[int]:
    return sweep.prompt + sweep.draft.trace.tokens


def _take(waiting: deque[_Row], seats: int, room: Room, kind: Callable[[int], Hashable]) -> list[_Row]:
    """The next sweeps of one kind, up to `seats`. The rest of a group that does not fit stays at the front."""
    taken: list[_Row] = []
    passed: list[_Row] = []
    width = 0
    while waiting and seats:
        if not (group := [sweep for sweep in waiting.popleft() if not sweep.finished]):
            continue
        length = len(group[0].prompt) + len(group[0].draft.trace.tokens)
        if taken and kind(length) != kind(width):
            passed.append(group)
            continue
        width = max(width, length)
        if taken and not room.together(len(taken) + 1, width):
            waiting.appendleft(group)
            break
        taken.append(group[:seats])
        if group[seats:]:
            waiting.appendleft(group[seats:])
        seats -= len(taken[-1])
    waiting.extendleft(reversed(passed))
    return taken


def _arrange(moves: list[_Move]) -> list[_Move]:
    """Moving a row copies its keys and values, so as many as possible stay where they are."""
    staying = {move[0]: move for move in moves if move[0] < len(moves)}
    moving = (move for move in moves if staying.get(move[0]) != move)
    return [staying.get(index) or next(moving) for index in range(len(moves))]
