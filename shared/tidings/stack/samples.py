"""The folder of documents that `tidings up --demo` lets the knowledge service scan."""

from pathlib import Path

FOLDER = "handbook"

_DOCUMENTS = {
    "Recalls.md": "# Recalls\n\nA recall is final. The publisher hears of it, but not why.\n",
    "On call/Night shift.txt": "When a backlog grows, check that the broker is up.\n",
    "入门.md": "# 入门\n\n资产被召回后，发布者会收到通知。\n",
}


def sample_settings(data_dir: Path) -> dict[str, str]:
    """Writes the folder once, so that a user's edits stay, and returns the settings for it."""
    root = data_dir / "sources"
    if not (root / FOLDER).exists():
        for name, text in _DOCUMENTS.items():
            path = root / FOLDER / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
    return {"TIDINGS_SCAN_ENABLED": "true", "TIDINGS_SCAN_ROOT": str(root)}
