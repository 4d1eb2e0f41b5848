import random
import re
from collections import defaultdict
from itertools import combinations, pairwise

import numpy as np
import pytest

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dedup import rule
from beam_pipelines.core.preprocessing import Preprocessing
from beam_pipelines.errors import UserError
from beam_pipelines.normalize import NormalizeOptions, normalize
from benchmarks.harness import read_posts
from tests.beam_pipelines.batch.outputs import write_jsonl, write_lines
from tests.posts import WORDS, made_up


@pytest.mark.parametrize(("mode", "kept"), [("near", 40), ("exact", 80), ("none", 120)])
def test_planted_clusters_and_exclusions(run, tmp_path, mode, kept):
    posts = made_up(50, shortest=12)
    copies = [f"RT @ada: {post} https://example.org" for post in posts]
    edits = [f"{post} davvero" for post in posts]
    test_set = write_lines(
        tmp_path / "test.csv", ["label,tweet", *(f"1,{post}" for post in posts[:10])]
    )
    dataset = run(
        write_jsonl(tmp_path / "in.jsonl", posts + copies + edits), dedup=mode, exclude=[test_set]
    )
    assert len(dataset.corpus) == kept
    for reject in dataset.rejects:
        cluster = int(reject["id"][1:]) % 50
        if cluster < 10:
            assert (reject["reason"], reject["duplicate_of"]) == (
                "excluded",
                f"{test_set.name}:{cluster + 2}",
            )
        else:
            assert int(reject["duplicate_of"][1:]) % 50 == cluster


@pytest.mark.parametrize("is_learnt", [False, pytest.param(True, marks=pytest.mark.extended)])
def test_a_post_does_not_go_as_the_copy_of_one_that_is_too_long(run, tmp_path, is_learnt):
    short = "che bella giornata"
    posts = [f"{short} {'https://example.org ' * 70}", f"RT @ada: {short}", *made_up(9, 0, 3, 4)]
    flags = {"preprocessing": None, "language": "none"} if is_learnt else {}
    path = write_jsonl(tmp_path / "in.jsonl", posts)
    dataset = run(path, long_text="drop", max_seq_length=64, **flags)
    assert [(each["id"], each["reason"]) for each in dataset.rejects] == [("p0", "too_long")]


@pytest.mark.extended
def test_the_language_is_taken_from_the_posts(run, tmp_path, capsys):
    posts = ["What a lovely morning at the lake #goodmorningeveryone", "We are going home now"]
    posts += ["RT @ada: the bus is late again", "Domani si torna a scuola"]
    path = write_lines(tmp_path / "in.txt", posts)
    dataset = run(path, preprocessing=None, profile="light", drop_retweets=True)
    assert Preprocessing.read(Folder(str(dataset.folder))).settings.language == "en"
    assert "Language, taken from the posts: en." in capsys.readouterr().out
    assert dataset.manifest["counts"]["dropped"] == {"retweet": 1}


@pytest.mark.extended
def test_a_language_without_a_word_list_is_said_plainly(run, tmp_path, capsys):
    path = write_lines(tmp_path / "in.txt", ["วันนี้อากาศดีมากเลยครับ", "พรุ่งนี้ไปเที่ยวทะเลกันไหม"])
    run(path, preprocessing=None, profile="light")
    assert "No word list fits the posts' language" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("test.txt", ""),
        ("test.txt", "\n \n"),
        ("test.csv", "label,text\n"),
        ("test.csv", "label,text\n1,\n"),
        ("test.jsonl", '{"delete": {"status": {"id_str": "1"}}}\n'),
    ],
)
def test_a_test_set_with_no_post_is_refused(run, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    sound = write_lines(tmp_path / "dev.txt", made_up(2, seed=1))
    with pytest.raises(UserError, match=f"--exclude.*{name}.* no post"):
        run(write_lines(tmp_path / "in.txt", made_up(9)), exclude=[sound, tmp_path / name])
    assert not (tmp_path / "data" / "manifest.json").exists()


def test_a_bucket_costs_two_comparisons_a_post_at_most():
    count = 5000
    ranks = np.arange(count, dtype=np.uint64) | rule.Priority.ORIGINAL << 61
    suspects, _ = rule.candidate_pairs(np.full(count, 8, np.uint64), ranks, ranks, "near")
    assert count - 1 <= len(suspects) < 2 * count


@pytest.mark.extended
def test_variants_of_one_spam_post_in_two_orders(run, tmp_path):
    spam = made_up(1, shortest=20, longest=20)[0]
    posts = [f"{a}{c} {spam} {b}" for a in WORDS[:250] for c in "xy" for b in WORDS[:400]]
    assert len(posts) == 200_000
    first = run(write_lines(tmp_path / "a.txt", posts), output="a")
    random.Random(0).shuffle(posts)
    second = run(write_lines(tmp_path / "b.txt", posts), output="b")
    assert len(first.texts) == 1
    assert first.texts == second.texts


def bigrams(text):
    words = re.findall(r"[\u3041-\u9fff]|[^\W\u3041-\u9fff]+", re.sub(r"</?\w+>|\brt\b", " ", text))
    return frozenset(pairwise(words)), len(words)


def jaccard(one, other):
    return len(one & other) / len(one | other)


def pairs_above(sets, threshold):
    """Every such pair. Two of them must share one of their rarest bigrams (prefix filtering)."""
    uses = defaultdict(int)
    for each in sets:
        for bigram in each:
            uses[bigram] += 1
    holders = defaultdict(list)
    for each in sets:
        rarest = sorted(each, key=lambda bigram: (uses[bigram], bigram))
        for bigram in rarest[: len(each) - int(threshold * len(each)) + 1]:
            holders[bigram].append(each)
    candidates = {frozenset(pair) for group in holders.values() for pair in combinations(group, 2)}
    return [pair for pair in candidates if jaccard(*pair) >= threshold]


@pytest.mark.extended
@pytest.mark.parametrize("name", ["en-crisis", "it-parties"])
def test_agrees_with_exact_jaccard(run, shared_data, sample_dataset, name):
    dataset = run(shared_data / "tweets" / f"{name}.jsonl.gz")
    posts = [post for post in read_posts(shared_data / "tweets") if post["id"].startswith(name)]
    texts = normalize(
        NormalizeOptions(preprocessing=sample_dataset.folder), [p["text"] for p in posts]
    )
    shingles = {post["id"]: bigrams(text) for post, text in zip(posts, texts, strict=True)}

    drops = [reject for reject in dataset.rejects if reject["reason"] == "near_duplicate"]
    cut = {p["id"] for p in posts if re.search(r"(…|\.\.\.)\W*(http\S*)?\s*$", p["text"])}

    def similarity(*ids):
        """A post that was cut off is measured by how much of it the other has."""
        one, other = (shingles[id][0] for id in ids)
        parts = (len(one & other) / len(shingles[id][0]) for id in cut.intersection(ids))
        return max([jaccard(one, other), *parts])

    true = sum(similarity(reject["id"], reject["duplicate_of"]) >= 0.6 for reject in drops)
    kept = {shingles[row["id"]][0] for row in dataset.corpus}
    # Distinct sets only: counting pairs of exact copies too would flatter the result.
    pairs = pairs_above({each for each, words in shingles.values() if words >= 8}, 0.8)
    missed = sum(pair <= kept for pair in pairs)
    print(f"{name}: {true} of {len(drops)} drops are true; {missed} of {len(pairs)} pairs are kept")
    assert true / len(drops) >= 0.99
    assert missed / len(pairs) <= 0.05
