"""Prints ppi_py's estimates and 95% intervals for the samples in a .npz file, as JSON.

It runs in the peers' environment. The file has `probs` and `labels` of one class for all the posts,
and `samples`, with the rows of one sample in each line.
"""

import json
import sys

import numpy as np
from ppi_py import ppi_mean_ci, ppi_mean_pointestimate


def main() -> None:
    stored, results = np.load(sys.argv[1]), []
    probs, labels = stored["probs"], stored["labels"]
    for rows in stored["samples"]:
        arrays = labels[rows], probs[rows], np.delete(probs, rows)
        figures = ppi_mean_pointestimate(*arrays), *ppi_mean_ci(*arrays, alpha=0.05)
        results.append([figure.item() for figure in figures])
    print(json.dumps({"results": results}))


if __name__ == "__main__":
    main()
