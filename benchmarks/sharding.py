"""Sharding at whole-brain and cohort size, on simulated data.

Usage: python -m benchmarks.sharding [clean] [graph] [approximate] [cohort] [open] [trials]   (all by default)
"""

import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

VOLUMES, NEIGHBOURS, BLOCK = 200, 30, 1024


def measured(work, *arguments):
    """`work`'s result and peak resident MiB, in a fresh process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak, work, *arguments).result()


def _with_peak(work, *arguments):
    result = work(*arguments)
    (line,) = (
        line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM")
    )
    return result, int(line.split()[1]) / 1024


def simulate(folder):
    """Smooth noise, so that near voxels correlate as they do in real data."""
    import nibabel as nib
    from nilearn.datasets import load_mni152_brain_mask
    from scipy.ndimage import gaussian_filter

    mask, rng = load_mni152_brain_mask(resolution=2), np.random.default_rng(0)
    inside, values = mask.get_fdata() > 0, np.zeros((*mask.shape, VOLUMES), np.float32, order="F")
    for volume in range(VOLUMES):
        values[..., volume] = inside * (
            10_000 + volume + 500 * gaussian_filter(rng.standard_normal(mask.shape), 1)
        )
    nib.save(mask, folder / "mask.nii.gz")
    nib.save(nib.Nifti1Image(values, mask.affine), folder / "sub-1_bold.nii.gz")


def clean_by_us(folder):
    import brainscale.recordings.formats.volumes  # noqa: F401  (imports are not timed, on either side)
    from tests.support.cohorts import plan

    start = time.perf_counter()
    source = {"root": str(folder), "recordings": "sub-1_bold.nii.gz"}
    planned = plan({"store": f"{folder}/store", "source": source, "units": {"mask": "mask.nii.gz"}})
    signal = planned.entries[0].recording.read(planned.spec, planned.units)
    seconds = time.perf_counter() - start
    np.save(folder / "ours.npy", signal)
    return seconds


def clean_by_nilearn(folder):
    from nilearn.maskers import NiftiMasker

    start = time.perf_counter()
    masker = NiftiMasker(folder / "mask.nii.gz", detrend=True, standardize="zscore_sample")
    signal = masker.fit_transform(folder / "sub-1_bold.nii.gz")
    seconds = time.perf_counter() - start
    np.save(folder / "nilearn.npy", signal)
    return seconds


def clean(folder):
    (theirs, their_peak), (ours, our_peak) = measured(clean_by_nilearn, folder), measured(clean_by_us, folder)
    signal = np.load(folder / "ours.npy")
    difference = np.abs(signal - np.load(folder / "nilearn.npy").T).max()
    print(f"Read and clean {signal.shape}: nilearn {theirs:.1f} s and {their_peak:.0f} MiB,")
    print(
        f"  ours {ours:.1f} s and {our_peak:.0f} MiB: {theirs / ours:.1f} times as fast, "
        f"in {our_peak / their_peak:.3f}"
    )
    print(f"  of the memory. The largest difference is {difference:.1e}, in {signal.dtype}.")


def our_graph(folder):
    from brainscale.data.graphs import nearest_neighbours

    signal = np.load(folder / "ours.npy")
    nearest_neighbours(signal[:50], NEIGHBOURS)  # compiles
    start = time.perf_counter()
    np.save(folder / "graph.npy", nearest_neighbours(signal, NEIGHBOURS))
    return time.perf_counter() - start


def bare_product(folder):
    """Every block of the units × units product costs the same, so a tenth of them is timed."""
    signal, out = np.load(folder / "ours.npy").astype(np.float32), np.empty((BLOCK, BLOCK), np.float32)
    blocks = [signal[start : start + BLOCK] for start in range(0, len(signal) - BLOCK, BLOCK)]
    start = time.perf_counter()
    for rows in blocks[::10]:
        for columns in blocks:
            np.matmul(rows, columns.T, out=out)
    return (time.perf_counter() - start) * len(signal) ** 2 / (len(blocks[::10]) * len(blocks) * BLOCK**2)


def graph(folder):
    if not (folder / "ours.npy").exists():
        measured(clean_by_us, folder)
    (bare, _), (ours, peak) = measured(bare_product, folder), measured(our_graph, folder)
    signal, found = np.load(folder / "ours.npy").astype(float), np.load(folder / "graph.npy")
    signal -= signal.mean(1, keepdims=True)
    signal /= np.linalg.norm(signal, axis=1, keepdims=True)
    for unit in range(0, len(signal), 5000):
        exact = signal @ signal[unit]
        np.testing.assert_allclose(exact[found[unit]], np.sort(exact)[-2 : -NEIGHBOURS - 2 : -1], atol=1e-6)
    print(
        f"Graph: bare product {bare:.0f} s, ours {ours:.0f} s and {peak:.0f} MiB: "
        f"{ours / bare:.2f} of its time."
    )


def whole_brain_runs(inside):
    """By name: smooth noise and white noise, with partners at a distance in three ways."""
    from scipy.ndimage import gaussian_filter

    rng = np.random.default_rng(0)

    def fields(count, sigma):
        """Voxels × count, and the same from the other hemisphere."""
        made = [gaussian_filter(rng.standard_normal(inside.shape, np.float32), sigma) for _ in range(count)]
        own, mirrored = (np.stack([field[::step][inside] for field in made], 1) for step in (1, -1))
        return own / own.std(), mirrored / own.std()

    smooth, mirrored = fields(VOLUMES, 1)
    noise = 0.5 * rng.standard_normal(smooth.shape, np.float32)
    networks = np.maximum(fields(20, 3)[0] - 1, 0) @ rng.standard_normal((20, VOLUMES), np.float32)
    courses = rng.standard_normal((2000, VOLUMES), np.float32)
    return {
        "20 broad networks": smooth + 0.5 * mirrored + networks + noise,
        "the other hemisphere": smooth + 0.7 * mirrored + 0.4 * networks + noise,
        "2,000 scattered groups": smooth + courses[rng.integers(len(courses), size=len(smooth))] + noise,
    }


def summed_correlations(signal, graph, rows):
    """Over these rows: of the graph, and of the exact graph."""
    scaled = signal - signal.mean(1, keepdims=True)
    scaled /= np.linalg.norm(scaled, axis=1, keepdims=True)
    exact = 0.0
    for units in np.array_split(rows, len(rows) // 100):
        correlations = np.partition(scaled[units] @ scaled.T, -NEIGHBOURS - 1, axis=1)
        exact += correlations[:, -NEIGHBOURS - 1 :].sum(dtype=float) - len(units)  # each finds itself
    return np.einsum("ut,ukt->", scaled[rows], scaled[graph[rows]], dtype=float), exact


def approximate(folder):
    """The exact search takes as long on any data, so it is timed once."""
    from nilearn.datasets import load_mni152_brain_mask

    from brainscale.data.graphs import nearest_neighbours

    def timed(signal, exact):
        nearest_neighbours(signal[:28_000, :16], NEIGHBOURS, exact=exact)  # compiles
        start = time.process_time()
        graph = nearest_neighbours(signal, NEIGHBOURS, exact=exact, positions=np.argwhere(inside) * 2.0)
        return graph, time.process_time() - start

    inside = load_mni152_brain_mask(resolution=2).get_fdata() > 0
    runs = whole_brain_runs(inside)
    exact_seconds = timed(next(iter(runs.values())), exact=True)[1]
    print(f"The exact graph of {inside.sum():,} voxels takes {exact_seconds:.0f} CPU s.")
    rows = np.random.default_rng(1).choice(inside.sum(), 2000, replace=False)
    for name, signal in runs.items():
        graph, seconds = timed(signal, exact=False)
        found, exact = summed_correlations(signal, graph, rows)
        print(
            f"  With {name}, the approximate one takes {seconds:.1f} s: {exact_seconds / seconds:.1f} times "
            f"as fast, with {found / exact:.4f} of its sum over {len(rows):,} voxels."
        )


def shard_cohort(folder, recordings):
    from brainscale.data import writer
    from brainscale.runtime.ray_runtime import RayRuntime
    from tests.support.cohorts import plan, series_cohort

    writer._FEW_RECORDINGS = 0  # so that both sizes go to Ray
    spec = series_cohort(folder, recordings, units=1000)
    for number, path in enumerate(sorted(folder.glob("raw/*.npy"))):
        np.save(path, np.random.default_rng(number).standard_normal((VOLUMES, 1000), np.float32))
    with RayRuntime() as runtime:
        runtime.start()
        writer.write_store(plan(spec, store=f"{folder}/warm", source={"recordings": "sub-0?.npy"}), runtime)
        start = time.perf_counter()
        writer.write_store(plan(spec, windows={"length": 50}, graph={"neighbours": NEIGHBOURS}), runtime)
        return time.perf_counter() - start


def cohort(folder):
    (few, few_peak), (many, many_peak) = (measured(shard_cohort, folder / str(n), n) for n in (60, 600))
    print(f"60 recordings take {few:.1f} s and 600 take {many:.1f} s, {many / few:.1f} times as long.")
    print(f"  The driver peaks at {few_peak:.0f} and {many_peak:.0f} MiB.")


def publish_million(folder):
    """Real tables for a million samples. Opening reads no tar, so those are empty."""
    from brainscale.data.writer import publish
    from brainscale.runtime import storage
    from tests.support.cohorts import plan, series_cohort

    spec = series_cohort(folder, 1000, units=6)
    for path in folder.glob("raw/*.npy"):
        np.save(path, np.zeros((1001, 6), np.float16))
    planned, receipts = plan(spec, windows={"length": 2, "stride": 1}), []
    for entry in planned.entries:
        shard = f"shards/{storage.digest(entry.recording.path)}.tar"
        keys = enumerate(entry.sample_keys())
        places = [
            {"shard": shard, "offset": i << 20, "size": 1 << 20, "checksum": storage.digest(key)}
            for i, key in keys
        ]
        storage.write(f"{spec['store']}/{shard}", b"")
        about = {"path": entry.recording.path, "identity": entry.recording.identity, "fingerprints": {}}
        receipts.append(about | {"array": None, "missing_units": 0, "samples": places})
    publish(planned, receipts)


def time_opening(folder):
    from brainscale import open_store

    start = time.perf_counter()
    return len(open_store(folder / "store")), time.perf_counter() - start


def opening(folder):
    measured(publish_million, folder / "million")
    (samples, seconds), peak = measured(time_opening, folder / "million")
    print(
        f"A store of {samples:,} samples opens in {seconds:.2f} s, and the process peaks at {peak:.0f} MiB."
    )


def trials(folder):
    """Trials of 6 frames that cover a run of smooth noise."""
    from scipy.ndimage import gaussian_filter1d

    from brainscale.runtime import storage
    from tests.support.cohorts import build, series_cohort

    voxels, frames = 70_853, 120
    spec = series_cohort(folder / "trials", 1, voxels)
    noise = np.random.default_rng(0).standard_normal((frames, voxels), np.float32)
    np.save(folder / "trials/raw/sub-00.npy", gaussian_filter1d(noise, 8, axis=1))
    for stored in (False, True):
        graph = {"stored": stored, "neighbours": NEIGHBOURS, "search": "approximate"}
        store = build(spec, store=f"{folder}/trials/{stored}", windows={"length": 6}, graph=graph)
        sizes = storage.sizes(store.url)
        parts = Counter()
        for path, size in sorted(sizes.items()):
            parts[path.partition("/")[0]] += size / (2 * voxels * frames)
        shares = ", ".join(f"{name} {share:.2f}" for name, share in parts.items() if share >= 0.005)
        print(f"With graph.stored: {stored}, the store is {sum(parts.values()):.2f} times the run: {shares}.")


def main():
    os.environ |= dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
    parts = {
        "clean": clean,
        "graph": graph,
        "approximate": approximate,
        "cohort": cohort,
        "open": opening,
        "trials": trials,
    }
    chosen = sys.argv[1:] or list(parts)
    with tempfile.TemporaryDirectory() as name:
        if {"clean", "graph"} & set(chosen):
            measured(simulate, Path(name))
        for part in chosen:
            parts[part](Path(name))


if __name__ == "__main__":
    main()
