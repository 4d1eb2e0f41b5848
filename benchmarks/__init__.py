"""Speed and memory, as ratios to a peer in the same run."""

import os

os.environ["HF_HUB_OFFLINE"] = "1"  # For the peers too. `make models` has fetched what they read.
