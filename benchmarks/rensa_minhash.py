"""rensa's MinHash, with our bands and bigrams. Runs in the peers' environment.

python rensa_minhash.py POSTS.jsonl
"""

import json
import sys
import time
from itertools import pairwise
from pathlib import Path

from rensa import RMinHash, RMinHashLSH

if __name__ == "__main__":
    texts = [json.loads(line)["text"] for line in Path(sys.argv[1]).read_bytes().splitlines()]
    started = time.process_time()
    bigrams = [list(map(" ".join, pairwise(text.split()))) or [text] for text in texts]
    signatures = RMinHash.digest_matrix_from_token_sets(bigrams, num_perm=80, seed=0)
    index = RMinHashLSH(threshold=0.7, num_perm=80, num_bands=20)
    is_candidate = index.insert_matrix_and_query_duplicate_flags(signatures)
    seconds = time.process_time() - started
    print(json.dumps({"cpu_seconds": seconds, "kept": is_candidate.count(False)}))
