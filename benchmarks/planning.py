"""Planning a large store that has not changed, and the cost of a wide participants table.

Usage: python -m benchmarks.planning [--recordings N] [--people N ...] [--released FOLDER]

FOLDER is a checkout of another release, which is measured on the same files. Times are CPU seconds of a fresh
process, without its imports.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from tests.support.cohorts import series_cohort

COLUMNS = 4000
# It uses only functions that every release has.
SHARD = """
import json, sys, time
from pathlib import Path
from brainscale.config.loading import validate
from brainscale.config.spec import Spec
from brainscale.data.planning import plan_store
from brainscale.data.store import open_store
from brainscale.data.writer import write_store
spec, times = validate(Spec, json.loads(sys.argv[1]), "spec"), [time.process_time()]
for work in (lambda: write_store(plan_store(spec), None), lambda: open_store(spec.store)):
    work()
    times.append(time.process_time())
peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**20
print(json.dumps([times[1] - times[0], times[2] - times[1], peak]))
"""


def shard(spec, checkout):
    """The seconds to plan and write what is missing, and then to open the store, and the peak in GiB."""
    threads = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
    command = [sys.executable, "-c", SHARD, json.dumps(spec)]
    done = subprocess.run(command, cwd=checkout, env=os.environ | threads, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def unchanged(folder, recordings, checkouts):
    spec = series_cohort(folder, recordings)
    for number, (name, checkout) in enumerate(checkouts.items()):
        own = spec | {"store": f"{folder}/store-{number}"}
        first, again = (shard(own, checkout)[0] for _ in range(2))
        print(f"{name}: {recordings:,} recordings take {first:.0f} s to shard, and {again:.1f} s unchanged.")


def widen(table):
    people = pd.read_table(table)
    values = np.random.default_rng(0).standard_normal((len(people), COLUMNS - people.shape[1])).round(3)
    fields = pd.DataFrame(values).where(values > -0.5).rename(columns="{}-0.0".format)
    people.join(fields).to_csv(table, sep="\t", index=False)


def wide(folder, sizes, checkouts):
    print(
        "| release | people | columns | shard, s | peak, GiB | unchanged, s | open, s | samples table, kB |"
    )
    print("|---" * 8 + "|")
    for people in sizes:
        spec = series_cohort(folder / str(people), people) | {"windows": {"length": 4}}
        for columns in (3, COLUMNS):
            if columns == COLUMNS:
                widen(Path(spec["source"]["root"], "participants.tsv"))
            for number, (name, checkout) in enumerate(checkouts.items()):
                store = folder / f"store-{people}-{columns}-{number}"
                (first, _, peak), (again, opening, _) = (
                    shard(spec | {"store": str(store)}, checkout) for _ in range(2)
                )
                table = store / json.loads((store / "manifest.json").read_text())["tables"]["samples"]["path"]
                size = table.stat().st_size / 1000
                figures = f"{first:.1f} | {peak:.2f} | {again:.2f} | {opening:.2f} | {size:,.0f}"
                print(f"| {name} | {people:,} | {columns:,} | {figures} |")


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--recordings", type=int, default=40_000)
    parser.add_argument("--people", type=int, nargs="+", default=[10, 1000])
    parser.add_argument("--released")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    checkouts = {"This": "."} | ({"Released": options.released} if options.released else {})
    with tempfile.TemporaryDirectory() as folder:
        wide(Path(folder, "wide"), options.people, checkouts)
        unchanged(Path(folder, "unchanged"), options.recordings, checkouts)


if __name__ == "__main__":
    main()
