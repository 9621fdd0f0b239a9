"""Smaller problems with the same solutions, for linear fits on thousands of samples and features."""

from collections.abc import Callable

import numpy as np
import scipy  # loads a submodule when it is first used

# Below this many features, or beyond this share of them, one eigendecomposition is the quicker way.
_FEWEST_FEATURES, _LARGEST_SHARE = 1024, 0.25
_TOLERANCE = 1e-7
_ROUNDS_PER_CHECK = 16


def sample_coordinates(x: np.ndarray) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
    """The rows of a wide `x` in an orthonormal basis of their span, which is empty if they are all zero.

    The function takes weights on those coordinates to weights on the features.
    """
    gram = (x @ x.T).astype(float)
    # The products are float32, so what is left below this is rounding.
    noise = 1e-5 * gram.diagonal().mean()
    factor, pivots, rank, _ = scipy.linalg.lapack.dpstrf(gram.T, noise, lower=1, overwrite_a=1)
    factor, order = np.tril(factor[:, :rank]), pivots - 1

    def on_features(weights: np.ndarray) -> np.ndarray:
        mixture = np.zeros((len(x), weights.shape[1]), x.dtype)
        mixture[order[:rank]] = scipy.linalg.solve_triangular(factor[:rank], weights, "T", lower=True)
        return (x.T @ mixture).astype(float)

    return factor[np.argsort(order)], on_features


def scatter_axes(rows: np.ndarray, directions: np.ndarray, penalty: float) -> tuple[np.ndarray, np.ndarray]:
    """Variances and axes of S = rowsᵀ rows / n: enough of them to give (S + p)⁻¹ directions for p ≥ penalty.

    All those solutions lie in one Krylov space, which for a few directions is far smaller than the whole.
    """
    count, width = rows.shape
    most = int(_LARGEST_SHARE * width)
    if width >= _FEWEST_FEATURES and 2 * _ROUNDS_PER_CHECK * directions.shape[1] <= most:
        found = _block_lanczos(rows, directions, penalty, most)
        if found is not None:
            return found
    return scipy.linalg.eigh(rows.T @ rows / count, driver="evd")


def _block_lanczos(
    rows: np.ndarray, directions: np.ndarray, penalty: float, most: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """None where the space would need more than `most` dimensions."""
    basis, images = np.empty((2, most, rows.shape[1]))
    block, size, rounds = scipy.linalg.orth(directions, _TOLERANCE).T, 0, 0
    while 0 < len(block) <= most - size:
        image = block @ rows.T @ rows / len(rows)
        basis[size : size + len(block)], images[size : size + len(block)] = block, image
        size, rounds = size + len(block), rounds + 1
        known, rest = basis[:size], image
        for _ in range(2):  # once leaves too much rounding
            rest = rest - rest @ known.T @ known
        _, lengths, block = np.linalg.svd(rest, full_matrices=False)
        block = block[lengths > _TOLERANCE * penalty]
        if rounds % _ROUNDS_PER_CHECK == 0 or not len(block):
            variances, turn = np.linalg.eigh(known @ images[:size].T)
            solution = turn @ (turn.T @ (known @ directions) / (variances + penalty)[:, None])
            error = images[:size].T @ solution + penalty * (known.T @ solution) - directions
            if np.linalg.norm(error) <= _TOLERANCE * np.linalg.norm(directions):
                return variances, known.T @ turn
    return None
