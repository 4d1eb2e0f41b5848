import gzip

import pytest

from beam_pipelines.core.reading.posts import Post
from beam_pipelines.errors import UserError
from tests.beam_pipelines.core.reading.support import labelled, parquet, read, texts, workbook

POSTS = ["oggi piove, ma poco", 'ha detto "no" a tutti', "va bene così"]
BODY = '1,"oggi piove, ma poco"\n2,"ha detto ""no"" a tutti"\n3,va bene così\n'

SAME_TABLE = {
    "clean": "id,text\n" + BODY,
    "mark and returns": "\ufeff" + ("id,text\n" + BODY).replace("\n", "\r\n"),
    "lone returns": ("id,text\n" + BODY).replace("\n", "\r"),
    "padded name": "ID, Tweet Text \n" + BODY,
    "compound name": "n,cleanText\n" + BODY,
    "index column": ",text\n" + BODY,
    "title": "Tweets\n\nid,text\n" + BODY,
    "padded title": "Tweets,\nExported:,today\n,\nid,text\n" + BODY,
    "empty rows": "\nid,text\n,\n\n" + BODY + ",\n \n",
    "no header": BODY,
    "code fence": "```csv\nid,text\n" + BODY + "```\n",
    "header again": "id,text\n" + BODY.replace("3,", "\ufeffid,text\n3,"),
    "separator hint": "sep=,\nid,text\n" + BODY,
    "backslashes": "id,text\n" + BODY.replace('""', '\\"'),
    "spaces": "id, text\n" + BODY.replace("1,", "1, ").replace("2,", "2, ").replace("3,", "3, "),
    "semicolons": 'id;text\n1;oggi piove, ma poco\n2;"ha detto ""no"" a tutti"\n3;va bene così',
    "bars": "id|text\n" + "".join(f"{n}|{post}\n" for n, post in enumerate(POSTS)),
    "tabs, labels, no header": "".join(f"{post}\tpos\n" for post in POSTS),
    "dates, no header": "".join(f"{n} March 2024;{post}\n" for n, post in enumerate(POSTS, 1)),
    "count column": "tweets,text\n" + BODY,
}


@pytest.mark.parametrize("name", ["posts.csv", "posts.txt"])
@pytest.mark.parametrize("data", SAME_TABLE.values(), ids=SAME_TABLE)
def test_a_table_however_it_was_saved(data, name):
    assert texts(data, name) == POSTS


def test_each_file_is_read_by_its_own_header():
    assert read("id,lang, Tweet Text\n7,it,uno\n", "a.csv") == [Post(2, "7", "uno", "it")]
    assert read("TEXT,tweet_id\ndue,8\n", "b.csv") == [Post(2, "8", "due")]


def test_line_breaks_in_quotes_and_positions():
    data = 'id,text\r\n1,"a\r\n\r\nb"\r\n2,c\rd\r\n3,\r\n'
    assert read(data) == [Post(2, "1", "a\n\nb"), Post(5, "2", "c\rd"), Post(6, "3", "")]


@pytest.mark.parametrize("header", ["text\n", "Export\n\ntext\n", ""])
def test_one_column_keeps_its_commas(header):
    data = header + 'oggi piove, ma poco\n"ha detto ""no"" a tutti"\nva bene così\n'
    assert texts(data, "a.csv") == POSTS


def test_tabs_without_quoting():
    posts = ['"apre e non chiude', "niente", 'chiude"', '"due" parole']
    assert texts("id\ttext\n" + "".join(f"1\t{post}\n" for post in posts)) == posts


def test_backslashes_are_text_unless_they_escape():
    assert texts('id,text\n1,"a\\"\n2,"b\\\\c"\n') == ["a\\", "b\\\\c"]
    assert texts('id,text\n1,"\\"a\\" ¯\\_(ツ)_/¯"\n') == ['"a" ¯\\_(ツ)_/¯']
    late = "id,text\n" + "1,uno\n" * 20_000 + '2,"\\"due\\", tre"\n'
    assert texts(late)[-1] == '"due", tre'


@pytest.mark.parametrize("row", ['2,"mai chiusa', "2,una, virgola", "2", '2,"a"b"'])
def test_a_broken_row_costs_only_itself(row):
    data = f'id,text\n1,uno\n{row}\n3,tre\n4,"quattro"\n'
    assert texts(data, "a.csv") == ["uno", "<unreadable>", "tre", "quattro"]
    assert [record.position for record in read(data, "a.csv")] == [2, 3, 4, 5]


def test_quotes_that_never_pair_are_refused_not_reread_for_ever():
    with pytest.raises(UserError, match="not closed"):
        read("id,text\n" + "1,uno\n" * 300 + 'a","b\n' * 5000, "a.csv")


def test_a_label_that_is_a_usual_name_is_not_a_header():
    data = "".join(f"tweet\t{post}\n" for post in POSTS)
    assert texts(data, "a.tsv") == POSTS


@pytest.mark.parametrize("header", ["id,text\n", ""])
def test_a_book_in_one_cell(header):
    book = "Era una notte buia, e tempestosa.\n" * 40_000
    assert texts(f'{header}1,"{book}"\n', "a.csv") == [book]


@pytest.mark.parametrize(
    ("data", "listed"),
    [
        ("id,text,content\n1,a b,c d\n", "1 'id', 2 'text', 3 'content'"),
        ("text,text\na,b\n", "1 'text', 2 'text'"),
        ("n,domanda,risposta\n1,che ore sono,sono le tre\n", "2 'domanda', 3 'risposta'"),
        ("1,che ore sono,sono le tre\n2,come stai oggi,sto molto bene\n", "2 'che ore sono'"),
    ],
)
def test_an_unclear_text_column_lists_the_columns(data, listed):
    with pytest.raises(UserError, match=f"a.csv: .*--text_field.*{listed}"):
        read(data, "a.csv")


