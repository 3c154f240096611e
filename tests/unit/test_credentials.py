import pytest

from tidings.events.credentials import looks_like_credential, redact

FILLER = "a1B2" * 10

CREDENTIALS = [
    f"-----BEGIN RSA PRIVATE KEY-----\n{FILLER}",
    f"eyJ{FILLER}.eyJ{FILLER}.{FILLER}",
    f"Bearer {FILLER}",
    f"Authorization: Basic {FILLER}",
    f"postgresql://app:{FILLER}@db/app",
    *(prefix + FILLER for prefix in ["sk-", "sk_live_", "whsec_", "AIza", "ghp_", "github_pat_"]),
    f"xoxb-{FILLER}",
    "AKIA" + FILLER[:16].upper(),
    "ASIA" + FILLER[:16].upper(),
    *(f"{name}={FILLER}" for name in ["PASSWORD", "client_secret", "api-key", "access_token"]),
    f'{{"password": "{FILLER}"}}',
]


@pytest.mark.parametrize("secret", CREDENTIALS)
def test_a_credential_is_recognised_and_redacted_inside_other_text(secret):
    text = f"failed with\n{secret} at noon"
    assert looks_like_credential(text)
    assert FILLER[:8].lower() not in redact(text).lower()
    assert looks_like_credential(f"令牌是{secret}")
    assert redact(text).startswith("failed with\n")


@pytest.mark.parametrize(
    "text",
    [
        "Your password was changed",
        "Password: ******",
        "task-0193c5a2-7e1f-7c3a-9b1e-5a2f7e1f7c3a",
        "0193c5a2-7e1f-7c3a-9b1e-5a2f7e1f7c3a",
        "https://example.com:8443/a@b",
        "the bearer of responsibilities",
        "auth0|a.b",
        "market_evt:" + "0a" * 16,
        "资产已召回",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert not looks_like_credential(text)
    assert redact(text) == text
