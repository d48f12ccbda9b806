"""Removal of credentials from saved programs, fingerprints and error messages."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

_SECRET_NAME = re.compile(r"(key|token|secret|password|credentials?|headers|extra_query)$", re.IGNORECASE)
_NESTED_NAME = re.compile(r"(api.?key|_token|secret|password|authorization)$", re.IGNORECASE)  # "key" may be data
_IN_URL = re.compile(r"(?<=://)[^/\s:@]*:[^/\s@]+(?=@)|(?<=[?&]key=)[^&\s'\"]+")
MIN_SECRET_LENGTH = 8  # redacting a placeholder such as "k" or "none" would damage ordinary text
_CONNECTION_NAME = re.compile(r"(headers|extra_query|cookies|credentials|token_provider|key_id|^client|^auth)$", re.I)
# In settings and in the environment, these names identify a credential whatever its value.
_UNAMBIGUOUS_NAME = re.compile(
    r"((api|access|secret|private|subscription).?key|(access|ad|api|auth|bearer|hf|refresh|session).?token"
    r"|_secret|_password|authorization)$",
    re.IGNORECASE,
)
# Elsewhere a name may also label data, so it identifies a credential only together with a key-like value.
_CREDENTIAL_LIKE_NAME = re.compile(
    r"(?!.*(cache|sort|primary|foreign|partition|idempotency|public).?key)"
    r".*(key|token|secret|passw(or)?d|credential|auth|authorization|header|cookie|jwt|\bsig|-signature)s?(_?\d+)?$",
    re.IGNORECASE,
)
_CLIENT_CREDENTIAL_NAME = re.compile(
    r"_*(\w*api_?key|(db_)?passw(or)?d|(client_)?secret|(access_|api_|auth_)?token)", re.IGNORECASE
)
_CLIENT_ADDRESS_NAMES = frozenset({"api_base", "base_url", "dsn", "endpoint", "host", "uri", "url"})
_URL_PARAMETER = re.compile(r"(?<=[?&])([\w.-]{1,64})=([^&#\s'\"]+)")
_URL_USER_INFO = re.compile(r"://(?:([^/\s:@]*):)?([^/\s@]+)@")
_KEY_FORMAT = re.compile(
    r"(?:[spr]k[_-]|gsk_|gh[pousr]_|github_pat_|glpat-|hf_|xox[a-z]-|AKIA|AIza|eyJ)(?=.*[A-Z\d])[\w.-]{12,}"
    r"|[\da-fA-F]{8}(?:-?[\da-fA-F]{4}){3}-?[\da-fA-F]{12,}"
)
# Frequent in random text, and rare in words, camelCase and numbered identifiers.
_IRREGULAR_BOUNDARY = re.compile(r"(?=[A-Za-z]\d|\d[A-Za-z]|[a-z][A-Z][A-Z]|[A-Z][A-Z][a-z])")
_HEX_LITERAL = re.compile(r"0x[\da-fA-F]{1,16}")
MIN_MASKED_LENGTH = 12  # a shorter value may also occur in unrelated data
MIN_MASKED_WORD_LENGTH = 20  # for a value without digits, which may be a placeholder such as "not-required"


def strip_credentials(value: Any, nested: bool = False) -> Any:
    """Return settings without their credentials. Run directories store a hash of the result, so it must not change."""
    if isinstance(value, Mapping):
        return {
            name: strip_credentials(item, True)
            for name, item in value.items()
            if not (isinstance(item, str) and _NESTED_NAME.search(str(name)) if nested else _SECRET_NAME.search(name))
        }
    if isinstance(value, list):
        return [strip_credentials(item, True) for item in value]
    return _IN_URL.sub("[hidden]", value) if isinstance(value, str) else value


def sanitize_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of an LM, embedder or predictor without credentials, headers and authenticated clients."""
    return dict(_strip_connections(strip_credentials(settings)))


def _strip_connections(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            name: item if name in ("response_format", "tools") else _strip_connections(item)  # these are schemas
            for name, item in value.items()
            if not (_CONNECTION_NAME.search(str(name)) or _is_credential(name, item))
        }
    if isinstance(value, list):
        return [_strip_connections(item) for item in value]
    return _hide_url_credentials(value) if isinstance(value, str) else value


def _hide_url_credentials(text: str) -> str:
    for start, end in sorted(_find_url_credentials(text, is_settings=True), reverse=True):
        text = f"{text[:start]}[hidden]{text[end:]}"
    return text


