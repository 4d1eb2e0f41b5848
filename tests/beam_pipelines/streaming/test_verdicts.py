"""The index against the definition, worked out with sets."""

import random

from beam_pipelines.core.base.hashing import text_hashes
from tests.beam_pipelines.streaming.support import WORDS, kept, lines, post


def bigrams(text):
    words = text.split()
    return {(words[index - 1], words[index]) for index in range(1, len(words))}


def test_batches_keep_what_comparing_all_pairs_keeps(site):
    chance, texts = random.Random(5), []
    for _ in range(600):
        words = post(chance.randrange(150), words=30).split()
        for _ in range(chance.choice([0, 1, 2, 6])):
            words[chance.randrange(30)] = chance.choice(WORDS)
        texts.append(" ".join(words))
    expected = {}
    for start in range(0, 600, 200):  # A post goes if it is like one held, or one of lower rank.
        before, numbers = list(expected.values()), range(start, start + 200)
        for number in sorted(numbers, key=lambda each: text_hashes([texts[each]])[0]):
            own = bigrams(texts[number])
            if all(len(own & other) / len(own | other) < 0.7 for other in before):
                expected[str(number)] = own
            before.append(own)

    with site.serving() as until:
        for start in range(0, 600, 200):
            site.put(
                f"{start}.jsonl", lines(*((str(start + n), texts[start + n]) for n in range(200)))
            )
            until(start + 200)
    assert 200 < len(expected) < 450
    assert len(set(kept(site.output)) ^ set(expected)) <= 2  # MinHash may miss a pair.
