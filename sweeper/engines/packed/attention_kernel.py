"""Attention over a packed row as one Triton kernel, and one more for its gradient.

Sequences here are a few dozen tokens long, and share their beginnings. torch's kernels would have
them copied out of the row and padded, in shapes that change with each batch. These read the row
in place, by a plan that is data, so a CUDA graph can hold them.
"""

# mypy: allow-untyped-decorators

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from sweeper.core.problem import Ids
from sweeper.engines.packed.packing import Packing

WIDEST_HEAD_BYTES = 512  # so that a tile's operands fit the shared memory of any card
_TILE = 32  # queries, and keys, at a time
_NO_WINDOW = 1 << 30


def plan_tiles(packing: Packing, prefix_slots: Ids) -> Ids:
    """What the kernels are to do, as one array. `prefix_slots` are the prefixes' places in the cache.

    A tile is some queries of one sequence, and each token of the row is a query in just one. The
    array holds the counts of tiles and of requests; for each tile, where its sequence's path begins
    and the positions of its first query and past its last; each request's first tile; the paths.
    """
    lengths, known = packing.lengths, packing.known_lengths
    counts = -((known - lengths) // _TILE)
    tile_starts = np.concatenate([[0], np.cumsum(counts)])
    sequences = np.repeat(np.arange(len(counts)), counts)
    firsts = known[sequences] + _TILE * (np.arange(len(sequences)) - tile_starts[sequences])
    bounds = tile_starts[np.concatenate([[0], packing.request_ends])]
    header = [len(sequences), len(packing.request_ends)]
    path_starts = len(header) + 3 * len(sequences) + len(bounds) + packing.starts[sequences]
    tiles = np.column_stack([path_starts, firsts, np.minimum(firsts + _TILE, lengths[sequences])])
    paths, is_cached = packing.paths.copy(), packing.paths < 0
    paths[is_cached] = ~prefix_slots[~paths[is_cached]]
    return np.concatenate([header, tiles.ravel(), bounds, paths])


def attend(
    rows: tuple[Tensor, Tensor, Tensor],
    cached: tuple[Tensor, Tensor],
    plan: Tensor,
    scale: float,
    window: int | None,
    cap: float | None,
) -> Tensor:
    """`rows` are the queries, keys and values, each [tokens, heads, head size], as the result is."""
    query, key, value = (part if part.stride(2) == 1 else part.contiguous() for part in rows)
    heads, size = query.shape[1:]
    width = max(16, triton.next_power_of_2(size))
    settings = {
        "scale": scale,
        "WINDOW": window or _NO_WINDOW,
        "CAP": float(cap or 0),
        "HEADS": heads,
        "KEY_HEADS": key.shape[1],
        "SIZE": size,
        "WIDTH": width,
        "TILE": _TILE,
        "num_warps": 2 if width * query.itemsize <= 128 else 4,
        "num_stages": 1,
    }
    output: Tensor = _TiledAttention.apply(query, key, value, *cached, plan, settings)
    return output


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *arguments: Any) -> Tensor:
        *inputs, context.settings = arguments
        query: Tensor = inputs[0]
        output = query.new_empty(query.shape)
        totals = query.new_empty(query.shape[:2], dtype=torch.float32)
        _launch(_forward, [*inputs, output, totals], context.settings)
        context.save_for_backward(*inputs, output, totals)
        return output

    @staticmethod
    def backward(context: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, *_ = saved = context.saved_tensors
        d_query = query.new_empty(query.shape)
        # Each query head adds into its own copy, so the sums have one order in every run.
        d_shared = query.new_zeros((2, *query.shape), dtype=torch.float32)
        _launch(_backward, [*saved, d_output.contiguous(), d_query, *d_shared], context.settings)
        if key.shape != query.shape:
            d_shared = d_shared.unflatten(2, (key.shape[1], -1)).sum(3)
        return d_query, *d_shared.to(key.dtype), None, None, None, None


def _launch(kernel: Any, tensors: list[Tensor], settings: dict[str, Any]) -> None:
    """The grid depends on the row's length alone. Each program takes every so-manieth tile."""
    query = tensors[0]
    strides = [stride for part in tensors[:3] for stride in part.stride()[:2]]
    with torch.cuda.device_of(query):
        kernel[query.shape[1], triton.cdiv(len(query), _TILE // 2)](*tensors, *strides, **settings)


@triton.jit
def _read_tile(plan: tl.tensor, tile: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Its path, its first position and its end, and its queries' positions and places in the row."""
    record = plan + 2 + 3 * tile
    path = plan + tl.load(record)
    first, end = tl.load(record + 1).to(tl.int32), tl.load(record + 2).to(tl.int32)
    positions = first + tl.arange(0, TILE)
    return path, first, end, positions, tl.load(path + positions, positions < end, 0)


@triton.jit
def _read_rows(
    head: tl.tensor,
    stride: tl.tensor,
    places: tl.tensor,
    wanted: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    columns = tl.arange(0, WIDTH)[None, :]
    return tl.load(head + places[:, None] * stride + columns, wanted[:, None] & (columns < SIZE), 0)


@triton.jit
def _read_keys(
    head: tl.tensor,
    stride: tl.tensor,
    cached_head: tl.tensor,
    cached_stride: tl.tensor,
    places: tl.tensor,
    wanted: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Keys or values, each from the row or from the cache."""
    in_row = _read_rows(head, stride, places, wanted & (places >= 0), SIZE, WIDTH)
    cached = _read_rows(cached_head, cached_stride, -1 - places, wanted & (places < 0), SIZE, WIDTH)
    return tl.where((places >= 0)[:, None], in_row, cached)


@triton.jit
def _multiply(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.dot(left.to(right.dtype), right, input_precision="ieee")


@triton.jit
def _score(
    queries: tl.tensor,
    keys: tl.tensor,
    behind: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    CAP: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The scores, which are -inf for a key that is out of sight, and their slopes."""
    scores, slopes = _multiply(queries, tl.trans(keys)) * scale, scale
    if CAP > 0:
        tanh = 2 * tl.sigmoid(2 * scores / CAP) - 1
        scores, slopes = CAP * tanh, scale * (1 - tanh * tanh)
    return tl.where((behind >= 0) & (behind < WINDOW), scores, -float("inf")), slopes


# fmt: off
@triton.jit
def _forward(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, cached_key: tl.tensor,
    cached_value: tl.tensor, plan: tl.tensor, output: tl.tensor, totals: tl.tensor,
    query_row: tl.tensor, query_head: tl.tensor, key_row: tl.tensor, key_head: tl.tensor,
    value_row: tl.tensor, value_head: tl.tensor, scale: tl.tensor, WINDOW: tl.constexpr,
    CAP: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr,
    WIDTH: tl.constexpr, TILE: tl.constexpr,
) -> None:
    """Softmax a tile of keys at a time. `totals` gets the logarithms of its denominators."""
    head, columns = tl.program_id(0), tl.arange(0, WIDTH)[None, :]
    shared, cached_row = head // (HEADS // KEY_HEADS), KEY_HEADS * SIZE
    query, key, value = query + head * query_head, key + shared * key_head, value + shared * value_head
    cached_key, cached_value = cached_key + shared * SIZE, cached_value + shared * SIZE
    for tile in range(tl.program_id(1), tl.load(plan).to(tl.int32), tl.num_programs(1)):
        path, first, end, positions, rows = _read_tile(plan, tile, TILE)
        queries = _read_rows(query, query_row, rows, positions < end, SIZE, WIDTH)
        peak = tl.full([TILE], -float("inf"), tl.float32)
        total, mixed = tl.zeros([TILE], tl.float32), tl.zeros([TILE, WIDTH], tl.float32)
        for start in range(tl.maximum(first - WINDOW + 1, 0), end, TILE):
            seen = start + tl.arange(0, TILE)
            places = tl.load(path + seen, seen < end, 0)
            keys = _read_keys(key, key_row, cached_key, cached_row, places, seen < end, SIZE, WIDTH)
            values = _read_keys(value, value_row, cached_value, cached_row, places, seen < end, SIZE, WIDTH)
            scores, _slopes = _score(queries, keys, positions[:, None] - seen[None, :], scale, WINDOW, CAP)
            higher = tl.maximum(peak, tl.max(scores, 1))
            weights, fading = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
            total = total * fading + tl.sum(weights, 1)
            mixed = mixed * fading[:, None] + _multiply(weights, values)
            peak = higher
        entries, is_entry = rows * HEADS + head, (positions < end)[:, None] & (columns < SIZE)
        tl.store(output + entries[:, None] * SIZE + columns, mixed / total[:, None], is_entry)
        tl.store(totals + entries, peak + tl.log(total), positions < end)


@triton.jit
def _backward(
    query: tl.tensor, key: tl.tensor, value: tl.tensor, cached_key: tl.tensor,
    cached_value: tl.tensor, plan: tl.tensor, output: tl.tensor, totals: tl.tensor,
    d_output: tl.tensor, d_query: tl.tensor, d_key: tl.tensor, d_value: tl.tensor,
    query_row: tl.tensor, query_head: tl.tensor, key_row: tl.tensor, key_head: tl.tensor,
    value_row: tl.tensor, value_head: tl.tensor, scale: tl.tensor, WINDOW: tl.constexpr,
    CAP: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, SIZE: tl.constexpr,
    WIDTH: tl.constexpr, TILE: tl.constexpr,
) -> None:
    """One program has all of a request's tiles for a head, since they add to the same keys."""
    head, columns = tl.program_id(0), tl.arange(0, WIDTH)[None, :]
    shared, cached_row = head // (HEADS // KEY_HEADS), KEY_HEADS * SIZE
    query, key, value = query + head * query_head, key + shared * key_head, value + shared * value_head
    cached_key, cached_value = cached_key + shared * SIZE, cached_value + shared * SIZE
    bounds = plan + 2 + 3 * tl.load(plan)
    for request in range(tl.program_id(1), tl.load(plan + 1).to(tl.int32), tl.num_programs(1)):
        for tile in range(tl.load(bounds + request).to(tl.int32), tl.load(bounds + request + 1).to(tl.int32)):
            path, first, end, positions, rows = _read_tile(plan, tile, TILE)
            entries = rows * HEADS + head
            queries = _read_rows(query, query_row, rows, positions < end, SIZE, WIDTH)
            outputs = _read_rows(output, SIZE, entries, positions < end, SIZE, WIDTH)
            d_outputs = _read_rows(d_output, SIZE, entries, positions < end, SIZE, WIDTH)
            total = tl.load(totals + entries, positions < end, float("inf"))
            mean = tl.sum(outputs.to(tl.float32) * d_outputs.to(tl.float32), 1)
            d_queries = tl.zeros([TILE, WIDTH], tl.float32)
            for start in range(tl.maximum(first - WINDOW + 1, 0), end, TILE):
                seen = start + tl.arange(0, TILE)
                places = tl.load(path + seen, seen < end, -1)
                is_key = seen < end
                keys = _read_keys(key, key_row, cached_key, cached_row, places, is_key, SIZE, WIDTH)
                values = _read_keys(value, value_row, cached_value, cached_row, places, is_key, SIZE, WIDTH)
                scores, slopes = _score(queries, keys, positions[:, None] - seen[None, :], scale, WINDOW, CAP)
                weights = tl.exp(scores - total[:, None])
                d_scores = weights * (_multiply(d_outputs, tl.trans(values)) - mean[:, None]) * slopes
                d_queries += _multiply(d_scores, keys)
                offsets = (places * HEADS + head)[:, None] * SIZE + columns
                in_row = (places >= 0)[:, None] & (columns < SIZE)
                tl.atomic_add(d_key + offsets, _multiply(tl.trans(d_scores), queries), in_row, "relaxed")
                tl.atomic_add(d_value + offsets, _multiply(tl.trans(weights), d_outputs), in_row, "relaxed")
            is_entry = (positions < end)[:, None] & (columns < SIZE)
            tl.store(d_query + entries[:, None] * SIZE + columns, d_queries, is_entry)
# fmt: on