def _find_url_credentials(text: str, is_settings: bool = False) -> list[tuple[int, int]]:
    """Return the spans of the passwords and credential parameters of the URLs in `text`."""
    parameters = [
        match.span(2)
        for match in _URL_PARAMETER.finditer(text)
        if _CREDENTIAL_LIKE_NAME.match(match[1]) and (is_settings or is_key_like(match[2]))
    ]
    is_url = is_settings or " " not in text  # a URL in prose may have a placeholder password
    matches = _URL_USER_INFO.finditer(text)
    return parameters + [each.span(2) for each in matches if (each[1] is not None and is_url) or is_key_like(each[2])]


def is_key_like(text: str) -> bool:
    """Return whether `text` has the format of an API key or a UUID, or is a random string rather than words."""
    if len(text) < MIN_SECRET_LENGTH or not text.isascii() or re.search(r"\s|://", text):
        return False
    segments = re.findall(r"[A-Za-z\d]{8,}", _HEX_LITERAL.sub("-", text))
    return bool(_KEY_FORMAT.fullmatch(text)) or sum(len(_IRREGULAR_BOUNDARY.findall(each)) for each in segments) >= 3


def find_credential_attributes(attributes: Mapping[str, Any], is_client: bool) -> list[str]:
    """Return the names of the string attributes that are credentials.

    Args:
        attributes: The attributes of one object.
        is_client: Whether the object is known to be a client. One with an attribute such as `host` also counts.
    """
    is_client = is_client or not _CLIENT_ADDRESS_NAMES.isdisjoint(attributes)
    return [
        name
        for name, value in attributes.items()
        if isinstance(name, str) and isinstance(value, str) and _CREDENTIAL_LIKE_NAME.match(name)
        if is_key_like(_strip_scheme(value))
        or (is_client and _CLIENT_CREDENTIAL_NAME.fullmatch(name))
        or any(value == text and _is_credential(variable, text) for variable, text in os.environ.items())
    ]


def find_secrets(values: Mapping[Any, Any], is_settings: bool = False) -> set[bytes]:
    """Return the encoded credentials in `values` that are distinctive enough to be masked wherever they occur.

    Args:
        values: Any mapping. The items of a container, such as `headers`, are judged by the container's name.
        is_settings: Whether `values` is the environment or the settings of an LM, an embedder or a client.
    """
    secrets = set()
    for name, value in values.items():
        if is_settings and isinstance(value, str):
            secrets |= {value[start:end] for start, end in _find_url_credentials(value, is_settings)}
        if isinstance(name, str) and _CREDENTIAL_LIKE_NAME.match(name):
            items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
            texts = [_strip_scheme(item) for item in items if isinstance(item, str)]
            secrets |= {
                each for each in texts if is_key_like(each) or (is_settings and _is_credential(f"_{name}", each))
            }
    return {
        secret.encode(errors="surrogatepass")
        for secret in secrets
        if " " not in secret
        and len(secret) >= (MIN_MASKED_LENGTH if re.search(r"\d", secret) else MIN_MASKED_WORD_LENGTH)
    }


def mask_secrets(content: bytes, secrets: Iterable[bytes]) -> bytes:
    """Return `content` with one asterisk for each byte of `secrets` and of the credentials in URLs."""
    if b"://" in content:
        for start, end in _find_url_credentials(content.decode("ascii", errors="replace")):  # one character per byte
            content = content[:start] + b"*" * (end - start) + content[end:]
    for secret in secrets:
        content = content.replace(secret, b"*" * len(secret))
    return content


def _strip_scheme(text: str) -> str:
    return re.sub(r"^(Bearer|Basic|Token) ", "", text)


def _is_credential(name: Any, value: Any) -> bool:
    return isinstance(value, str) and isinstance(name, str) and bool(_UNAMBIGUOUS_NAME.search(name))


class CredentialRedactor:
    """Collects the credentials of the environment and of LMs, which providers and user code quote in errors."""

    def __init__(self) -> None:
        self._values: frozenset[str] = frozenset()
        self.add_settings(os.environ)

    def add_settings(self, settings: Mapping[str, Any]) -> None:
        for name, value in settings.items():
            if _SECRET_NAME.search(name):
                texts = value.values() if isinstance(value, Mapping) else [value]
                self._values |= {word for text in texts for word in str(text).split() if len(word) >= MIN_SECRET_LENGTH}

    def redact(self, text: str) -> str:
        for value in sorted(self._values, key=len, reverse=True):
            text = text.replace(value, "[hidden]")
        return _hide_url_credentials(_IN_URL.sub("[hidden]", text))
