"""Encoding detection for text with few non-ASCII characters."""

import pytest

from inlier._io import sources
from inlier._io.options import TableError


def build_csv(words, rows=400):
    """Build mostly ASCII CSV text whose last rows contain `words`."""
    cells = ["ok"] * rows + words * 3
    return "x,word\n" + "".join(f"{i * 1.37:.2f},{cell}\n" for i, cell in enumerate(cells))


@pytest.mark.parametrize(
    ("words", "encoding"),
    [
        *((words.split(), "gbk") for words in ("男 女", "是 否", "故障", "高 中 低", "A线 B线", "1号泵")),
        *((words.split(), "cp1252") for words in ("°C", "µm", "température", "Größe Süd", "€", "NÃO")),
        (["男", "女"], "utf-8"),
        (["é"], "utf-8-sig"),
        (["温度"], "utf-16"),
    ],
)
def test_encoding_is_detected_from_few_non_ascii_words(read_content, words, encoding):
    assert (
        read_content(build_csv(words).encode(encoding)).parse_categories("word")[-len(words) :].tolist()
        == words
    )


def test_encoding_is_detected_in_a_later_block(read_content, monkeypatch):
    monkeypatch.setattr(sources, "BLOCK_SIZE_BYTES", 2001)
    table = read_content(build_csv(["故障"]).encode("gbk"))
    assert (table.parse_categories("word")[-1], table.encoding) == ("故障", "gb18030")


@pytest.mark.parametrize("words", [["Süd"], ["男", "女"], ["温度", "压力"]])
@pytest.mark.parametrize("stray", [b"\xe9", b"20\xb0C"])
def test_invalid_utf8_byte_is_reported(read_content, words, stray):
    with pytest.raises(TableError, match=r"not all utf-8 text: see the line '9.5,.*--encoding"):
        read_content(build_csv(words).encode() + b"9.5," + stray + b"\n")


def test_gbk_that_is_valid_utf8_emits_a_note(read_content):
    assert "gives 'Ů' (see --encoding)" in read_content(build_csv(["女"]).encode("gbk")).notes[0]
    for word in "Süd", "°C", "女", "Łódź", "норма":
        assert not read_content(build_csv([word]).encode()).notes


def test_encoding_option_overrides_detection(read_content):
    assert "gives 'Süd' (see --encoding)" in read_content(build_csv(["Süd"]).encode("cp1252")).notes[0]
    assert (
        read_content(build_csv(["жар"]).encode("cp1251"), encoding="cp1251").parse_categories("word")[-1]
        == "жар"
    )
    with pytest.raises(TableError, match="is unknown"):
        read_content("a\n1\n", encoding="klingon")


@pytest.mark.parametrize(
    ("word", "preferred_encoding"), [("女", "gb18030"), ("жар", "cp1251"), ("Süd", "cp1252")]
)
def test_preferred_encoding_applies_unless_another_is_detected(read_content, word, preferred_encoding):
    for encoding in (preferred_encoding, "utf-8", "utf-16"):
        assert (
            read_content(
                build_csv([word], 2).encode(encoding), usual_encoding=preferred_encoding
            ).parse_categories("word")[-1]
            == word
        )
