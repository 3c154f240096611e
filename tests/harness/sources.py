"""Sources on disk, for the knowledge service to scan."""

import json
import os
import tempfile
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from tidings_services.knowledge.settings import ScanSettings
from tidings_services.knowledge.sources.reader import read_source
from tidings_services.knowledge.sources.readings import Kind, Location, SourceError

AT = "2025-01-01T00:00:00Z"


def write_folder(path, files):
    """`files` maps a relative path to its text or bytes. Other files stay."""
    path = Path(path)
    path.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def jsonl(lines):
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)


def write_snapshot(path, items, history=()):
    """Writes the files, a manifest, and a ledger that agrees with it, after the `history` lines.

    An item is a dict with `id`, and optionally `revision` ("1"), `status` ("downloaded",
    "over_limit" or "removed"), `content`, `local_path` (files/ID.md) and other manifest fields.
    """
    files, manifest, ledger = {}, [], list(history)
    for item in items:
        line = {"revision": "1", "status": "downloaded", "local_path": f"files/{item['id']}.md"}
        line |= item
        content = line.pop("content", f"Text of {item['id']}")
        event = line["status"]
        ledger.append({"id": line["id"], "event": event, "revision": line["revision"], "at": AT})
        if event == "downloaded":
            content = content.encode() if isinstance(content, str) else content
            files[line["local_path"]] = content
            manifest.append({"size_bytes": len(content)} | line)
        elif event == "over_limit":
            manifest.append({"size_bytes": 10**9} | line)
    metadata = {"manifest.jsonl": jsonl(manifest), "ledger.jsonl": jsonl(ledger)}
    return write_folder(path, files | metadata)


def write_large_snapshot(path):
    """613 items (559 downloaded, 54 over the limit with no file) and 1,093 ledger lines."""
    items = [
        {"id": f"doc-{n}", "revision": "2", "status": "downloaded" if n < 559 else "over_limit"}
        for n in range(613)
    ]
    items += [{"id": f"gone-{n}", "status": "removed"} for n in range(40)]
    earlier = items[:400] + items[613:]
    history = [{"id": i["id"], "event": "downloaded", "revision": "1", "at": AT} for i in earlier]
    return write_snapshot(path, items, history)


def fingerprint(path):
    """The names, bytes and modification times of a tree."""
    return {
        str(entry.relative_to(path)): (
            entry.read_bytes() if entry.is_file() and not entry.is_symlink() else None,
            entry.lstat().st_mtime_ns,
        )
        for entry in [Path(path), *Path(path).rglob("*")]
    }


def location(path, kind="folder", manifest="manifest.jsonl", ledger="ledger.jsonl"):
    return Location(Kind(kind), str(path), manifest, ledger)


def read(root, where, after=None, stop=None, **settings):
    """Reads a source as a scan does, with the stamps of the reading `after`."""
    stamps = {seen.path: (seen.stamp, seen.revision) for seen in after.observed} if after else {}
    settings = ScanSettings(scan_root=str(root), **settings)
    return read_source(settings, where, stamps, stop or threading.Event())


def refused(function, *arguments, **options):
    """The code and reason of the `SourceError` that the call must raise."""
    with pytest.raises(SourceError) as raised:
        function(*arguments, **options)
    return raised.value.code, str(raised.value)


def watch_opens(monkeypatch, before=None, after=None):
    """The names that get opened, other than as folders. The hooks run around each such open."""
    names, real = [], os.open

    def watched(name, flags, *rest, **options):
        if flags & os.O_DIRECTORY:
            return real(name, flags, *rest, **options)
        names.append(name)
        if before:
            before(name)
        descriptor = real(name, flags, *rest, **options)
        if after:
            after(name)
        return descriptor

    monkeypatch.setattr(os, "open", watched)
    return names


@contextmanager
def no_descriptor_leak():
    before = set(os.listdir("/dev/fd"))  # noqa: PTH208
    yield
    assert len(os.listdir("/dev/fd")) <= len(before)  # noqa: PTH208


@contextmanager
def unprivileged_root():
    """A scan root in which permissions count, even if the tests run as root."""
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        with tempfile.TemporaryDirectory() as root:
            yield Path(root).resolve()
    finally:
        os.seteuid(user)
