"""Patterns of secrets, contact details, identifiers and dates. Each runs in time linear in the text."""

import calendar
import re
from collections.abc import Iterator

from dspy_l2i.program.credentials import is_key_like
from dspy_l2i.proposal.common_words import COMMON_WORDS
from dspy_l2i.proposal.tokenization import HAN, LETTER, Span, fold_case

_START, _END = rf"(?<!{LETTER})", rf"(?!{LETTER})"
_STREET = "(?:street|st|road|rd|avenue|ave|lane|ln|drive|boulevard|blvd|court|terrace|crescent|square|way)"
_CONFIDENTIAL = re.compile(
    rf"""{_START}(?:
      (?:{LETTER}|[_.+-]){{1,64}}@[a-z\d-]{{1,63}}(?:\.[a-z\d-]{{1,63}}){{1,8}}  # email address
    | (?:[a-z]{{2,12}}://|www\.|(?:[a-z\d-]{{1,63}}\.){{1,8}}[a-z]{{2,12}}/)[!#-&*-;=?-Z_a-z~]*[a-z\d]  # URL
    | @[a-z_][a-z\d_.]{{1,30}}[a-z\d]  # handle
    | (?:\d{{1,3}}\.){{3}}\d{{1,3}} | (?:[\da-f]{{0,4}}:){{3,7}}[\da-f]{{1,4}}  # IP or MAC address
    | [a-z]{{2}}\d\d(?:\ ?[a-z]{{4}})?(?:\ ?\d){{10,30}}  # IBAN
    | (?:(?:sk|pk|rk)[_-](?:live|test|proj|ant)[_-]|gh[pousr]_|xox[a-z]-|hf_|glpat-)[a-z\d_-]{{8,}}  # API key
    | (?-i:(?:AKIA|AIza|eyJ)[A-Za-z\d_.-]{{12,}}[A-Za-z\d])  # cloud key or JWT
    | (?=[a-z]{{0,64}}\d)(?=\d{{0,64}}[a-z])[a-z\d]{{20,}}  # random token
    | \d{{1,5}}[a-z]?\ (?:(?!(?:the|an?|to|on|of|in|per)\ ){LETTER}{{2,20}}\ ){{1,3}}{_STREET}  # street address
    | {LETTER}{{2,30}}[ -]?(?:straße|strasse|str\.|weg|platz|gasse|allee|straat)\ \d{{1,4}}[a-z]?
    | (?:\d{{1,4}},?\ )(?:rue|avenue|boulevard)(?:\ {LETTER}{{1,20}}){{1,2}}
    | (?:calle|avenida|rua|ул\.|улиц{LETTER})(?:\ {LETTER}{{1,20}}){{1,3}},?\ \d{{1,4}}
    | [{HAN}]{{2}}[路街道巷]\d{{1,5}}[号號] | \d{{1,2}}丁目[\d-]{{1,8}}
    | [a-z]{{1,2}}\d[a-z\d]?\ \d[a-z]{{2}} | [a-z]\d[a-z]\ \d[a-z]\d  # British or Canadian postcode
    ){_END}""",
    re.IGNORECASE | re.VERBOSE,
)
_LONG_NUMBER = re.compile(rf"{_START}(?<!{LETTER}[_-])[+(]{{0,2}}\d(?:[ ()./-]{{0,2}}\d){{6,}}")  # phone, card or ID
_ROUND_NUMBER = r"(?:\d{1,3}0{3,}|\d{1,3}(?:[ .]000)+|\d\d?[ .]\d{3}[ .]000)"
_QUANTITY = re.compile(
    rf"(?:(?:\d{{1,3}}0|{_ROUND_NUMBER}) ?- ?)?{_ROUND_NUMBER}|(?!\d{{3}}\.\d{{7}}$)\d+\.\d+"
    r"|\d{1,3}0-\d{1,4}0|(?:19|20)\d\d[/-](?:19|20)\d\d"
)
_KEY_CANDIDATE = re.compile(r"[A-Za-z\d][A-Za-z\d/+_-]{18,}[A-Za-z\d]")
_CODE = re.compile(rf"{LETTER}+(?:[_/-]{LETTER}+)*")
_ORDINARY_CODE = re.compile(r"\d{1,3}(?:[/-]\d{1,3})?-?\D*|(?:19|20)\d\ds?|\d\d?0+|\D{1,4}\d|\D+-\d")
_DOMAIN_OR_STREET = re.compile(
    rf"{_START}(?:(?:[a-z\d-]{{1,63}}\.){{1,8}}(?:com|org|net|io|co|me|de|uk|fr|ru|cn|jp|info|dev|app|example)"
    rf"|({LETTER}{{3,20}}) (?:street|road|avenue|lane|boulevard)){_END}",
    re.IGNORECASE,
)
_DATE = re.compile(
    r"(?<!\d)(?:\d{4}[./年-]\d\d?[./月-]\d\d?|\d\d?[./-]\d\d?[./-]\d\d(?:\d\d)?"
    r"|\d\d?(?:st|nd|rd|th|\.)?[ -](?:of |de )?[^\W\d]{3,10}[.,]?[ -](?:de )?(?:19|20)\d\d"
    r"|\b[a-z]{3,9}\.? \d\d?(?:st|nd|rd|th)?,? (?:19|20)\d\d)(?![./-]?\d)",
    re.IGNORECASE,
)
_MONTHS = {name.casefold(): index for index, name in enumerate(calendar.month_abbr) if name}
_ASSIGNED_SECRET = re.compile(
    r"(?:pass(?:word|wort|code|phrase)|\b(?:pwd|pw|pin|otp|cvv|cvc)|secret|token|api[ _-]?key|mot de passe|contraseña"
    r"|(?:security|verification|access|recovery|backup|one-time|2fa) code|пароль|密码|パスワード)(?![a-z])[\"']?"
    r"(['\u2019]s |(?: for(?: [a-z]{1,20}){1,3}?)? (?:is|was|ist|lautet|est|es) | ?[:=是は] ?| to | )"
    r"[\"']?([!#-&(-~]{3,100})"
)
_PASSWORD_STATE = re.compile(
    r".*(?:ed|ing)|wrong|(?:in)?(?:correct|valid)|reset|weak|too|still|lost|stolen|forgotten|length|strength|expiry"
)

