"""The sparse products."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from brainscale.models.edges import Edges


class _Names(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.called = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.called.append(operation.overloadpacket.__name__)
        return operation(*arguments, **options or {})


def graph(units, each):
    """No edge leaves the first or the last unit, and some edges come twice."""
    torch.manual_seed(0)
    sources = torch.randint(1, units - 1, (units, each))
    table, weights = (torch.randn(units, size, dtype=torch.float64, requires_grad=True) for size in (3, each))
    return sources, table, weights


@pytest.mark.parametrize(("units", "each"), [(9, 4), (3, 30), (5, 1)])
def test_values_and_gradients_are_those_of_indexing(units, each):
    sources, table, weights = graph(units, each)
    edges = Edges(sources)
    ours = edges.sum(table, weights), edges.gather(table)
    exact = (table[sources] * weights[..., None]).sum(1), table[sources]
    assert_close(ours, exact)
    assert_close(
        *(torch.autograd.grad(sum(x.sin().sum() for x in found), [table, weights]) for found in (ours, exact))
    )


def test_a_graph_is_sorted_once_and_its_backward_passes_neither_sort_nor_scatter():
    sources, table, weights = graph(9, 4)
    edges = Edges(sources)
    with torch.no_grad(), _Names() as inference:
        edges.sum(table, weights)
    with _Names() as forward:
        total = edges.gather(edges.sum(edges.sum(table, weights), weights)).sum()
    with _Names() as backward:
        total.backward()
    assert (inference.called.count("sort"), forward.called.count("sort")) == (0, 1)
    # The embeddings' own backward passes sort inside.
    refused = ("sort", "scatter", "index_add", "index_put", "embedding_dense", "_embedding_bag_backward")
    assert not [name for name in backward.called if name.startswith(refused)]
