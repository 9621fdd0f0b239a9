import signal

import pytest

from brainscale.runtime import signals


@pytest.mark.parametrize("handling", [signals.interrupt_at_once, signals.interrupt_later])
def test_an_interruption_that_ray_wraps_is_still_an_interruption(handling):
    with pytest.raises(signals.Interrupted) as raised, handling():
        raise SystemError("returned a result with an exception set") from signals.Interrupted(signal.SIGINT)
    assert raised.value.exit_code == 130
    with pytest.raises(SystemError), handling():
        raise SystemError("another fault")
