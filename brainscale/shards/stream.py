"""Samples in a chosen order, fetched ahead of their use."""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from brainscale.shards.cohorts import Cohorts
from brainscale.shards.sample import Sample
from brainscale.shards.store import Store

_THREADS = 32


class Stream:
    """Holds at most `read_ahead` groups of samples beyond the current one, and `cache_bytes` of past ones."""

    def __init__(self, store: Store | Cohorts, read_ahead: int, cache_bytes: int) -> None:
        self.store, self._read_ahead, self._room = store, read_ahead, cache_bytes
        self._cache: OrderedDict[int, Sample] = OrderedDict()
        self._lock = threading.Lock()

    def _fetch(self, bundle: list[int]) -> dict[int, Sample]:
        if len(bundle) > 1:
            samples = dict(zip(bundle, self.store.read_bundle(bundle), strict=True))
        else:
            samples = {bundle[0]: self._cache.get(bundle[0]) or self.store[bundle[0]]}
        with self._lock:
            for index, sample in samples.items():
                if index not in self._cache:
                    self._cache[index] = sample
                    self._room -= sample.nbytes
            while self._room < 0:
                self._room += self._cache.popitem(last=False)[1].nbytes
        return samples

    def _begin(self, group: Sequence[int], pool: ThreadPoolExecutor) -> Callable[[], list[Sample]]:
        """Starts to fetch a group. The function waits for it."""
        # Handing a small cached sample to a thread would cost more than training on it.
        found = {index: sample for index in group if (sample := self._cache.get(index))}
        missing = set(group) - found.keys()
        bundles = self.store.bundles(missing) if len(missing) > 1 else [[index] for index in missing]
        coming = [pool.submit(self._fetch, bundle) for bundle in bundles]

        def finish() -> list[Sample]:
            for each in coming:
                found.update(each.result())
            return [found[index] for index in group]

        return finish

    def read(self, groups: Iterable[Sequence[int]]) -> Iterator[list[Sample]]:
        pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="stream")
        ahead: deque[Callable[[], list[Sample]]] = deque()
        try:
            for group in groups:
                ahead.append(self._begin(group, pool))
                if len(ahead) > self._read_ahead:
                    yield ahead.popleft()()
            while ahead:
                yield ahead.popleft()()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
