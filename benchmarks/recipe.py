"""The AlBERTo recipe on real ekphrasis: the peer for speed, and the oracle for `--profile=alberto`.

python -m benchmarks.recipe COUNTS_FOLDER POSTS.jsonl NORMALIZED.txt
"""

import contextlib
import os
import re
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import orjson

ENTITIES = ["url", "email", "user", "percent", "money", "phone", "time", "date", "number"]


def ekphrasis_normalizer(counts: Path) -> Callable[[str], str]:
    """`counts` holds counts_1grams.txt and counts_2grams.txt, as any preprocessing/ folder does."""
    with (
        tempfile.TemporaryDirectory() as home,
        mock.patch.dict(os.environ, HOME=home),  # Finding statistics there, it downloads none.
        contextlib.redirect_stdout(sys.stderr),
        warnings.catch_warnings(action="ignore"),
    ):
        statistics = Path(home, ".ekphrasis", "stats", "english")
        statistics.mkdir(parents=True)
        for name in ("counts_1grams.txt", "counts_2grams.txt"):
            shutil.copy(counts / name, statistics)
        from ekphrasis.classes.preprocessor import TextPreProcessor
        from ekphrasis.classes.tokenizer import SocialTokenizer
        from ekphrasis.dicts.emoticons import emoticons

        processor = TextPreProcessor(
            normalize=ENTITIES,
            annotate={"hashtag"},
            fix_html=True,
            unpack_hashtags=True,
            tokenizer=SocialTokenizer(lowercase=True).tokenize,
            dicts=[emoticons],
        )

    def normalize(post: str) -> str:
        text = " ".join(processor.pre_process_doc(post.lower()))
        text = re.sub(r"[^a-zA-ZÀ-ú</>!?♥♡\s\U00010000-\U0010ffff]", " ", text)
        text = re.sub(r"\s+", " ", text)
        return re.sub(r"(\w)\1{2,}", r"\1\1", text).strip()

    return normalize


if __name__ == "__main__":
    recipe = ekphrasis_normalizer(Path(sys.argv[1]))
    with open(sys.argv[2], "rb") as posts, open(sys.argv[3], "w", encoding="utf-8") as output:
        output.writelines(f"{recipe(orjson.loads(line)['text'])}\n" for line in posts)