type DateKey = tuple[int, ...]


def find_confidential_values(text: str) -> Iterator[Span]:
    """Yield the spans of secrets, contact details and account numbers."""
    yield from (match.span() for match in _CONFIDENTIAL.finditer(text))
    yield from (match.span() for match in _KEY_CANDIDATE.finditer(text) if is_key_like(match[0]))
    without_dates = _DATE.sub(lambda match: "|" * len(match[0]), text)
    yield from (match.span() for match in _LONG_NUMBER.finditer(without_dates) if not _QUANTITY.fullmatch(match[0]))


def find_identifiers(text: str) -> Iterator[Span]:
    """Yield the spans of codes, numbers of four or more digits, domains and street names."""
    for match in _CODE.finditer(text):
        if len(match[0]) >= 4 and any(map(str.isdigit, match[0])) and not _ORDINARY_CODE.fullmatch(match[0]):
            yield match.span()
    yield from (
        each.span() for each in _DOMAIN_OR_STREET.finditer(text) if fold_case(each[1] or "") not in COMMON_WORDS
    )


def find_dates(text: str) -> Iterator[tuple[Span, DateKey]]:
    """Yield the span of each full date, with a key that is equal for its numeric and English notations."""
    for match in _DATE.finditer(text):
        numbers = [int(number) % 100 for number in re.findall(r"\d+", match[0])]
        months = [_MONTHS[word[:3]] for word in re.findall("[a-z]+", match[0].casefold()) if word[:3] in _MONTHS]
        yield match.span(), tuple(sorted(numbers + months))


def find_assigned_secrets(text: str) -> Iterator[str]:
    """Yield the values that `text` introduces as a secret, as in `password: sunshine`."""
    for connector, assigned in _ASSIGNED_SECRET.findall(fold_case(text)):
        value = assigned.rstrip(".,;:!?)")
        is_plain_secret = connector not in (" ", " to ") and not _PASSWORD_STATE.fullmatch(value)
        if len(value) >= 3 and value not in COMMON_WORDS and (is_plain_secret or re.search(r"[\d@#$%&*]", value)):
            yield value
