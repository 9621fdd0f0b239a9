"""Starting the workers again after a failure, whatever launches them."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable

from brainscale.config.compute import Compute
from brainscale.errors import BrainscaleError
from brainscale.jobs.metrics import Line
from brainscale.training.display import Display

log = logging.getLogger(__name__)


class Supervisor(ABC):
    """Keeps one group of workers at its work. The run folder alone says where each start goes on from."""

    def __init__(self, compute: Compute, stop_requested: Callable[[], bool], display: Display | None) -> None:
        self._compute = compute
        self._stop_requested = stop_requested
        self._display = display
        self._reached: dict[str, int] = {}  # each stage's furthest step

    def run(self) -> None:
        failures = 0
        while not self._stop_requested():
            before = dict(self._reached)
            failure, nodes_changed = self._attempt()
            if self._stop_requested():
                if failure:
                    log.warning("The workers ended before they could checkpoint. The last checkpoint stands.")
            elif failure:
                # Only failures without progress count, so a long run can outlive any number of lost nodes.
                failures = failures + 1 if self._reached == before else 1
                if failures > self._compute.restarts:
                    raise BrainscaleError(f"Training failed {failures} time(s) in a row. {failure}")
                log.warning(f"A worker failed, and training restarts from its last checkpoint. {failure}")
            elif not nodes_changed:
                return

    @abstractmethod
    def _attempt(self) -> tuple[str | None, bool]:
        """Why the workers failed, if they did, and whether they were stopped for a change of nodes."""

    def _note_step(self, stage: str, steps: int, line: Line) -> None:
        self._reached[stage] = max(self._reached.get(stage, 0), line["step"])
        if self._display is not None:
            self._display.show(stage, steps, line)