def test_text_field_by_name_or_number():
    data = "n,domanda,La Risposta\n1,che ore sono,le tre\n"
    assert texts(data, "a.csv", text_field="la_risposta") == ["le tre"]
    assert texts(data, "a.csv", text_field="2") == ["che ore sono"]
    assert texts(BODY, "a.csv", text_field="2") == POSTS
    for wrong in ("txt", "0", "4"):
        with pytest.raises(UserError, match=f"no column is called '{wrong}'.*2 'domanda'"):
            read(data, "a.csv", text_field=wrong)


def test_ids_that_a_spreadsheet_rounded_are_not_ids():
    assert read("id,text\n1.60923E+18,uno\n") == [Post(2, None, "uno")]
    assert read("id,text\n12.0,uno\n") == [Post(2, "12", "uno")]


def test_workbook_sheets():
    first = [["Export"], [], ["id", "Text"], [1.0, "a_x000D_\nb"], [], [2, 42, "nota"], [3]]
    data = workbook([], first, [["text"], ["c"]], [["Note varie"]])
    *posts, notes = read(data)
    assert posts == [Post(4, "1", "a\nb"), Post(6, "2", "42"), Post(7, "3", ""), Post(9, None, "c")]
    assert notes.reason == "not_a_post"
    assert read(gzip.compress(data))[:-1] == posts


def test_parquet():
    data = parquet(tweets=[1, 2, 3], id=[2**60, None, 3], content=[b"a", None, b"\xe8"])
    assert read(data)[:2] == [Post(1, str(2**60), "a"), Post(2, None, "")]
    assert texts(data)[2] == "<unreadable>"
    with pytest.raises(UserError, match="cut off"):
        read(data[:-9])


@pytest.mark.parametrize(
    "data",
    [
        b"Label;text;content\n1;uno;due\n",
        workbook([["Label", "text", "content"], [1, "uno", "due"]]),
        parquet(Label=[1.0], text=["uno"], content=["due"]),
    ],
    ids=["csv", "xlsx", "parquet"],
)
def test_rows_carry_other_columns(data):
    (post,) = labelled(data, "a", ["label", "3"])
    assert (post.text, post.fields) == ("uno", ("1", "due"))
    with pytest.raises(UserError, match=r"'classe'.*1 'Label'"):
        labelled(data, "a", ["classe"])


def test_plain_text_has_no_labels():
    with pytest.raises(UserError, match="no column 'label'"):
        labelled(b"un post\n", "a.txt", ["label"])


def test_stray_quotes_far_down_an_unquoted_tsv_join_no_rows():
    posts = [f"post numero {n}" for n in range(300)] + ['"La vita', "è bella", 'davvero"', "fine"]
    rows = "".join(f"{n}\t{post}\n" for n, post in enumerate(posts))
    assert texts(f"id\ttext\n{rows}", "a.tsv") == posts


def test_a_post_that_spells_a_column_name_is_no_header():
    posts = ["ciao a tutti", "che bella giornata", "message", "altro post qui"]
    assert texts("\n".join(posts), "a.csv") == posts


MANY = [f"il post numero {n} di oggi" for n in range(12)]
NUMBERED = "".join(f"{n},{post}\n" for n, post in enumerate(MANY))
LABELLED = "".join(f"{post},{'pos' if n % 2 else 'neg'}\n" for n, post in enumerate(MANY))
SIGNED = "".join(f"utente_{chr(97 + n)},{post}\n" for n, post in enumerate(MANY))


@pytest.mark.parametrize(
    ("first", "row", "body", "number"),
    [
        ("ciao ragazzi", "piero,{}", SIGNED, None),
        ("first tweet", "piero,{}", SIGNED, None),
        ("Buongiorno", "utente_0,{}", SIGNED, None),
        ("Buongiorno", "piero,{}", SIGNED, "2"),
        ("che bella giornata", "NA,{}", NUMBERED, None),
        ("Buona domenica", "{},neutro", LABELLED, None),
    ],
    ids=["two words", "like a name", "a handle", "by number", "no number", "a rare label"],
)
def test_a_table_with_no_header_keeps_its_first_post(first, row, body, number):
    assert texts(f"{row.format(first)}\n{body}", "a.csv", text_field=number) == [first, *MANY]


@pytest.mark.parametrize("title", ["Tweets,March 2024", "Survey export,March", "Date:,2024-03-01"])
@pytest.mark.parametrize(
    ("table", "number"),
    [
        ("id,text\n" + NUMBERED, None),
        ("text,label\n" + LABELLED, None),
        ("post,tema\n" + LABELLED, None),
        ("id,scritto\n" + NUMBERED, "2"),
        ("scritto,label\n" + LABELLED, "1"),
    ],
    ids=["numbers", "labels", "a rarer name", "an unusual name", "one beside labels"],
)
def test_a_title_as_wide_as_its_table_is_no_header(title, table, number):
    assert texts(f"{title}\n{table}", "a.csv", text_field=number) == MANY


@pytest.mark.parametrize("title", ["Survey export,March", "Survey export,March,"])
def test_a_title_above_a_table_with_no_header(title):
    assert texts(title + "\n" + NUMBERED.replace("\n", ",pos\n"), "a.csv") == MANY


def test_unusual_names_over_labels_of_several_words_are_a_header():
    table = "scritto,tema\n" + LABELLED.replace(",neg", ",non mi piace").replace(
        ",pos", ",mi sta bene"
    )
    assert texts(table, "a.csv", text_field="1") == MANY
