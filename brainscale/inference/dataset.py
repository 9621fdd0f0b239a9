"""A store as a PyTorch data set with labels, and in the forms that other libraries read."""

import io
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data._utils.collate import default_collate_fn_map

from brainscale.config.job import Finetune
from brainscale.config.loading import validate
from brainscale.data.store import Sample, Store, open_store
from brainscale.data.units import UnitSet
from brainscale.errors import UserError
from brainscale.evaluation.targets import label_column, read_target
from brainscale.models.inputs import Batch
from brainscale.runtime import storage

if TYPE_CHECKING:
    from torch_geometric.data import Data
    from webdataset import WebDataset

# As in `brainscale init`: a column with more whole numbers than this holds quantities, not codes.
_MOST_CODES = 10


@dataclass(frozen=True)
class Item(Sample):
    """A sample, with what a batch says of its store."""

    units: UnitSet


def _collate(items: Sequence[Item], **_: Any) -> Batch:
    if any(item.units != items[0].units for item in items):
        raise UserError("A batch holds samples of different units. Give each store its own DataLoader.")
    return Batch.of(items, units=items[0].units)


# PyTorch's documented way to let a DataLoader stack a new type. It touches no other type.
default_collate_fn_map[Item] = _collate


def _likely_task(cells: pd.Series) -> str:
    if not pd.api.types.is_numeric_dtype(cells):
        return "classification"
    values = cells.dropna()
    are_codes = (values % 1 == 0).all() and values.nunique() <= _MOST_CODES
    return "classification" if are_codes else "regression"


