"""The page in headless Chromium, with the real commands behind it."""

import contextlib
import csv
import json
import re
import shutil
import subprocess
import zipfile
from importlib import resources

import psutil
import pyarrow.parquet as pq
import pytest

from tests.trainer.hub_models import TINY, downloaded
from tests.trainer.web import stand_ins
from tests.trainer.web.browser import Visitor, chromium, serving
from trainer.web.state import PageSettings

pytestmark = pytest.mark.extended
expect = pytest.importorskip("playwright.sync_api").expect

POSTS = (resources.files("configs") / "samples/posts-it.txt").read_text("utf-8").splitlines()
MARKUP = "<img src=x onerror=alert(1)> ${alert(2)} {{7*7}}"
PHONE = {"width": 390, "height": 800}
CLASSIFY = """
import json, sys, transformers
[answer] = transformers.pipeline("text-classification", sys.argv[1])(sys.argv[2])
print(json.dumps(answer))
"""


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    with chromium(path) as browser:
        yield browser


@contextlib.contextmanager
def visiting(browser, top, **environment):
    """The work folder is top/work."""
    (home := top / "home").mkdir()
    environment |= {"HOME": str(home), "TMPDIR": str(home)}
    with serving(top / "work", "--max_upload_mb=1", **environment) as server:
        visitor = Visitor(browser, server.url)
        visitor.server = psutil.Process(server.process.pid)
        expect(visitor.see(".preview, .notice").first).to_be_visible()
        yield visitor
        visitor.page.close()
    assert not list(home.iterdir()), "something was written outside the work folder"
    assert not visitor.dialogs
    assert not [url for url in visitor.requests if not url.startswith((server.origin, "data:"))]


def finished(visitor, name, state="done"):
    status = visitor.see(".status").filter(has_text=name)
    expect(status.locator(".state")).to_have_text(re.compile("done|failed"))
    assert status.locator(".state").inner_text() == state, visitor.see(".notice").all_inner_texts()


def download(visitor):
    with visitor.page.expect_download() as started:
        visitor.see("a.download").click()
    return started.value.path()


def curve_moves(visitor):
    curve = visitor.see(".chart").locator("polyline.train")
    expect(curve).not_to_have_attribute("points", curve.get_attribute("points"))


def stop(visitor, model):
    """Gives the step that it was saved at."""
    visitor.button("Stop").click()
    expect(visitor.see(".state")).to_have_text("stopped")
    step = json.loads((model / "metrics.jsonl").read_text().splitlines()[-1])["step"]
    assert (model / f"checkpoints/step-{step:08}").is_dir()
    return step


def write_table(path, header, posts):
    with path.open("w", encoding="utf-8", newline="") as file:
        rows = [(post, "lungo" if len(post) > 70 else MARKUP) for post in posts]
        csv.writer(file).writerows([header, *rows])
    return path


