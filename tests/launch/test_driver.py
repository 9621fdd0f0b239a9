import logging
import signal

import pytest

from brainscale.launch.driver import _journalled
from brainscale.launch.job_request import Request
from brainscale.runtime.signals import Interrupted


@pytest.mark.parametrize(
    ("cause", "raised", "state", "code"),
    [(Interrupted(signal.SIGTERM), Interrupted, "interrupted", 143), (None, SystemError, "failed", 1)],
)
def test_a_signal_that_comes_while_ray_waits_is_no_failure(tmp_path, monkeypatch, cause, raised, state, code):
    monkeypatch.setattr(logging.getLogger("brainscale"), "handlers", [])  # the journal leaves one behind
    request = Request(name="job", job={"output": str(tmp_path)}, stage=None, nodes=None, wait=0, seconds=None)
    with pytest.raises(raised), _journalled(request) as journal:
        raise SystemError("CoreWorker.wait returned a result with an exception set") from cause
    assert (journal.report().state, journal.report().exit_code) == (state, code)
