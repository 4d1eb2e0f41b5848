"""What report.html says of a dataset, and what it must not say."""

import html
import re
from dataclasses import replace

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers

from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.dataset.removal.remove import remove
from beam_pipelines.core.dataset.report import contents
from beam_pipelines.core.dataset.report.report import Report, _readable_pieces
from beam_pipelines.core.reading.posts import Fields, Reject, not_public
from tests.beam_pipelines.core.dataset import support

DAY = 86_400_000_000
GREETING = "good morning to everybody out there"


def post(number, words="", author=None, party="red"):
    author = author or f"author{number}"
    return support.post(
        number,
        text=f"the {words} {support.text(number)}",
        author=author,
        created_at=DAY * (number % 3),
        fields=(party, author),
    )


@pytest.fixture
def writer(tmp_path):
    return support.empty(Folder(str(tmp_path / "elections")), fields=Fields(keep=("party", "who")))


def section(writer, heading):
    """Returns the words of one section of the report, or of all of it."""
    page = Report.of(writer.dataset).html().decode()
    part = page.partition(f">{heading}</h2>")[2].partition("<h2")[0] if heading else page
    return html.unescape(" ".join(re.sub("<[^>]*>", " ", part).split()))


def test_it_names_the_dataset_and_its_topics_but_nothing_that_one_author_wrote(writer, tmp_path):
    topical = [post(number, "ballot ballot #vote") for number in range(12)]
    one_author = [post(number, "zebulon #quixote", author="ada") for number in range(20, 29)]
    support.stream(writer, topical + one_author)
    about = section(writer, "What the posts are about")
    assert "Commonest words Posts ballot 12 " in about and "#vote 12" in about
    assert not re.search(r"zebulon|quixote|Posts the |\bthe \d", about)
    assert "elections: 21 of 21" in section(writer, "")
    assert str(tmp_path) not in section(writer, "")


def test_a_copied_post_has_its_number_of_authors(writer):
    authors = ["ada", "ada", "bo", "cy", "cy"]
    support.stream(
        writer, [post(n, author=a)._replace(text=GREETING) for n, a in enumerate(authors)]
    )
    assert f"5 3 {GREETING}" in section(writer, "The most copied posts")


def test_a_kept_column_is_shown_over_time_unless_it_names_people(writer):
    parties = ["red"] * 7 + ["blue"] * 4 + ["solo"]
    posts = [post(n, author=f"author{n % 4}", party=party) for n, party in enumerate(parties)]
    support.stream(writer, posts[:5], posts[5:])
    shown = section(writer, "Posts by party")
    assert "red: 7 tallest bar: 3" in shown and "blue: 4" in shown and "(others): 1" in shown
    assert not re.search(r"solo|author\d|Posts by who", section(writer, ""))
    assert "red" not in str(Report.of(writer.dataset).statistics.days_by_value)
    remove(writer, [posts[0].id], [])
    assert "red: 6 tallest bar: 2" in section(writer, "Posts by party")


def test_a_column_with_many_values_is_not_shown(writer):
    support.stream(writer, [post(n, party=f"party {n % 13}") for n in range(39)])
    support.stream(writer, [post(n, party=f"party {n % 2}") for n in range(40, 50)])
    assert "Posts by" not in section(writer, "")


def test_each_reason_has_examples_until_they_are_removed(writer):
    copy = post(2)._replace(text=f"{post(1).text} ")
    broken = Reject(7, "unreadable", '{"name": "Ada Prova", "te', "a cut-off line")
    support.stream(writer, [post(1), copy, broken, not_public(9)])
    examples = section(writer, "Examples of what was left out")
    assert f"The same words as another post the {support.text(1)}" in examples
    assert "Could not be read a cut-off line in:7" in examples
    assert "A private or direct message No text is kept." in examples
    assert "Prova" not in section(writer, "") and " --" not in section(writer, "From read to kept")
    remove(writer, [post(1).id], [])
    assert support.text(1) not in section(writer, "")


def test_a_large_dataset_is_read_in_part(writer, monkeypatch):
    monkeypatch.setattr(contents, "_MOST_FILES", 2)
    support.stream(
        writer, *([post(n + 10 * batch, "ballot") for n in range(10)] for batch in range(4))
    )
    reads, read = [], Folder.read
    monkeypatch.setattr(Folder, "read", lambda self, name: reads.append(name) or read(self, name))
    assert re.search(r"Counted in \d+ of the kept", section(writer, "What the posts are about"))
    assert sum(name.startswith("corpus/") for name in reads) == 2


def test_the_pieces_of_a_byte_level_tokenizer_are_readable():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [("Ġ", "c"), ("Ġc", "i"), ("Ġ", "p"), ("Ġ", "a")]
    pieces = [*alphabet, *map("".join, merges)]
    backend = Backend(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    files = {"tokenizer.json": backend.to_str().encode()}
    tokenizer = replace(support.preprocessing().tokenizer, files=files)
    shown = list(_readable_pieces(tokenizer, backend.encode("ciò😀").ids))
    assert shown == [("ci", True), ("ò", False), ("😀", False)]
