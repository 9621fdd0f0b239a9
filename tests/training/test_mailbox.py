import asyncio

import pytest

from brainscale.training.mailbox import Mailbox


@pytest.mark.parametrize(("ranks", "seconds", "missing"), [([2, 0, 1], 600, []), ([0, 2], 0.01, [1])])
def test_ranks_that_start_learn_which_did_not(ranks, seconds, missing):
    async def start():
        mailbox = Mailbox()
        return await asyncio.gather(*(mailbox.arrive(rank, 3, seconds) for rank in ranks))

    assert asyncio.run(start()) == [missing] * len(ranks)
