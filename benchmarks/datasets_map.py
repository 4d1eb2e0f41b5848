"""Tokenizes posts as transformers' examples do. Runs in the peers' environment.

python datasets_map.py POSTS.jsonl MODEL WORK_FOLDER
"""

import sys

from datasets import load_dataset
from transformers import AutoTokenizer

if __name__ == "__main__":
    path, model, work = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(model)
    posts = load_dataset("json", data_files=path, cache_dir=work)
    posts.map(lambda rows: tokenizer(rows["text"], truncation=True, max_length=128), batched=True)
