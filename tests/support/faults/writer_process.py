"""A program that writes a store as fast as it can, to be killed or stopped: `python writer_process.py STORE ROWS`.

It prints the number of finished rows at the start, and after each commit.
Row r holds r in every value, so a reader can check any row.
"""

import contextlib
import itertools
import sys

import numpy as np

from lensloop.storage.errors import StoreError, WriteError
from lensloop.storage.outcome import Outcome
from lensloop.storage.writer import Writer, has_store


def write_rows(writer, row_count):
    print(np.count_nonzero(writer.columns["status"]), flush=True)
    for size in itertools.cycle([3, 1, 7]):
        start, pending = writer.manifest.rows, np.flatnonzero(writer.column("status") == 0)
        if pending.size:
            writer.commit_results(
                [Outcome(row, np.full((1 + row // 40, 3), float(row))) for row in pending[:size].tolist()]
            )
            print(np.count_nonzero(writer.columns["status"]), flush=True)
        elif start < row_count:
            rows = np.arange(start, min(start + 20, row_count))
            writer.add_round({"rows": (("row",), rows)}, {}, start, rows[:, None] * 1.0, rows)
        else:
            return


if __name__ == "__main__":
    location = sys.argv[1]
    try:
        writer = Writer.open(location) if has_store(location) else Writer.create(location, ["a"], 20, ({}, {}))
        with contextlib.closing(writer):
            write_rows(writer, int(sys.argv[2]))
    except (StoreError, WriteError) as error:
        sys.exit(f"{type(error).__name__}: {error}")
