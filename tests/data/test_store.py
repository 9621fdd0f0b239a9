import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import webdataset
import zarr

from brainscale import Dataset, open_store
from brainscale.data import sharding, versions, writer
from brainscale.data.graphs import nearest_neighbours
from brainscale.errors import DamagedError, UserError
from brainscale.recordings.recording import Recording
from tests.support.cohorts import TINY_PAPER, build, merged, series_cohort, small_job, write
from tests.support.commands import history, run

WINDOWS = {"length": 6, "stride": 4, "per_sample": 2}


@pytest.fixture
def spec(tmp_path):
    return series_cohort(tmp_path / "a folder [1].d", subjects=4)


@pytest.fixture
def reads(monkeypatch):
    """The paths of the raw recordings that get read."""
    paths, read = [], Recording.read
    monkeypatch.setattr(Recording, "read", lambda self, *rest: paths.append(self.path) or read(self, *rest))
    return paths


def files(store, folder):
    return {path: path.stat().st_mtime_ns for path in Path(store.url, folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("tar_bytes", [2**28, 1])
def test_stock_zarr_and_webdataset_read_the_same_values(spec, monkeypatch, tar_bytes):
    monkeypatch.setattr(sharding, "_TAR_BYTES", tar_bytes)
    monkeypatch.setattr("brainscale.data.store._CHUNK_VALUES", 120)  # so the last chunk is partly empty
    monkeypatch.setattr("brainscale.data.store._EDGES_PER_FILE", tar_bytes)
    store = build(spec, windows=WINDOWS)
    arrays = [
        zarr.open_array(zarr.storage.ZipStore(f"{store.url}/recordings/{name}.zip"), mode="r")
        for name in store.recordings["array"]
    ]
    urls = [f"{store.url}/{shard}" for shard in store.samples.shard.unique()]
    stock = list(webdataset.WebDataset(urls, shardshuffle=False).decode())
    with_graphs = list(Dataset(store).webdataset())
    assert [sample["__key__"] for sample in stock] == store.samples.key.tolist() and len(stock) == 8
    for index, (sample, row) in enumerate(zip(stock, store.samples.itertuples(), strict=True)):
        second = arrays[row.recording][:, row.start + 4 : row.start + 10]
        np.testing.assert_array_equal(sample["signal.npy"][1], second)
        path, place = store.graph_files[index]
        graphs = zarr.open_array(zarr.storage.ZipStore(f"{store.url}/{path}"), mode="r")[place]
        np.testing.assert_array_equal(graphs[1], nearest_neighbours(second, 3))
        np.testing.assert_array_equal(with_graphs[index]["neighbours.npy"], graphs)
        np.testing.assert_array_equal(sample["signal.npy"], store[index].signal)
        assert sample["json"].keys() == {"recording", "start", "missing_units"}


def test_a_recording_costs_two_inodes_even_before_it_is_published(tmp_path, monkeypatch):
    def inodes(subjects):
        url = build(
            series_cohort(tmp_path / str(subjects), subjects), windows=WINDOWS, graph={"stored": False}
        ).url
        return len(list(Path(url).rglob("*")))

    publish, before_publishing = writer.publish, []

    def counted(plan, *rest):
        before_publishing.append(len(list(Path(plan.spec.store).rglob("*"))))
        return publish(plan, *rest)

    monkeypatch.setattr(writer, "publish", counted)
    assert inodes(9) - inodes(2) == before_publishing[0] - before_publishing[1] == 2 * 7


def test_a_graph_over_the_recording_serves_all_its_windows(spec):
    store = build(spec, windows=WINDOWS, graph={"over": "recording"})
    assert (store[1].neighbours == nearest_neighbours(store.recording(0), 3)).all()
    assert store[1].neighbours.shape == (2, 13, 3) and len(files(store, "graphs")) == 4


@pytest.mark.parametrize("over", ["window", "recording"])
def test_graphs_are_made_when_they_are_read_and_can_be_added_to_the_same_version(spec, reads, over):
    spec = merged(spec, windows=WINDOWS, graph={"over": over})
    bare = build(spec, graph={"stored": False})
    assert bare[1].neighbours.shape == (2, 13, 0) and not files(bare, "graphs")
    shards, stored = files(bare, "shards"), build(spec)
    assert stored.fingerprint == bare.fingerprint and files(stored, "shards") == shards and len(reads) == 4
    assert build(spec, graph={"stored": False}).has_graphs
    assert stored.with_graphs(False)[1].neighbours.size == 0 and stored[1].neighbours.dtype == np.int32
    for index in range(len(bare)):
        np.testing.assert_array_equal(bare.with_graphs()[index].neighbours, stored[index].neighbours)
    assert Dataset(bare).graph(1).edge_index.equal(Dataset(stored).graph(1).edge_index)


def test_a_spec_without_a_graph_section_stores_none_and_a_lean_store_says_how_to_get_them(spec):
    assert not build({key: spec[key] for key in spec.keys() - {"graph"}}).has_graphs
    with pytest.raises(UserError, match=r"graph\.stored: true"):
        build(spec, zarr=False, graph={"stored": False, "over": "recording"}).with_graphs()


def test_the_papers_encoder_gets_the_same_graphs_stored_or_not_and_the_default_reads_none(spec, tmp_path):
    def losses(name, data, **changes):
        job = small_job(data, tmp_path / name, split=None, finetune=None, pretrain={"steps": 2})
        run(job | changes)
        return history(tmp_path / name, "pretrain")

    spec = merged(spec, graph={"stored": False})
    made = losses("made", build(spec).url, model=TINY_PAPER)
    assert not open_store(spec["store"]).has_graphs
    assert losses("stored", spec, model=TINY_PAPER) == made and open_store(spec["store"]).has_graphs
    moved = shutil.copytree(spec["store"], tmp_path / "moved", ignore=shutil.ignore_patterns("graphs"))
    assert len(losses("default", str(moved))) == 2


def test_graphs_are_verified_rebuilt_and_pruned(spec):
    store = build(spec)
    flip(damaged := Path(store.url, store.graph_files[1][0]))
    (problem,) = versions.damage(store)
    assert damaged.name in problem
    damaged.unlink()
    assert not versions.damage(build(spec))
    newest = build(spec, graph={"neighbours": 2})
    versions.prune(store.url)
    assert set(files(newest, "graphs")) == {Path(store.url, path) for path, _ in newest.graph_files}


def test_only_what_changed_is_done_again_and_old_versions_stay(spec, reads):
    first, raw = build(spec), Path(spec["source"]["root"])
    before = files(first, "")
    assert build(spec).fingerprint == first.fingerprint and files(first, "") == before

    shards = files(first, "shards")
    write(raw / "participants.tsv", (raw / "participants.tsv").read_text().replace("\ta\t", "\tc\t"))
    assert build(spec).samples.group[0] == "c" and files(first, "shards") == shards
    assert len(build(spec, windows=WINDOWS)) == 8 and len(reads) == 4

    np.save(raw / "sub-02.npy", np.load(raw / "sub-00.npy")[::-1])
    newest = build(spec)
    assert reads[4:] == ["sub-02.npy"] and open_store(newest.url).fingerprint == newest.fingerprint
    old = open_store(first.url, first.fingerprint)
    assert old.samples.group[0] == "a" and old[2].signal.shape != newest[2].signal.shape


def test_the_fingerprint_follows_the_content_and_not_its_location(spec, tmp_path):
    shutil.copytree(spec["source"]["root"], tmp_path / "copy", copy_function=shutil.copy)
    moved = build(spec, store=str(tmp_path / "other"), source={"root": str(tmp_path / "copy")})
    assert moved.fingerprint == build(spec).fingerprint != build(spec, clean={"detrend": False}).fingerprint


def test_a_bad_recording_publishes_nothing_and_costs_the_others_no_work(spec, reads):
    bad = Path(spec["source"]["root"], "sub-01.npy")
    good = bad.read_bytes()
    np.save(bad, np.zeros((20, 13)))
    with pytest.raises(UserError, match=r"sub-01\.npy has a signal in only 0%"):
        build(spec)
    assert not Path(spec["store"], "manifest.json").exists()
    bad.write_bytes(good)
    assert len(build(spec)) == 4 and reads[4:] == ["sub-01.npy"]


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "fails its checksum": flip,
    "is cut short": lambda p: p.write_bytes(p.read_bytes()[:200]),
    "is missing": Path.unlink,
}


@pytest.mark.parametrize("problem", DAMAGE)
def test_a_damaged_sample_names_its_shard_and_key_and_can_be_rebuilt(spec, problem):
    store = build(spec)
    row, expected = store.samples.iloc[1], store[1].signal
    DAMAGE[problem](Path(store.url, row.shard))
    with pytest.raises(DamagedError, match=f"{row.key}.*{row.shard} {problem}"):
        store[1]
    Path(store.url, row.shard).unlink(missing_ok=True)
    np.testing.assert_array_equal(build(spec)[1].signal, expected)


@pytest.mark.parametrize("problem", DAMAGE)
def test_a_damaged_array_never_reads_as_zeros(spec, problem):
    store = build(spec)
    DAMAGE[problem](Path(store.url, "recordings", store.recordings["array"][0] + ".zip"))
    with pytest.raises(DamagedError):
        store.recording(0)
    np.testing.assert_array_equal(build(spec, windows=WINDOWS).recording(0), store[0].signal[0])


def test_a_later_format_is_neither_read_nor_overwritten(spec):
    path = Path(build(spec).url, "manifest.json")
    write(path, json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    for action in (lambda: open_store(path.parent), lambda: build(spec)):
        with pytest.raises(UserError, match="format version 99"):
            action()
