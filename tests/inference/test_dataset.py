import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

import brainscale
from brainscale.errors import UserError
from tests.support.cohorts import build, series_cohort


def assert_holds_the_store(loader, store):
    rows = [
        (signal[..., :length], label)
        for batch, labels in loader
        for signal, length, label in zip(batch.signal, batch.lengths, labels, strict=True)
    ]
    assert [int(label) for _, label in rows] == (store.samples.group == "b").astype(int).tolist()
    for index, (signal, _) in enumerate(rows):
        np.testing.assert_array_equal(signal, store[index].signal)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_plain_loader_stacks_samples_of_unequal_length(small_store, workers):
    data = pickle.loads(pickle.dumps(brainscale.Dataset(small_store, target="group")))
    assert data.classes == ["a", "b"]
    assert_holds_the_store(DataLoader(data, batch_size=5, num_workers=workers), small_store)
    assert isinstance(next(iter(DataLoader(brainscale.Dataset(small_store.url)))), brainscale.Batch)


def test_forked_workers_read_s3_after_their_parent_has(small_store, bucket, minio_server):
    minio_server.client().put(small_store.url, f"{bucket}/store", recursive=True)
    data = brainscale.Dataset(f"{bucket}/store", target="group")
    assert data[0][0].key == small_store[0].key
    assert_holds_the_store(DataLoader(data, batch_size=5, num_workers=2, timeout=120), small_store)
    streamed = DataLoader(data.webdataset(), batch_size=None, num_workers=2, timeout=120)
    assert sorted(sample["__key__"] for sample in streamed) == sorted(small_store.samples.key)


def test_unlabelled_samples_are_left_out_and_quantities_are_not_classes(tmp_path):
    spec = series_cohort(tmp_path)
    people = pd.read_csv(tmp_path / "raw/participants.tsv", sep="\t")
    people = people.assign(age=people.age + people.index, group=people.group.where(people.index != 1))
    people.to_csv(tmp_path / "raw/participants.tsv", sep="\t", index=False)
    store = build(spec)
    groups, ages = brainscale.Dataset(store, "group"), brainscale.Dataset(store, "age", where={"group": "a"})
    assert len(groups) == 23 and groups[1][0].key == store[2].key == groups.samples.key[1]
    assert ages.classes is None and ages.labels.dtype == torch.float32
    assert ages.labels.tolist() == people.age[::2].tolist()
    streamed = {sample["__key__"]: sample for sample in groups.webdataset(shardshuffle=10)}
    assert len(streamed) == 23
    for sample, label in groups:
        assert streamed[sample.key]["label"] == label
        np.testing.assert_array_equal(streamed[sample.key]["signal.npy"], sample.signal)
    with pytest.raises(UserError, match="no column weight"):
        brainscale.Dataset(store, "weight")


def test_a_graph_has_an_edge_from_each_neighbour_and_none_at_a_missing_unit(small_store):
    graph = brainscale.Dataset(small_store, "group").graph(3)
    source, target = graph.edge_index
    assert graph.validate() and graph.y.tolist() == [1] and graph.pos.shape == (13, 3)
    assert source[target == 2].tolist() == small_store[3].neighbours[0, 2].tolist()
    assert not graph.present[5] and 5 not in graph.edge_index
    np.testing.assert_array_equal(graph.x, small_store[3].signal[0])
