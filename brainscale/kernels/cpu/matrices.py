"""Products and sums of small matrices that are already in the cache, where BLAS spends its time packing.

Every matrix but `a` has contiguous rows whose length is a multiple of `LANES`.
"""

from brainscale.kernels.cpu.simd import LANES, Matrix, item, kernel, load, splat, store


@kernel
def matmul(a: Matrix, b: Matrix, start: Matrix, out: Matrix) -> None:
    """out = start + a @ b. `start` may be `out`, or one row that serves for all."""
    rows, depth = a.shape
    columns, last, step = out.shape[1], rows - 1, int(len(start) > 1)
    # Four rows by two vectors stay in registers. Rows past the end repeat the last one.
    for j in range(0, columns - LANES, 2 * LANES):
        k = j + LANES
        for p in range(0, rows, 4):
            q, r, s = min(p + 1, last), min(p + 2, last), min(p + 3, last)
            pj = qj = rj = sj = pk = qk = rk = sk = splat(0.0)
            for i in range(depth):
                b_j, b_k = load(b, (i, j)), load(b, (i, k))
                a_p, a_q, a_r, a_s = item(a, (p, i)), item(a, (q, i)), item(a, (r, i)), item(a, (s, i))
                pj, qj, rj, sj = pj + a_p * b_j, qj + a_q * b_j, rj + a_r * b_j, sj + a_s * b_j
                pk, qk, rk, sk = pk + a_p * b_k, qk + a_q * b_k, rk + a_r * b_k, sk + a_s * b_k
            pj, pk = pj + load(start, (p * step, j)), pk + load(start, (p * step, k))
            qj, qk = qj + load(start, (q * step, j)), qk + load(start, (q * step, k))
            rj, rk = rj + load(start, (r * step, j)), rk + load(start, (r * step, k))
            sj, sk = sj + load(start, (s * step, j)), sk + load(start, (s * step, k))
            store(out, (p, j), pj), store(out, (q, j), qj), store(out, (r, j), rj), store(out, (s, j), sj)
            store(out, (p, k), pk), store(out, (q, k), qk), store(out, (r, k), rk), store(out, (s, k), sk)
    if columns % (2 * LANES):
        j = columns - LANES
        for p in range(0, rows, 4):
            q, r, s = min(p + 1, last), min(p + 2, last), min(p + 3, last)
            pj = qj = rj = sj = splat(0.0)
            for i in range(depth):
                b_j = load(b, (i, j))
                pj, qj = pj + item(a, (p, i)) * b_j, qj + item(a, (q, i)) * b_j
                rj, sj = rj + item(a, (r, i)) * b_j, sj + item(a, (s, i)) * b_j
            pj, qj = pj + load(start, (p * step, j)), qj + load(start, (q * step, j))
            rj, sj = rj + load(start, (r * step, j)), sj + load(start, (s * step, j))
            store(out, (p, j), pj), store(out, (q, j), qj), store(out, (r, j), rj), store(out, (s, j), sj)


@kernel
def add(a: Matrix, b: Matrix, out: Matrix) -> None:
    """out = a + b. Either may be `out`, and `b` may be one row that serves for all."""
    step = int(len(b) > 1)
    for i in range(len(out)):
        for c in range(0, out.shape[1], LANES):
            store(out, (i, c), load(a, (i, c)) + load(b, (i * step, c)))


@kernel
def add_rows(rows: Matrix, out: Matrix) -> None:
    """Adds the sum of `rows` to the one row of `out`."""
    for c in range(0, rows.shape[1], LANES):
        total = splat(0.0)
        for i in range(len(rows)):
            total = total + load(rows, (i, c))
        store(out, (0, c), load(out, (0, c)) + total)


@kernel
def clear(out: Matrix) -> None:
    for i in range(len(out)):
        for c in range(0, out.shape[1], LANES):
            store(out, (i, c), splat(0.0))
