"""Shows the workers' steps: loss, throughput and time left."""

from contextlib import ExitStack

from brainscale.runtime.progress import ProgressBar
from brainscale.training.run_folder import Line


class Display(ExitStack):
    _stage, _step = "", 0

    def show(self, stage: str, steps: int, line: Line) -> None:
        if stage != self._stage or line["step"] <= self._step:
            self.close()
            # The first step tells a cluster's log that the stage has got through its set-up.
            self._bar = self.enter_context(ProgressBar(stage, steps, logs_first=True))
        self._stage, self._step = stage, line["step"]
        self._bar.show(self._step, f"loss {line['loss']:.4f}  {line['samples_per_second']:.1f} samples/s")
