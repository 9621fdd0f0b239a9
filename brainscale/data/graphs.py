"""The graph of a window: each unit's most correlated others."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import scipy
from numba import njit

from brainscale.runtime.jit import compiled

# Each unit's list of its best neighbours so far, for compiled code.


@njit(inline="always")
def insert(values: np.ndarray, indices: np.ndarray, unit: int, value: float, other: int) -> float:
    """Keeps the unit's list sorted, and returns its new floor. Of equals, the lower index stays ahead."""
    place = values.shape[1] - 1
    while place > 0 and values[unit, place - 1] < value:
        values[unit, place], indices[unit, place] = values[unit, place - 1], indices[unit, place - 1]
        place -= 1
    values[unit, place], indices[unit, place] = value, other
    return values[unit, -1]


# Most of each unit's strongest correlations, from a small share of all pairs.
#
# Each unit is compared first with the units nearby, and then with the regions that resemble its own. After
# that come, in turn, its neighbours' neighbours and the units that resemble the same pivots, which are units
# drawn at random. Most of this is done for small groups, as matrix products. A sample of units, searched
# exactly, says when the graph is good enough, and which of those ways do not suit the recording.

# The share of the exact graph's summed correlation that is promised.
QUALITY = 0.98
_SAMPLE = 512
_TILE, _NEARBY, _SIMILAR_TILES = 64, 448, 5
_UNITS_PER_PIVOT, _PIVOTS_PER_UNIT = 256, 3
_CANDIDATES = 1024
# A unit tries this many of its neighbours' neighbours in a round, each at the cost of 12 pairs in a product.
_SECOND_NEIGHBOURS, _PAIRS_PER_SINGLE = 48, 12
# Comparing this share of units² pairs takes about two thirds of the exact search's time.
_MOST_PAIRS = 0.16
# A round is made of parts, which each reach all over the brain, in stretches of tiles that share the cache.
_PARTS, _STRETCH = 8, 32
# Each of the first two is given up if it is on course to find less than this share of what is missing.
_OPTIONAL_ROUNDS, _LEAST_GAIN = 2, 0.1
_CANDIDATE_BLOCK, _CANDIDATE_RUN = 1024, 32

Rounds = Iterator[Iterable[Callable[[], None]]]
Groups = Iterable[tuple[np.ndarray, np.ndarray]]


def approximate_neighbours(scaled: np.ndarray, k: int, positions: np.ndarray | None) -> np.ndarray | None:
    """For rows of mean 0 and length 1. Returns None where the exact search is the quicker way."""
    count, rng = len(scaled), np.random.default_rng(0)
    if count * _MOST_PAIRS < 4 * max(_CANDIDATES, 8 * k):
        return None
    if positions is None or not np.isfinite(positions).all():
        positions = np.arange(count, dtype=float)[:, None]  # files keep near units near each other
    sample = rng.choice(count, _SAMPLE, replace=False)
    exact = _exact_sums(scaled, sample, k)
    tiles = _tiles(np.ascontiguousarray(positions.T), np.arange(count))
    centres = np.array([positions[tile].mean(0) for tile in tiles])
    nearby = scipy.spatial.KDTree(positions, balanced_tree=False).query(centres, max(_NEARBY, 2 * k))[1]
    graph = _Graph(scaled, k, zip(tiles, nearby, strict=True))
    work = _improve(graph, _rounds(graph, scaled, tiles, nearby, rng), float(exact.mean()))
    while not _is_good_enough(graph.values[sample].sum(1), exact):
        if graph.pairs > _MOST_PAIRS * count**2:
            return None
        next(work)
    return graph.indices


def _improve(graph: "_Graph", rounds: Rounds, goal: float) -> Iterator[None]:
    """Does a part of a round at a time. `goal` is a unit's mean summed correlation in the exact graph."""
    for number, parts in enumerate(rounds):
        for part in parts:
            before = graph.mean_sum()
            part()
            yield
            projected = _PARTS * (graph.mean_sum() - before)
            if number < _OPTIONAL_ROUNDS and projected < _LEAST_GAIN * (goal - before):
                break


def _rounds(
    graph: "_Graph", scaled: np.ndarray, tiles: list[np.ndarray], nearby: np.ndarray, rng: np.random.Generator
) -> Rounds:
    """Similar tiles, and then neighbours' neighbours and pivots in turn."""
    part_of = np.arange(len(tiles)) // min(_STRETCH, max(1, len(tiles) // _PARTS**2)) % _PARTS
    parts = [np.flatnonzero(part_of == part) for part in range(_PARTS)]
    similar = _similar_tiles(scaled, tiles, nearby)
    yield (partial(graph.compare, similar(part)) for part in parts)
    while True:
        yield (partial(graph.follow, [tiles[number] for number in part], nearby[part]) for part in parts)
        groups = list(_around_pivots(scaled, rng))
        yield (partial(graph.compare, groups[part::_PARTS]) for part in range(_PARTS))


