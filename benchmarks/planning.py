"""Planning a large store that has not changed, and the cost of a wide participants table.

Usage: python -m benchmarks.planning [--recordings N] [--released FOLDER]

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

COLUMNS, PEOPLE = 4000, (10, 1000)
# Of the whole job, which needs only functions that every release has.
SHARD = """
import json, sys, time
from brainscale.config.loading import validate
from brainscale.config.spec import Spec
from brainscale.shards.plan import plan_store
from brainscale.shards.store import open_store
from brainscale.shards.writer import write_store
spec, times = validate(Spec, json.loads(sys.argv[1]), "spec"), [time.process_time()]
for work in (lambda: write_store(plan_store(spec), None), lambda: open_store(spec.store)):
    work()
    times.append(time.process_time())
print(json.dumps([times[1] - times[0], times[2] - times[1]]))
"""


def shard(spec, checkout):
    """The seconds to plan and write what is missing, and then to open the store."""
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


def wide(folder, checkouts):
    print("| release | people | columns | shard, s | unchanged, s | open, s | samples table, kB |")
    print("|---" * 7 + "|")
    for people in PEOPLE:
        spec = series_cohort(folder / str(people), people) | {"windows": {"length": 4}}
        for columns in (3, COLUMNS):
            if columns == COLUMNS:
                widen(Path(spec["source"]["root"], "participants.tsv"))
            for number, (name, checkout) in enumerate(checkouts.items()):
                store = folder / f"store-{people}-{columns}-{number}"
                (first, _), (again, opening) = (
                    shard(spec | {"store": str(store)}, checkout) for _ in range(2)
                )
                table = store / json.loads((store / "manifest.json").read_text())["tables"]["samples"]["path"]
                figures = f"{first:.1f} | {again:.2f} | {opening:.2f} | {table.stat().st_size / 1000:,.0f}"
                print(f"| {name} | {people:,} | {columns:,} | {figures} |")


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--recordings", type=int, default=40_000)
    parser.add_argument("--released")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    checkouts = {"This": "."} | ({"Released": options.released} if options.released else {})
    with tempfile.TemporaryDirectory() as folder:
        wide(Path(folder, "wide"), checkouts)
        unchanged(Path(folder, "unchanged"), options.recordings, checkouts)


if __name__ == "__main__":
    main()
