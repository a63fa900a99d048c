"""Write a CSV file of any length, or time how long one takes to load and partition.

python -m benchmarks.loading FILE [ROWS]
"""

import json
import sys
import time

import numpy as np
import pandas as pd

from distsgda import data
from distsgda.config import compose


def write(path: str, rows: int) -> None:
    features = np.random.default_rng(0).normal(size=(rows, 20)).round(4)
    table = pd.DataFrame(features).add_prefix("feature")
    for name in table.columns[14:]:  # Categories, as text.
        table[name] = "level" + table[name].round().astype(int).astype(str)
    table.assign(label=(features[:, 0] > 0).astype(int)).to_csv(path, index=False)


def load(path: str) -> None:
    config = compose(["data=file", f"data.path='{path}'", "data.label=label", "workers=8"])
    began = time.perf_counter()
    data.make_shards(
        data.load(config, data.Supplied(), range(8), lambda value: [value]), config, range(8)
    )
    print(json.dumps({"seconds": time.perf_counter() - began}))


if __name__ == "__main__":
    if len(sys.argv) > 2:
        write(sys.argv[1], int(sys.argv[2]))
    else:
        load(sys.argv[1])
