"""The time and the memory of a command and of all that it starts."""

import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

POLL_SECONDS = 0.5


def peak_bytes(process):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


@dataclass
class Cost:
    wall: float = 0.0
    cpu: float = 0.0  # of the command and all that it started
    server_cpu: float = 0.0
    peak: int = 0  # bytes, of the largest of the command's processes


@dataclass
class Meter:
    """Runs commands, and books what their processes use to stages."""

    server: psutil.Process | None = None
    costs: dict[str, Cost] = field(default_factory=dict)

    def run(self, stage, *arguments, kill_when=None, then=None):
        """`then` is a condition, and the stage that begins once it holds. Returns the standard output."""
        command = psutil.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True)
        clock, used = time.perf_counter(), {self.server: self._server_seconds()}
        while True:
            time.sleep(POLL_SECONDS)
            # Until it is waited for, an ended command still shows its CPU time.
            has_ended = command.status() == psutil.STATUS_ZOMBIE
            cost, now = self.costs.setdefault(stage, Cost()), time.perf_counter()
            cost.wall, clock = cost.wall + now - clock, now
            self._book(cost, [command, *command.children(recursive=True)], used)
            if has_ended:
                break
            if then and then[0]():
                stage, then = then[1], None
            if kill_when and kill_when():
                command.kill()
        output = command.communicate()[0]
        assert command.returncode == (-9 if kill_when else 0), f"{stage} ended with {command.returncode}"
        return output

    def peak_of(self, process):
        return peak_bytes(process)

    def _server_seconds(self):
        return cpu_seconds(self.server) if self.server else 0

    def _book(self, cost, processes, used):
        for process in processes:
            with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
                before, used[process] = used.get(process, 0), cpu_seconds(process)
                cost.cpu += used[process] - before
                cost.peak = max(cost.peak, self.peak_of(process))
        before, used[self.server] = used[self.server], self._server_seconds()
        cost.server_cpu += used[self.server] - before

    def brainscale(self, stage, *arguments, **options):
        output = self.run(stage, "-m", "brainscale", *arguments, **options)
        print(output, *(f"{name}: {cost}" for name, cost in self.costs.items()), sep="\n", file=sys.stderr)
