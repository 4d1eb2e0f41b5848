"""The order of cleaning's steps."""

from beam_pipelines.core.cleaning import Cleaner
from beam_pipelines.core.normalizers.normalizer import NormalizerSettings
from beam_pipelines.core.reading.posts import Post
from beam_pipelines.core.reading.raw_blocks import to_blocks
from beam_pipelines.core.records.schema import RecordSettings
from beam_pipelines.core.settings import Settings


def test_foreign_posts_are_dropped_before_normalizing_and_short_ones_after(monkeypatch):
    normalized = []

    def normalize(_, raws):
        normalized.extend(filter(None, raws))
        return [raw.replace("!", "").strip() for raw in raws]

    monkeypatch.setattr(Cleaner, "normalize", normalize)
    texts = {"a good day": "en", "buon giorno a tutti": "it", "!!!": "it", "ciao": "it"}
    posts = [Post(1, text, text, language=language) for text, language in texts.items()]
    (raw,) = to_blocks(("in", post) for post in posts)
    settings = Settings(RecordSettings(), "none", 0, min_words=2, keep_languages=("it",))

    block = Cleaner(NormalizerSettings(), None, settings).clean(raw)

    assert normalized == ["buon giorno a tutti", "!!!", "ciao"]
    assert block["reason"].to_pylist() == ["language", None, "empty", "too_short"]