def test_from_a_published_model_to_a_labelled_table_and_an_export(browser, tmp_path, peer_python):
    foreign = "The weather is really nice today, so we are going to the beach with the children"
    train = write_table(tmp_path / "i miei.csv", ("scritto", "tema"), [foreign, *POSTS[:120]])
    test = write_table(tmp_path / "test.csv", ("scritto", "tema"), POSTS[120:])
    with visiting(browser, tmp_path, HF_HUB_CACHE=str(downloaded(TINY).parents[2])) as visitor:
        visitor.upload(train)
        expect(visitor.see(".refusal")).to_contain_text("“Text column”")
        visitor.choose("Text column", "scritto")
        visitor.enter("Start from", TINY[:-2])
        expect(visitor.see(".refusal")).to_contain_text(f"{TINY[:-2]} is not a folder, and")
        visitor.enter("Start from", TINY)
        visitor.choose("Keep languages", "Italian")
        expect(visitor.see(".warning")).to_contain_text("in other languages")
        expect(visitor.see(".preview td").first).to_have_text(POSTS[0])
        expect(visitor.see(".pieces").first).to_have_text(re.compile("^bu##ong##ior##no"))
        visitor.button("Prepare the dataset").dblclick()
        finished(visitor, "i-miei")
        expect(visitor.see(".vocabulary dd")).to_have_text("30,522")
        expect(visitor.see(".numbers")).to_contain_text("language")
        expect(visitor.see(".refusal")).to_have_count(0)
        with visitor.page.context.expect_page() as report:
            visitor.see("a.report").click()
        expect(report.value.locator("h1")).to_contain_text("of 121 records")
        report.value.close()

        visitor.button("Train on it").click()
        expect(visitor.field("Start from")).to_have_value(re.compile(f"^{TINY}"))
        for label, value in {"Steps": "2", "Batch": "2", "Name": "continued"}.items():
            visitor.type(label, value)
        visitor.button("Start training").click()
        finished(visitor, "continued")

        visitor.button("Fine-tune it").click()
        expect(visitor.field("Start from")).to_have_value("models/continued")
        visitor.enter("Start from", TINY)
        visitor.choose("Labelled table", "i-miei.csv")
        expect(visitor.field("Text column")).to_have_value("scritto")  # It came with the file.
        visitor.choose("Label columns", "tema")
        visitor.upload(test, "test_file")
        expect(visitor.field("Test table")).to_have_value("uploads/test.csv")
        visitor.choose("Text column", "scritto", of="test_file")
        visitor.button("Start fine-tuning").click()
        finished(visitor, "i-miei-tema")
        scores = json.loads((tmp_path / "work/models/i-miei-tema/scores.json").read_bytes())
        column = scores["test"]["columns"]["tema"]
        expect(visitor.see(".macro_f1 dd")).to_have_text(f"{column['macro_f1']:.3f}")
        expect(visitor.see(".baseline")).to_contain_text(f"{column['baseline']['macro_f1']:.3f}")
        expect(visitor.see(".classes td + td + td + td")).to_have_text(
            [f"{each['f1']:.3f}" for each in column["classes"].values()]
        )

        visitor.button("Label a table").click()
        visitor.upload(test)
        expect(visitor.field("Files")).to_have_value("uploads/test.csv")
        visitor.button("Label the table").click()
        finished(visitor, "test-labelled.csv")
        expect(visitor.see("#label-result")).to_contain_text("By models/i-miei-tema")
        rows = read_csv(download(visitor))
        assert [row["tema"] for row in rows].count("lungo") == column["classes"]["lungo"]["rows"]
        right = sum(row["label"] == row["tema"] for row in rows)
        assert right / len(POSTS[120:]) == pytest.approx(column["accuracy"])

        visitor.open("Try")
        expect(visitor.button("Classify")).to_be_visible()
        visitor.type("Text", " ")
        visitor.button("Classify").click()
        expect(visitor.see(".refusal")).to_have_text("Write a text first.")
        processes = []
        for text in (MARKUP, POSTS[0]):
            visitor.type("Text", text)
            visitor.button("Classify").click()
            expect(visitor.see("blockquote")).to_have_text(text)
            processes.append(set(visitor.server.children()))
        assert processes[0] == processes[1] != set(), "the model must stay loaded"
        assert not visitor.page.locator("img[src=x]").count()
        label, _, share = visitor.see(".bars tr").first.locator("> *").all_inner_texts()

        visitor.page.set_viewport_size(PHONE)
        visitor.button("Export for Hugging Face").click()
        expect(visitor.see("a.download")).to_be_in_viewport()
        zipfile.ZipFile(download(visitor)).extractall(tmp_path / "unpacked")
    command = [peer_python, "-I", "-c", CLASSIFY, tmp_path / "unpacked/i-miei-tema", POSTS[0]]
    theirs = json.loads(subprocess.check_output(command).splitlines()[-1])
    assert theirs["label"] == label
    assert 100 * theirs["score"] == pytest.approx(float(share[:-1]), abs=0.06)


