import io
import signal
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidings_services.knowledge.search import extraction
from tidings_services.knowledge.search.extraction import Format, format_by_content
from tidings_services.knowledge.search.extractor import Extractor
from tidings_services.knowledge.search.snippets import snippet_of
from tidings_services.knowledge.search.terms import analyse, terms_of


def pdf(*texts, content=None):
    """One page per text, or one page that draws `content`."""
    pages = [content] if content else [b"BT /F 12 Tf (%s) Tj ET" % t.encode() for t in texts]
    kids = b" ".join(b"%d 0 R" % (3 + 2 * n) for n in range(len(pages)))
    objects = [b"<</Type/Catalog/Pages 2 0 R>>"]
    objects.append(b"<</Type/Pages/Kids[%s]/Count %d>>" % (kids, len(pages)))
    for packed in map(zlib.compress, pages):
        objects.append(
            b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 99 99]/Contents %d 0 R/Resources"
            b"<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>>>" % (len(objects) + 2)
        )
        objects.append(
            b"<</Filter/FlateDecode/Length %d>>stream\n%s\nendstream" % (len(packed), packed)
        )
    file, table = b"%PDF-1.4\n", b"xref\n0 %d\n0000000000 65535 f \n" % (len(objects) + 1)
    for number, body in enumerate(objects, 1):
        table += b"%010d 00000 n \n" % len(file)
        file += b"%d 0 obj\n%s\nendobj\n" % (number, body)
    trailer = b"trailer<</Root 1 0 R/Size %d>>\nstartxref\n%d\n" % (len(objects) + 1, len(file))
    return file + table + trailer + b"%%EOF\n"


@pytest.fixture
def extractor():
    extractor = Extractor()
    yield extractor
    extractor.stop()


def read(extractor, data):
    return extractor.extract(io.BytesIO(data), format_by_content(data[:1024]))


def test_each_format_gives_its_visible_text(extractor):
    assert read(extractor, "\ufeffone\r\n二\r三".encode()) == ("indexed", "one\n二\n三")
    assert read(extractor, b"") == ("indexed", "")
    assert read(extractor, pdf("first", "second")) == ("indexed", "first\nsecond")
    status, text = read(
        extractor,
        b"<!DOCTYPE html><style>p{}</style><script>if (a<b) go('<p>x')</script><!-- note -->"
        b"<p class=x>un<b>broken</b> &amp; caf&eacute;</p><td>a</td><td>b",
    )
    assert (status, text.split()) == ("indexed", ["unbroken", "&", "café", "a", "b"])


def test_what_is_not_text_is_unreadable_and_the_next_file_is_read(extractor):
    for data in (b"caf\xe9", b"a\0b", "hi".encode("utf-16"), b"%PDF-1.4 junk", pdf("")):
        assert read(extractor, data) == ("unreadable", "")
    assert read(extractor, b"fine") == ("indexed", "fine")


def test_a_huge_file_is_cut_even_in_the_middle_of_a_character(extractor):
    status, text = read(extractor, "文".encode() * (extraction.MAX_TEXT_BYTES // 2))
    assert (status, len(text)) == ("partial", extraction.MAX_CHARACTERS)


def test_a_file_that_takes_too_long_is_unreadable_and_the_next_file_is_read():
    extractor = Extractor(seconds=1)
    try:
        endless = pdf(content=b"BT /F 12 Tf " + b"(a) Tj 1 1 Td " * 2_000_000 + b"ET")
        assert read(extractor, endless) == ("unreadable", "")
        assert read(extractor, b"fine") == ("indexed", "fine")
    finally:
        extractor.stop()


def test_a_child_that_is_ended_from_outside_does_not_condemn_the_file(extractor):
    read(extractor, b"first")
    extractor._child[0].send_signal(signal.SIGKILL)
    with pytest.raises(OSError, match="status -9"):
        extractor.extract(io.BytesIO(b"fine"), Format.TEXT)
    assert read(extractor, b"fine") == ("indexed", "fine")


@given(st.lists(st.sampled_from(["数据", "库", "文" * 700, "word ", "\n", "。", "ab c" * 200])))
def test_cutting_into_passages_loses_no_term(parts):
    text = "".join(part + " " * (part[-1] == "c") for part in parts)
    sections, _ = analyse(text)
    assert set(terms_of(text)) <= set(" ".join(sections).split())


def test_a_snippet_shows_the_stretch_with_most_terms_in_whole_words():
    passage = "alpha " + "filler " * 60 + "Alpha and\nomega " + "filler " * 60
    words = snippet_of(passage, {"alpha", "omega"}).removeprefix("…").removesuffix("…").split()
    assert [word for word in words if word != "filler"] == ["Alpha", "and", "omega"]
    assert len(words) < 35
