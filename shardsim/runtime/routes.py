"""Collectives as routes: which pieces of whose shards make up each rank's new shard.

Ranks on one worker that would receive the same pieces share the result. Reductions run in rank
order, so their bits depend on neither the transport nor the packing.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from math import prod
from typing import NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from shardsim import dtypes
from shardsim.dtypes import Array, DType
from shardsim.graph.ir import Spec
from shardsim.layout import axes as ax
from shardsim.layout.layout import Layout, Reduction, Region, Shape
from shardsim.layout.moves import Move
from shardsim.runtime.transport import Packing, Transport

# One array per rank that has one, by the rank's number among all devices.
Shards: TypeAlias = dict[int, Array]

COMBINE = {"sum": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}


def neutral(reduction: Reduction, dtype: DType) -> float:
    if reduction in ("sum", "prod"):
        return reduction == "prod"
    if dtype.kind in "iu":
        return ml_dtypes.iinfo(dtype).min if reduction == "max" else ml_dtypes.iinfo(dtype).max
    return reduction == "min" if dtype.kind == "b" else -np.inf if reduction == "max" else np.inf


class Piece(NamedTuple):
    rank: int
    box: Region
    held: Region  # the whole shard of that rank


class Want(NamedTuple):
    """`ranks`, all on one worker, get `region`, made of `pieces`."""

    ranks: Sequence[int]
    region: Region
    pieces: Sequence[Piece]


class _Assembly(NamedTuple):
    ranks: Sequence[int]
    shape: Shape
    # Per piece: its worker, its rank or else its place in that worker's message, from, to.
    parts: list[tuple[int, int, tuple[slice, ...], tuple[slice, ...]]]


class Route:
    """One worker's part in one round of exchange."""

    def __init__(
        self,
        wants: Iterable[Want],
        dtype: DType,
        packing: Packing,
        worker: int,
        reduction: Reduction | None = None,
    ) -> None:
        self.worker, self.dtype, self.reduction = worker, dtype, reduction
        self.assemblies = []
        messages: dict[tuple[int, int], dict[Piece, int]] = defaultdict(dict)
        for ranks, region, pieces in wants:
            receiver, parts = packing.worker(ranks[0]), []
            for piece in pieces:
                sender, source, cut = packing.worker(piece.rank), piece.rank, piece.held
                if sender != receiver and worker in (sender, receiver):
                    message = messages[sender, receiver]
                    source, cut = message.setdefault(piece, len(message)), piece.box
                if receiver == worker:
                    parts.append((sender, source, piece.box.within(cut), piece.box.within(region)))
            if receiver == worker:
                self.assemblies.append(_Assembly(ranks, region.shape, parts))
        peers = sorted({one for pair in messages for one in pair} - {worker})
        self.outgoing = {
            peer: [(p.rank, p.box.within(p.held)) for p in messages[worker, peer]] for peer in peers
        }
        self.incoming = {
            peer: [Spec(p.box.shape, dtype) for p in messages[peer, worker]] for peer in peers
        }

    def __call__(self, shards: Shards, transport: Transport | None) -> Shards:
        sources: dict[int, Shards | Sequence[Array]] = {self.worker: shards}
        if self.outgoing:
            assert transport is not None
            outgoing = {
                peer: [shards[rank][(*index, ...)] for rank, index in pieces]
                for peer, pieces in self.outgoing.items()
            }
            sources.update(transport.swap(outgoing, self.incoming))
        result = {}
        for ranks, shape, parts in self.assemblies:
            pieces = [sources[worker][i][(*index, ...)] for worker, i, index, _ in parts]
            if len(parts) == 1 and parts[0][0] == self.worker:
                own = shards[parts[0][1]]
                # Laid out as if it had come from another worker: strides can change a sum's bits.
                array = np.asarray(own if own.shape == shape else pieces[0], order="C")
            elif self.reduction and pieces:
                array = combined(pieces, self.reduction, self.dtype)
            else:
                array = np.empty(shape, self.dtype)
                for piece, part in zip(pieces, parts, strict=True):
                    array[part[3]] = piece
            result.update(dict.fromkeys(ranks, array))
        return result


def combined(parts: Sequence[Array], reduction: Reduction, dtype: DType) -> Array:
    total = parts[0].astype(dtypes.float32 if dtype in dtypes.NARROW else dtype, order="C")
    for part in parts[1:]:
        COMBINE[reduction](total, dtypes.widened(part), out=total)
    return total.astype(dtype, copy=False)


class Stage(NamedTuple):
    """Translates between a layout's virtual ranks and the numbers of all devices."""

    first: int
    micro_batch: int

    def virtual(self, rank: int) -> int:
        return self.micro_batch * ax.TIME + rank - self.first

    def actual(self, virtual: int) -> int:
        return self.first + virtual % ax.TIME

    def ranks(self, layout: Layout) -> range:
        return range(self.first, self.first + layout.devices)


def exchange_wants(move: Move, stage: Stage, packing: Packing) -> Iterator[Want]:
    """For every move but AllReduce and Spread."""
    sharing = defaultdict(list)
    for rank in stage.ranks(move.target):
        virtual = stage.virtual(rank)
        sharing[packing.worker(rank), move.leader(virtual), move.target.region(virtual)].append(
            rank
        )
    for (_, _, region), ranks in sharing.items():
        pieces = [
            Piece(stage.actual(peer), box, move.source.region(peer))
            for peer, box in move.pieces(stage.virtual(ranks[0]))
        ]
        yield Want(ranks, region, pieces)


def all_reduce_wants(move: Move, stage: Stage, packing: Packing) -> tuple[list[Want], list[Want]]:
    """On flattened shards: each worker reduces its ranks' share, then all gather the shares."""
    scatter, gather = [], []
    virtuals = map(stage.virtual, stage.ranks(move.source))
    for leader in dict.fromkeys(map(move.leader, virtuals)):
        members = [stage.actual(member) for member in ax.group(move.group, leader)]
        size = prod(move.source.region(leader).shape)
        flat, shares, seen = Region.all_of((size,)), [], 0
        teams = [list(team) for _, team in groupby(members, packing.worker)]
        for team in teams:
            start, stop = (size * n // len(members) for n in (seen, seen + len(team)))
            share, seen = Region((start,), (stop,), (size,)), seen + len(team)
            if share.size:
                scatter.append(Want(team[:1], share, [Piece(m, share, flat) for m in members]))
                shares.append(Piece(team[0], share, share))
        gather += [Want(team, flat, shares) for team in teams]
    return scatter, gather


def send_wants(layout: Layout, source: Stage, target: Stage) -> Iterator[Want]:
    for ours, theirs in zip(source.ranks(layout), target.ranks(layout), strict=True):
        region = layout.region(source.virtual(ours))
        yield Want([theirs], region, [Piece(ours, region, region)] if region.size else [])