def test_from_a_text_to_a_character_gpt_by_way_of_a_failure_and_a_stop(browser, tmp_path):
    book, model = tmp_path / "libro.txt", tmp_path / "work/models/gpt"
    book.write_text("\n---\n".join(POSTS), "cp1252", "ignore")
    with visiting(browser, tmp_path) as visitor:
        visitor.upload(book)
        expect(visitor.see(".warning")).to_contain_text(re.compile("of libro.txt.*“Encoding”"))
        visitor.button("More").click()
        visitor.field("Running text").check()
        visitor.choose("Tokenizer", "Characters")
        visitor.button("Prepare the dataset").click()
        finished(visitor, "libro", "failed")
        expect(visitor.see("#prepare-job .refusal")).to_contain_text("1 unreadable")
        visitor.choose("Encoding", "Windows-1252")
        expect(visitor.see(".pieces span").first).to_have_text("B")
        visitor.open("Result")
        visitor.button("Try again").click()
        expect(visitor.see(".state")).to_have_text("running")
        finished(visitor, "libro")
        assert [path.name for path in (tmp_path / "work/data").iterdir()] == ["libro"]

        visitor.button("Train on it").click()
        expect(visitor.field("Preset")).to_have_value(re.compile("gpt-nano"))
        visitor.button("Architecture").click()
        visitor.button("Optimizer").click()
        fields = {"Name": "gpt", "Steps": 100_000, "Batch": 4, "Layers": 1, "Width": 32}
        fields["Warm-up"] = 5
        for label, value in fields.items():
            visitor.type(label, str(value))
        visitor.button("Start training").click()
        expect(visitor.see(".state")).to_have_text("running")
        visitor.page.reload()
        curve_moves(visitor)
        expect(visitor.see(".left")).to_contain_text("Time left")
        first_stop = stop(visitor, model)
        visitor.button("Resume").dblclick(delay=100)
        curve_moves(visitor)
        assert stop(visitor, model) > first_stop
        visitor.button("Log and earlier runs").click()
        resumed = re.compile(f"Resuming from step {first_stop:,}")
        expect(visitor.field("Log(?! every)")).to_have_value(resumed)

        visitor.open("Try")
        # The end token is never among the five likeliest, so only Stop ends these.
        fields = {"Length": "1000000", "Samples": "3", "Top-k": "5", "Text": "a\n---\nb"}
        for label, value in fields.items():
            visitor.type(label, value)
        visitor.button("Generate").click()
        growing = visitor.see(".sample.growing")
        expect(growing).to_have_text([re.compile(r"^a\n---\nb[\s\S]{20}")] * 3)
        so_far, stop_was_at = growing.all_text_contents(), visitor.button("Stop").bounding_box()
        expect(growing.first).to_have_text(re.compile(rf"[\s\S]{{{len(so_far[0]) + 300}}}"))
        assert visitor.button("Stop").bounding_box() == stop_was_at
        visitor.button("Stop").click()
        kept = visitor.see(".sample:not(.growing)")
        expect(kept).to_have_count(3)
        assert all(map(str.startswith, kept.all_text_contents(), so_far))
        assert len(set(so_far)) == 3


@pytest.fixture
def visitor(browser, tmp_path, app):
    """Its datasets and models are stand-ins, each with a past job. The newest are `-2`."""
    work = app.folders.workdir
    for name in ("a", "a-2"):
        stand_ins.dataset(work / f"data/{name}", "packed")
        stand_ins.model(work / f"models/{name}", "bert-tiny")
        lines = stand_ins.metrics(range(1, 100_000, 999), "train")
        stand_ins.write(work / f"models/{name}", {"metrics.jsonl": lines})
        stand_ins.past_job(app.jobs, "prepare", f"data/{name}")
        stand_ins.past_job(app.jobs, "train", f"models/{name}")
    with visiting(browser, tmp_path) as visitor:
        yield visitor


def show_run(visitor, name):
    visitor.button("Log and earlier runs").click()
    visitor.choose("Run", re.compile(f"^{name}$"))
    expect(visitor.see(".status h2")).to_have_text(name)


