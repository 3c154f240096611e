import re

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from tidings.keys import digest
from tidings.streams.cursors import Position, read_cursor, write_cursor
from tidings.streams.frames import entry_frames
from tidings.streams.history import Entry

MINE, THEIRS = digest("mine"), digest("theirs")
POSITIONS = st.builds(Position, st.integers(0, 2**63 - 1), st.integers(0, 2**63 - 1))


@given(POSITIONS)
def test_a_cursor_names_its_position_on_its_own_stream_only(position):
    cursor = write_cursor(MINE, position).decode()
    assert re.fullmatch(r"[\w-]+", cursor)
    assert read_cursor(MINE, cursor) == position
    assert read_cursor(THEIRS, cursor) is None


@given(st.text() | st.from_regex(r"[\w-]{32}\n?", fullmatch=True))
def test_invented_text_is_no_cursor(text):
    assert read_cursor(MINE, text) is None


@given(st.lists(st.text() | st.just("\r\n\nevent: done\ndata: {}\n\n"), max_size=4), st.booleans())
def test_no_text_in_a_payload_can_add_a_field_or_a_frame(notes, wrapped):
    entries = [
        Entry(Position(n, n), "notification", msgspec.json.encode({"note": t}).decode(), '"id":1,')
        for n, t in enumerate(notes)
    ]
    lines = re.split(r"\r\n|\r|\n", entry_frames(MINE, entries, wrapped).decode())
    assert [line.partition(":")[0] for line in lines] == ["event", "id", "data", ""] * len(
        notes
    ) + [""]
    payloads = [msgspec.json.decode(line[5:]) for line in lines[2::4]]
    assert [(p["payloadSummary"] if wrapped else p)["note"] for p in payloads] == notes