def _exact_sums(scaled: np.ndarray, sample: np.ndarray, k: int) -> np.ndarray:
    # One more, since each unit finds itself.
    values = np.full((len(sample), k + 1), -np.inf, np.float32)
    indices, rows = np.zeros(values.shape, np.int32), scaled[sample]
    for start in range(0, len(scaled), _CANDIDATE_BLOCK):
        _offer_to_rows(rows @ scaled[start : start + _CANDIDATE_BLOCK].T, values, indices)
    return values[:, 1:].sum(1)


def _is_good_enough(found: np.ndarray, exact: np.ndarray) -> bool:
    """By three standard errors of the sample."""
    margins = found - QUALITY * exact
    return bool(margins.mean() > 3 * margins.std() / len(margins) ** 0.5)


def _tiles(coordinates: np.ndarray, units: np.ndarray) -> list[np.ndarray]:
    """Compact groups, from halving along the longest axis. `coordinates` is axes × units."""
    if len(units) <= _TILE:
        return [units]
    own = coordinates.take(units, axis=1)
    order = np.argsort(own[np.ptp(own, axis=1).argmax()], kind="stable")
    middle = _TILE * (-(-len(units) // _TILE) // 2)
    return _tiles(coordinates, units[order[:middle]]) + _tiles(coordinates, units[order[middle:]])


def _similar_tiles(
    scaled: np.ndarray, tiles: list[np.ndarray], nearby: np.ndarray
) -> Callable[[np.ndarray], Groups]:
    """For the tiles of some numbers. Distant partners are mostly whole regions, and so show in the means."""
    means = np.array([scaled[tile].sum(0) for tile in tiles])
    means -= means.mean(0)  # a global signal tells no regions apart
    means /= np.linalg.norm(means, axis=1, keepdims=True).clip(min=1e-12)
    tile_of = np.empty(len(scaled), np.int64)
    tile_of[np.concatenate(tiles)] = np.repeat(np.arange(len(tiles)), list(map(len, tiles)))

    def groups(numbers: np.ndarray) -> Groups:
        for block in np.array_split(numbers, 1 + len(numbers) // _TILE):
            for number, similarity in zip(block, means[block] @ means.T, strict=True):
                similarity[tile_of[nearby[number]]] = -np.inf
                best = np.argpartition(similarity, -_SIMILAR_TILES)[-_SIMILAR_TILES:]
                yield tiles[number], np.concatenate([tiles[other] for other in np.sort(best)])

    return groups


def _around_pivots(scaled: np.ndarray, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each unit joins the pivot that it resembles most, and is a candidate for the next best too."""
    pivots = scaled[rng.choice(len(scaled), len(scaled) // _UNITS_PER_PIVOT, replace=False)]
    best = np.empty((len(scaled), _PIVOTS_PER_UNIT), np.int64)
    for start in range(0, len(scaled), _CANDIDATE_BLOCK):
        correlations = scaled[start : start + _CANDIDATE_BLOCK] @ pivots.T
        for rank in range(_PIVOTS_PER_UNIT):
            best[start : start + _CANDIDATE_BLOCK, rank] = chosen = correlations.argmax(1)
            correlations[np.arange(len(chosen)), chosen] = -np.inf
    order = np.argsort(best.ravel(), kind="stable")
    for entries in np.split(order, np.cumsum(np.bincount(best.ravel()))[:-1]):
        # A pivot that many resemble is split at random.
        for part in np.array_split(rng.permutation(entries), 1 + len(entries) // (2 * _CANDIDATES)):
            yield part[part % _PIVOTS_PER_UNIT == 0] // _PIVOTS_PER_UNIT, part // _PIVOTS_PER_UNIT


class _Graph:
    """Each unit's best neighbours so far, by falling correlation."""

    def __init__(self, scaled: np.ndarray, k: int, first: Groups) -> None:
        """Each unit is a member of one of the `first` groups, which has more than k candidates."""
        self._scaled, self.pairs = scaled, 0
        self.values = np.empty((len(scaled), k), np.float32)
        self.indices = np.empty((len(scaled), k), np.int32)
        for members, candidates in first:
            block = self._correlations(members, candidates)
            # Most of a first list would be inserted only to be pushed out again, so its floor is found first.
            floors = np.partition(block, -k - 1, axis=1)[:, -k - 1]
            _begin(block, members, candidates, floors, self.values, self.indices)
        self._floors = self.values[:, -1].copy()

    def mean_sum(self) -> float:
        return float(self.values.sum()) / len(self.values)

    def _correlations(self, members: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        self.pairs += len(members) * len(candidates)
        return self._scaled.take(members, axis=0) @ self._scaled.take(candidates, axis=0).T

    def compare(self, groups: Groups) -> None:
        for members, candidates in groups:
            block = self._correlations(members, candidates)
            _offer_candidates(block, members, candidates, self.values, self.indices, self._floors)

    def follow(self, tiles: list[np.ndarray], nearby: np.ndarray) -> None:
        """Compares units with their neighbours' neighbours, but for those nearby, which they have met."""
        met = np.full(len(self._scaled), -1, np.int32)
        for members, near in zip(tiles, nearby, strict=True):
            tried = _follow(self._scaled, members, near, met, self.values, self.indices, self._floors)
            self.pairs += _PAIRS_PER_SINGLE * tried


@compiled(fastmath={"reassoc", "contract"})
def _follow(
    scaled: np.ndarray,
    members: np.ndarray,
    near: np.ndarray,
    met: np.ndarray,
    values: np.ndarray,
    indices: np.ndarray,
    floors: np.ndarray,
) -> int:
    """Returns the number of pairs that it tried. `met` holds the last unit that each was a candidate for."""
    everyone, tried = len(scaled), 0
    chosen = np.empty(_SECOND_NEIGHBOURS + indices.shape[1] + 3, np.int32)
    products = np.empty(len(chosen), np.float32)
    met[near] = everyone
    for unit in members:
        for known in indices[unit]:
            met[known] = everyone if met[known] == everyone else unit
        count = 0
        for first in indices[unit]:
            for other in indices[first]:
                if met[other] != everyone and met[other] != unit and other != unit:
                    met[other], chosen[count] = unit, other
                    count += 1
            if count >= _SECOND_NEIGHBOURS:
                break
        # Four at a time, since the time goes in waiting for their rows from memory.
        chosen[count : count + 3] = unit
        for at in range(0, count, 4):
            own, a, b = scaled[unit], scaled[chosen[at]], scaled[chosen[at + 1]]
            c, d = scaled[chosen[at + 2]], scaled[chosen[at + 3]]
            sums: Any = np.float32(0), np.float32(0), np.float32(0), np.float32(0)
            for t in range(len(own)):
                x = own[t]
                sums = sums[0] + x * a[t], sums[1] + x * b[t], sums[2] + x * c[t], sums[3] + x * d[t]
            for i in range(4):
                products[at + i] = sums[i]
        for at in range(count):
            other, value = chosen[at], products[at]
            if value > floors[unit]:
                floors[unit] = insert(values, indices, unit, value, other)
            if value > floors[other]:
                floors[other] = _insert_new(values, indices, other, value, unit)
        tried += count
    met[near] = -1
    return tried


@compiled()
def _begin(
    block: np.ndarray,
    members: np.ndarray,
    candidates: np.ndarray,
    floors: np.ndarray,
    values: np.ndarray,
    indices: np.ndarray,
) -> None:
    """Fills the members' lists from the values that reach their floors, of which there are more than k."""
    k = values.shape[1]
    columns, passed = np.empty(len(candidates), np.int64), np.empty(len(candidates), np.float32)
    for row, unit in enumerate(members):
        # No branch here depends on the values, since the CPU would guess half of them wrongly.
        count = 0
        for column in range(len(candidates)):
            columns[count], passed[count] = column, block[row, column]
            count += (block[row, column] >= floors[row]) & (candidates[column] != unit)
        for i in range(count):
            place = 0
            for j in range(count):
                place += (passed[j] > passed[i]) | ((passed[j] == passed[i]) & (j < i))
            if place < k:
                values[unit, place], indices[unit, place] = passed[i], candidates[columns[i]]


@compiled()
def _offer_to_rows(block: np.ndarray, values: np.ndarray, indices: np.ndarray) -> None:
    for row in range(len(block)):
        for start in range(0, block.shape[1], _CANDIDATE_RUN):
            run, floor, passes = block[row, start : start + _CANDIDATE_RUN], values[row, -1], False
            for i in range(len(run)):
                passes |= run[i] > floor
            for i in range(len(run) if passes else 0):
                if run[i] > floor:
                    floor = insert(values, indices, row, run[i], 0)


@compiled()
def _offer_candidates(
    block: np.ndarray,
    members: np.ndarray,
    candidates: np.ndarray,
    values: np.ndarray,
    indices: np.ndarray,
    floors: np.ndarray,
) -> None:
    """Offers each pair to both its units. Few values pass a floor, so whole runs are tested at once."""
    their_floors = floors[candidates]
    for row, unit in enumerate(members):
        for start in range(0, len(candidates), _CANDIDATE_RUN):
            run, theirs = block[row, start : start + _CANDIDATE_RUN], their_floors[start:]
            floor, passes = floors[unit], False
            for i in range(len(run)):
                passes |= (run[i] > floor) | (run[i] > theirs[i])
            for i in range(len(run) if passes else 0):
                value, other = run[i], candidates[start + i]
                if value > floors[unit] and other != unit:
                    floors[unit] = _insert_new(values, indices, unit, value, other)
                if value > theirs[i] and value > floors[other] and other != unit:
                    floors[other] = theirs[i] = _insert_new(values, indices, other, value, unit)


@njit(inline="always")
def _insert_new(values: np.ndarray, indices: np.ndarray, unit: int, value: float, other: int) -> float:
    is_known = False
    for place in range(indices.shape[1]):
        is_known |= indices[unit, place] == other
    return values[unit, -1] if is_known else insert(values, indices, unit, value, other)


# Each unit's most correlated others, found exactly and block by block, or approximately.

# A block of correlations is this many units square, which fits the CPU's cache.
_BLOCK = 1024
_RUN = 64
_DEVICE_BLOCK_VALUES = 2**28


def nearest_neighbours(
    signal: np.ndarray,
    k: int,
    device: str | None = None,
    *,
    exact: bool = True,
    positions: np.ndarray | None = None,
) -> np.ndarray:
    """Units × k indices by falling Pearson correlation, and -1 where there is none.

    A unit that is constant in `signal` (units × time) has no edges, in or out. `device` is torch's.
    The units' `positions` (units × 3) speed up the search that is not `exact`.
    """
    neighbours = np.full((len(signal), k), -1, np.int32)
    live = np.flatnonzero((signal != signal[:, :1]).any(1))
    if (k := min(k, len(live) - 1)) > 0:
        scaled = np.empty((len(live), signal.shape[1]), np.float32)
        for start in range(0, len(live), _BLOCK):
            block = signal[live[start : start + _BLOCK]].astype(float)
            block -= block.mean(1, keepdims=True)
            scaled[start : start + _BLOCK] = block / np.linalg.norm(block, axis=1, keepdims=True)
        found = None
        if not exact:
            found = approximate_neighbours(scaled, k, None if positions is None else positions[live])
        if found is None:
            found = _on_device(scaled, k, device) if device else _on_cpu(scaled, k)
        neighbours[live, :k] = live[found]
    return neighbours


def _on_device(scaled: np.ndarray, k: int, device: str) -> np.ndarray:
    import torch

    units, rows, found = torch.from_numpy(scaled).to(device), max(1, _DEVICE_BLOCK_VALUES // len(scaled)), []
    for start in range(0, len(units), rows):
        correlations = units[start : start + rows] @ units.T
        correlations.diagonal(start).fill_(-torch.inf)
        found.append(correlations.topk(k).indices.cpu())
    return torch.cat(found).numpy()


def _on_cpu(scaled: np.ndarray, k: int) -> np.ndarray:
    """Correlation is symmetric, so each block above the diagonal serves its rows and its columns."""
    values, indices = np.full((len(scaled), k), -np.inf, np.float32), np.zeros((len(scaled), k), np.int32)
    floors, buffer = values[:, -1].copy(), np.empty(min(_BLOCK, len(scaled)) ** 2, np.float32)
    for top in range(0, len(scaled), _BLOCK):
        for left in range(top, len(scaled), _BLOCK):
            rows, columns = scaled[top : top + _BLOCK], scaled[left : left + _BLOCK]
            block = buffer[: len(rows) * len(columns)].reshape(len(rows), -1)
            _offer(np.matmul(rows, columns.T, out=block), top, left, values, indices, floors)
    return indices


@compiled()
def _offer(
    block: np.ndarray, top: int, left: int, values: np.ndarray, indices: np.ndarray, floors: np.ndarray
) -> None:
    """`floors` holds each unit's kth best so far. Few values pass it, so whole runs are tested at once."""
    for row in range(len(block)):
        unit = top + row
        for start in range(row + 1 if top == left else 0, block.shape[1], _RUN):
            run = block[row, start : start + _RUN]
            theirs, floor, passes = floors[left + start :], floors[unit], False
            for i in range(len(run)):
                passes |= (run[i] > floor) | (run[i] > theirs[i])
            for i in range(len(run) if passes else 0):
                if run[i] > floors[unit]:
                    floors[unit] = insert(values, indices, unit, run[i], left + start + i)
                if run[i] > theirs[i]:
                    theirs[i] = insert(values, indices, left + start + i, run[i], unit)