def test_the_page_acts_on_what_it_shows(visitor, tmp_path):
    visitor.open("Train")
    expect(visitor.field("Dataset")).to_have_value("data/a-2")
    visitor.open("Prepare")
    visitor.open("Result")
    show_run(visitor, "a")
    visitor.button("Train on it").click()
    expect(visitor.field("Dataset")).to_have_value("data/a")
    show_run(visitor, "a")

    held, asks_about_the_text = [], re.compile(r'"models/a","Buongiorno')

    def hold(route):
        is_held = asks_about_the_text.search(route.request.post_data or "")
        held.append(route) if is_held else route.continue_()

    visitor.page.route("**/gradio_api/**", hold)
    with visitor.page.expect_request(lambda it: asks_about_the_text.search(it.post_data or "")):
        visitor.button("Try it").click()
    visitor.type("Text", "Il mio testo")  # A slow answer must leave what is typed meanwhile.
    with visitor.page.expect_response(lambda it: it.request == held[0].request):
        held[0].continue_()
    visitor.page.unroute("**/gradio_api/**")
    visitor.button("Fill the masks").click()
    expect(visitor.see(".refusal")).to_contain_text("nothing to fill")
    expect(visitor.field("Model")).to_have_value("models/a")

    visitor.open("Fine-tune")
    expect(visitor.field("Start from")).to_have_value("models/a-2")
    visitor.enter("Start from", "models/a")
    expect(visitor.field("Start from")).to_have_value("models/a")
    stand_ins.model(tmp_path / "work/models/newer", "bert-tiny")
    shutil.rmtree(tmp_path / "work/data/a")
    visitor.open("Prepare")
    expect(visitor.see(".refusal")).to_have_text("data/a has been moved or deleted.")
    visitor.open("Fine-tune")
    visitor.field("Start from").click()
    expect(visitor.page.get_by_role("option", name="models/newer")).to_be_visible()
    expect(visitor.field("Start from")).to_have_value("models/a")

    visitor.open("Train")
    visitor.page.set_viewport_size(PHONE)
    boxes = [label.bounding_box() for label in visitor.see(".chart text").all()]
    assert len(boxes) > 3
    assert all(box["height"] >= 12 and 0 <= box["x"] <= 390 - box["width"] for box in boxes)
    assert visitor.page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_uploads_keep_what_was_chosen_and_mistakes_are_explained(visitor, tmp_path):
    def upload(name, content):
        (tmp_path / name).write_bytes(content)
        visitor.upload(tmp_path / name)

    visitor.open("Result")
    upload("old.csv", "n,domanda,risposta\n1,perché no,perché sì\n".encode("cp1252"))
    expect(visitor.page.get_by_role("tab", name="Preview")).to_have_attribute(
        "aria-selected", "true"
    )
    visitor.choose("Encoding", "Windows-1252")
    visitor.choose("Text column", "risposta")
    visitor.button("More").click()
    visitor.choose("Normalization", "Light")
    visitor.type("Eval share", "0.2")
    expect(visitor.see(".preview td").first).to_have_text("perché sì")

    upload("empty.csv", b"")
    expect(visitor.see(".refusal")).to_have_text(
        "empty.csv is empty. Choose another file in “Files”."
    )
    upload("photo.png", b"\x89PNG\0")
    expect(visitor.see(".refusal")).to_contain_text("photo.png is a picture")
    upload("large.txt", b"a" * (2**20 + 1))
    expect(visitor.see(".toast-body")).to_contain_text(re.compile("exceed", re.I))
    upload("new.csv", "autore,text\nada,è Forlì\n".encode())
    expect(visitor.see(".preview td:first-child")).to_have_text(["perché sì", "è Forlì"])
    expect(visitor.see(".refusal")).to_have_count(0)
    expect(visitor.see(".token")).to_have_text(["uploads/old.csv", "uploads/new.csv"])
    for label, value in {"Normalization": "Light", "Eval share": "0.2"}.items():
        expect(visitor.field(label)).to_have_value(value)
    expect(visitor.field("Encoding", of="old.csv")).to_have_value("Windows-1252")
    expect(visitor.field("Encoding", of="new.csv")).to_have_value("UTF-8")
    assert len(list((tmp_path / "work/uploads").iterdir())) == 3

    visitor.type("Name", "../x")
    visitor.button("Prepare the dataset").click()
    expect(visitor.see(".fields .refusal")).to_contain_text("'../x' cannot be a name")
    visitor.type("Name", "x")
    expect(visitor.see(".fields .refusal")).to_have_count(0)
    visitor.enter("Files", "../large.txt")
    visitor.button("Prepare the dataset").click()
    expect(visitor.see(".fields .refusal")).to_contain_text("outside the folders")

    visitor.open("Settings")
    expect(visitor.field("Model folder")).to_have_value("models")
    visitor.type("Model folder", str(tmp_path))
    visitor.button("Save").click()
    expect(visitor.see(".refusal")).to_contain_text("outside the folders")
    visitor.type("Model folder", "models")
    visitor.field("cpu").check()
    visitor.button("Save").click()
    expect(visitor.see(".notice.good")).to_be_visible()
    visitor.page.reload()
    visitor.open("Settings")
    expect(visitor.field("cpu")).to_be_checked()