def _open_tars(shards: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """WebDataset's own opener has no S3 client."""
    for shard in shards:
        yield shard | {"stream": io.BytesIO(storage.read(shard["url"]))}


class Dataset(torch.utils.data.Dataset):
    """The samples of a store, with their labels.

    An item is a sample, or with `target` a pair of a sample and its label. A plain `DataLoader` stacks the
    samples into a `Batch`, and its worker processes may read from a folder or from S3.

    Parameters
    ----------
    store : str, path or Store
        A store's folder or URL, or an open store.
    target : str, optional
        A column of the store's `samples`. Samples without a value in it are left out.
    task : {"classification", "regression"}, optional
        Unset, text and up to ten different whole numbers are classes, and other numbers are regressed.
    where : dict, optional
        Keeps the samples that meet these conditions, written as a head's `where` is.
    merge : dict, optional
        Joins labels into classes, as a head's `merge` does.
    graphs : bool, optional
        True gives each sample its graphs, and makes them if the store holds none. False reads none, which is
        quicker for the default model. Unset, samples have those that the store holds.

    Attributes
    ----------
    samples : DataFrame
        A row for each item, with the subject and every other column.
    indices : ndarray of shape (items,)
        Each item's place in the store.
    classes : list of str, or None
        In sorted order, as a model's are.
    labels : Tensor of shape (items,), or None
        Indices into `classes` as int64, or values as float32.

    Examples
    --------
    >>> data = brainscale.Dataset("stores/haxby", target="trial_type")
    >>> batch, labels = next(iter(torch.utils.data.DataLoader(data, batch_size=16)))
    >>> batch.signal.shape[0], labels.shape
    (16, torch.Size([16]))
    """

    def __init__(
        self,
        store: str | os.PathLike | Store,
        target: str | None = None,
        task: Literal["classification", "regression"] | None = None,
        where: dict[str, Any] | None = None,
        merge: dict[str, Any] | None = None,
        graphs: bool | None = None,
    ) -> None:
        self.store = store if isinstance(store, Store) else open_store(store)
        if graphs is not None:
            self.store = self.store.with_graphs(graphs)
        self.classes: list[str] | None = None
        self.labels: Tensor | None = None
        samples = self.store.samples
        self.indices = np.arange(len(samples))
        if target is not None:
            likely = "classification" if merge else _likely_task(label_column(samples, target, "target"))
            settings = {"target": target, "task": task or likely, "where": where or {}, "merge": merge or {}}
            head = validate(Finetune, settings, "Dataset")
            found = read_target(target, head, samples, self.store.participant_columns)
            self.indices = found.labelled(self.indices)
            self.classes = found.classes
            self.labels = torch.tensor(found.values[self.indices]).to(
                torch.long if found.classes else torch.float
            )
        elif task or where or merge:
            raise UserError("task, where and merge need a target. Name the column to predict.")
        self.samples = samples.iloc[self.indices].reset_index(drop=True)
        self._units = UnitSet(self.store.units, self.store.modality)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Item | tuple[Item, Tensor]:
        index = operator.index(index)
        sample = self.store[self.indices[index]]
        item = Item(**vars(sample), units=self._units)
        return item if self.labels is None else (item, self.labels[index])

    @cached_property
    def _with_graphs(self) -> Store:
        return self.store.with_graphs()

    def graph(self, index: int, window: int = 0) -> "Data":
        """One window of an item as a torch-geometric graph, with an edge to each unit from its neighbours.

        Parameters
        ----------
        index : int
            The item's place in the data set.
        window : int
            Which of its windows, where a sample has several.

        Returns
        -------
        Data
            With `x` (units × time), `edge_index` (2 × edges), `pos` (units × 3, in mm, NaN where unknown),
            `present` (units) and, with a target, `y` (1).

        Examples
        --------
        >>> graph = brainscale.Dataset("stores/haxby", target="trial_type").graph(0)
        >>> graph.validate()
        True
        """
        from torch_geometric.data import Data

        sample = self._with_graphs[self.indices[index]]
        neighbours = sample.neighbours[window]
        units, places = np.nonzero(neighbours >= 0)
        return Data(
            x=torch.tensor(sample.signal[window], dtype=torch.float),
            edge_index=torch.tensor(np.stack([neighbours[units, places], units]), dtype=torch.long),
            pos=torch.tensor(self.store.units[["x", "y", "z"]].to_numpy(np.float32)),
            present=torch.tensor(sample.present),
            y=None if self.labels is None else self.labels[[index]],
        )

    def webdataset(self, **options: Any) -> "WebDataset":
        """The items as a stock WebDataset pipeline, which reads one whole shard at a time.

        Parameters
        ----------
        **options
            Passed to `webdataset.WebDataset`, such as `shardshuffle=100`.

        Returns
        -------
        WebDataset
            Of dicts with `signal.npy` (windows × units × time), `json`, with graphs `neighbours.npy`
            (windows × units × k), and with a target `label`.

        Examples
        --------
        >>> data = brainscale.Dataset("stores/haxby", target="trial_type")
        >>> signal, label = next(iter(data.webdataset().shuffle(100).to_tuple("signal.npy", "label")))
        """
        from webdataset import WebDataset
        from webdataset.cache import StreamingOpen

        urls = [storage.join(self.store.url, shard) for shard in self.samples.shard.unique()]
        stock = WebDataset(urls, **{"shardshuffle": False, "empty_check": False} | options)
        stock.pipeline = [_open_tars if isinstance(each, StreamingOpen) else each for each in stock.pipeline]
        return stock.decode().compose(self._labelled)

    def _labelled(self, decoded: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        """A shard holds no labels or graphs, and may hold samples that were left out."""
        index_of = {key: index for index, key in enumerate(self.samples.key)}
        for sample in decoded:
            index = index_of.get(sample["__key__"])
            if index is not None:
                if not self.store.gives_graphs:
                    sample.pop("neighbours.npy", None)
                elif "neighbours.npy" not in sample:
                    graphs = self.store.graphs_of(self.indices[index], sample["signal.npy"])
                    sample["neighbours.npy"] = graphs.copy()
                yield sample if self.labels is None else sample | {"label": self.labels[index].item()}
