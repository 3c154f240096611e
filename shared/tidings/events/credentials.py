"""Recognises text that looks like a credential. docs/promises.md lists the patterns."""

import re

_START = r"(?<![A-Za-z0-9])"
_ASSIGNED = r"""["']?\s{0,3}[=:]\s{0,3}["']?[^\s"'*]{6,}"""

# Each pattern comes with lower-case text that all its matches contain. Looking for that text is
# many times cheaper than running the pattern, and nearly every event has none of it.
_PATTERNS = [
    (clue, re.compile(pattern, re.ASCII))
    for clue, pattern in [
        ("private key", r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY[\s\S]*"),
        ("eyj", r"(?<![\w-])eyJ[\w-]{8,}\.eyJ[\w-]{4,}\.[\w-]*"),
        ("bearer ", _START + r"(?i:bearer) (?=[\w.~+/-]{0,200}\d)[\w.~+/-]{16,}"),
        ("authorization", r"(?i:authorization: ?basic) [A-Za-z0-9+/]{8,}"),
        ("://", r"://[^\s/:@]{0,256}:[^\s/@]{1,256}@"),
        ("sk-", _START + r"sk-[\w-]{20,}"),
        ("k_live_", _START + r"[sr]k_live_\w{16,}"),
        ("whsec_", r"whsec_[A-Za-z0-9+/]{16,}"),
        ("akia", _START + r"AKIA[A-Z0-9]{16}"),
        ("asia", _START + r"ASIA[A-Z0-9]{16}(?![A-Za-z0-9])"),
        ("aiza", _START + r"AIza[\w-]{35}"),
        ("gh", _START + r"gh[opsur]_[A-Za-z0-9]{30,}"),
        ("github_pat_", r"github_pat_\w{30,}"),
        ("xox", _START + r"xox[abprs]-[A-Za-z0-9-]{10,}"),
        ("passw", r"(?i:passw(?:or)?d)" + _ASSIGNED),
        ("secret", r"(?i:secret(?:[_-]?(?:access[_-]?)?key)?)" + _ASSIGNED),
        ("key", r"(?i:api[_-]?key)" + _ASSIGNED),
        ("token", r"(?i:(?:access|refresh|auth)[_-]?token)" + _ASSIGNED),
    ]
]


def looks_like_credential(text: str) -> bool:
    lowered = text.lower()
    return any(pattern.search(text) for clue, pattern in _PATTERNS if clue in lowered)


def redact(text: str) -> str:
    """The text without anything that looks like a credential."""
    lowered = text.lower()
    for clue, pattern in _PATTERNS:
        if clue in lowered:
            text = pattern.sub("[redacted]", text)
    return text