def test_files_that_differ_are_each_read_in_their_own_way(browser, tmp_path):
    old = "chi,cosa,quando\nada,perché no,01/02/2024\neva,città vuota,03/04/2024\n"
    (tmp_path / "old.csv").write_text(old, "cp1252")
    (tmp_path / "test.csv").write_text("text,chi\ncittà vuota,ugo\n", "utf-8")
    with zipfile.ZipFile(tmp_path / "new.zip", "w") as archive:
        archive.writestr("a.csv", "text,author\nè già sera,ugo\n")
    no_key = {"XDG_CONFIG_HOME": str(tmp_path / "config"), "RONDINE_AUTHOR_KEY": ""}
    with visiting(browser, tmp_path, **no_key) as visitor:
        visitor.page.set_viewport_size({"width": 1280, "height": 800})
        visitor.upload([tmp_path / "old.csv", tmp_path / "new.zip"])
        choices = {"Encoding": "Windows-1252", "Text column": "cosa", "Time column": "quando"}
        for label, option in choices.items():
            visitor.choose(label, option, of="old.csv")
        expect(visitor.see(".refusal")).to_contain_text("choose its “Date order”")
        visitor.choose("Date order", "Day first", of="old.csv")
        expect(visitor.see(".preview td").first).to_have_text("perché no")

        visitor.button("More").click()
        visitor.upload(tmp_path / "test.csv", "exclude")
        expect(visitor.field("Encoding", of="exclude")).to_have_value("UTF-8")
        visitor.choose("Normalization", "Light")
        visitor.choose("Tokenizer", "Characters")
        visitor.field("Files").focus()
        while not visitor.page.evaluate("document.activeElement.matches('button.primary')"):
            visitor.page.keyboard.press("Tab")
        expect(visitor.page.get_by_role("listbox").filter(visible=True)).to_have_count(0)
        visitor.page.keyboard.press("Enter")
        expect(visitor.see(".status")).to_be_in_viewport()
        finished(visitor, "old")
        expect(visitor.see(".remarks")).to_contain_text("author.key. Keep a copy")
    corpus = pq.read_table(tmp_path / "work/data/old/corpus").to_pylist()
    days = {row["text"]: row["created_at"] and str(row["created_at"].date()) for row in corpus}
    assert days == {"perché no": "2024-02-01", "è già sera": None}


def test_a_restart_is_said_on_the_old_page_and_a_lost_folder_on_the_new(browser, app):
    app.save_settings(PageSettings(model_folder=str(app.folders.extra[0]), device="cpu"))
    with serving(app.folders.workdir) as server:
        visitor = Visitor(browser, server.url)
        expect(visitor.see(".warning")).to_contain_text("“Model folder” in Settings is models")
        visitor.open("Settings")
        expect(visitor.field("cpu")).to_be_checked()
        expect(visitor.see("#disconnected")).to_have_count(0)
    expect(visitor.see("#disconnected")).to_contain_text("Open the address that it printed last")
    visitor.page.close()


def read_csv(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_from_no_labels_to_a_finding(browser, tmp_path):
    def press(*keys, on=None, then):
        on = on or visitor
        for key in keys:
            on.page.keyboard.press(key)
        expect(on.see(".annotator")).to_contain_text(then)

    def labels(name="posts-sheet.csv"):
        return [row["label"] for row in read_csv(exports / name)]

    exports = tmp_path / "work/exports"
    posts = write_table(tmp_path / "posts.csv", ("text", "tema"), POSTS)
    with visiting(browser, tmp_path, HF_HUB_CACHE=str(downloaded(TINY).parents[2])) as visitor:
        visitor.open("Sample")
        visitor.upload(posts)
        expect(visitor.field("Files")).to_have_value("uploads/posts.csv")
        visitor.type("Size", "60")
        visitor.button("Draw the sheet").click()
        finished(visitor, "posts-sheet.csv")
        visitor.button("Annotate it").click()
        expect(visitor.see(".annotator")).to_contain_text("Name the classes")
        visitor.type("Classes", f"lungo, {MARKUP}")
        press("Enter", then="1 lungo")
        press("1", "ArrowRight", "2", "ArrowLeft", "1", "2", then="Post 5 of 60")
        assert labels()[:5] == ["lungo", "", "lungo", MARKUP, ""]
        visitor.page.reload()
        expect(visitor.see(".annotator h2")).to_have_text("Post 5 of 60")

        other = Visitor(browser, visitor.url)
        other.open("Annotate")
        other.choose("Sheet", "posts-sheet.csv")
        other.see(".annotator blockquote").click()
        press("1", then="Post 6 of 60")
        press("2", on=other, then="changed elsewhere")
        assert labels()[4] == "lungo"

        visitor.button("Second coder").click()
        visitor.button("Make a copy").click()
        expect(visitor.field("Compare with")).to_have_value("exports/posts-sheet-copy.csv")
        other.enter("Sheet", "exports/posts-sheet-copy.csv")
        expect(other.see(".annotator")).to_contain_text("0 labelled")
        press(*"11122", on=other, then="5 labelled")
        other.page.close()

        sheet = read_csv(exports / "posts-sheet.csv")
        keys = ["1" if len(row["text"]) > 70 else "2" for row in sheet]
        press(*keys[5:], then="Posts without a label: 1")
        expect(visitor.see(".agreement dd")).to_have_text(["4", "75.0%", "0.533"])
        press("ArrowRight", keys[1], then="Every post has a label")

        visitor.button("Fine-tune on it").click()
        expect(visitor.field("Folds")).to_have_value("5")
        visitor.type("Folds", "2")
        visitor.enter("Start from", TINY)
        visitor.button("More").click()
        visitor.type("Epochs", "1")
        visitor.button("Start fine-tuning").click()
        finished(visitor, "posts-sheet")
        expect(visitor.see(".scores")).to_contain_text("cross-validation in 2 folds")

        visitor.button("Label a table").click()
        expect(visitor.field("Cross-fitted")).to_be_checked()
        expect(visitor.field("Files")).to_have_value("uploads/posts.csv")
        visitor.button("Label the table").click()
        finished(visitor, "posts-labelled.csv")

        visitor.button("Estimate shares").click()
        expect(visitor.see(".token")).to_have_text(["exports/posts-sheet.csv"])
        visitor.page.set_viewport_size(PHONE)
        visitor.button("Estimate the shares").click()
        finished(visitor, "posts-shares.csv")
        expect(visitor.see(".group")).to_have_text(f"all {len(POSTS)} posts, 60 labels")
        shares = [f"{float(row['share']):.1%}" for row in read_csv(exports / "posts-shares.csv")]
        expect(visitor.see("table.shares td:nth-child(2)")).to_have_text(shares)
        expect(visitor.see("img.shares")).not_to_have_js_property("naturalWidth", 0)
        assert visitor.page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
        assert not visitor.page.locator("img[src=x]").count()
