"""Detection of secrets by name, format or role, never by length alone."""

import re
from collections.abc import Collection, Iterable, Iterator
from functools import cache, lru_cache, partial
from itertools import pairwise
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ahocorasick_rs import BytesAhoCorasick

#: The start and end offsets of a secret in a value.
Span = tuple[int, int]


def _to_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


# The patterns are strings, which `re` compiles on first use: most environments need few of them.
_NAME_WORD = r"[A-Z]+?(?=(?:PASS|PWD)(?![A-Za-z]))|[A-Z]+(?![a-z])|[A-Z]?[a-z]+"
_PASSWORD_ABBREVIATIONS = frozenset({"PASS", "PWD", "PW"})
#: The words that follow an abbreviation to select one of several passwords: `DB_PASS_PROD`.
_DEPLOYMENT_WORDS = _to_set(
    "ADMIN CI DEV DEVELOPMENT LIVE LOCAL PROD PRODUCTION QA ROOT STAGE STAGING TEST UAT"
)
_SECRET_SUFFIXES = ("PASSWORD", "PASSWD", "PASSPHRASE", "PASSCODE", "SECRET", "TOKEN", "APIKEY")
_KEY_TYPES = frozenset({"API", "ACCESS", "PRIVATE", "SECRET", "ACCOUNT", "AUTH", "MASTER", "SIGNING"})
#: The words that indicate a secret only at the end of a name.
_SECRET_LAST_WORDS = _to_set(
    """KEY PASS PWD PW PAT AUTH AUTHORIZATION BEARER COOKIE CREDENTIAL CREDENTIALS CREDS JWT PIN SAS"""
)
#: `PWD` is the working directory, and `key` is common in configuration.
_AMBIGUOUS_NAMES = frozenset({"PWD", "KEY"})
#: A name that ends with one of these words describes a secret, as `TOKEN_FILE` does, and does not hold it.
_ATTRIBUTE_WORDS = _to_set(
    """ALGORITHM ARN AUDIENCE BACKEND BUDGET CMD COMMAND COUNT DIR DIRECTORY DISABLED ENABLED ENDPOINT
    ENV EXPIRATION EXPIRY FIELD FILE FORMAT HELPER HOST ID ISSUER LENGTH LIFETIME LIMIT LOCATION
    METHOD MODE MS NAME PATH POLICY PREFIX PROVIDER REGION REQUIRED SCOPE SCOPES SECONDS SIZE SOURCE
    STORE TIMEOUT TTL TYPE URI URL USER USERNAME VAR VARIABLE VERSION"""
)
_SETTING_PREFIXES = frozenset({"MAX", "MIN", "NUM", "USE", "ENABLE", "DISABLE", "REQUIRE", "SKIP", "IS"})
#: The qualifiers that make the last word of a name non-secret: `SORT_KEY`, `EOS_TOKEN`.
_NON_SECRET_QUALIFIERS = {
    "KEY": _to_set(
        """CACHE COLUMN CONFIG DEDUP FIELD FOREIGN GROUP IDEMPOTENCY INDEX ISSUE LABEL LOCK LOOKUP
        OBJECT ORDER PARTITION PROJECT PUB PUBLIC PUBLISHABLE RANGE ROUTING ROW SHARD SORT SPACE
        STATE TAG UNIQUE"""
    ),
    "TOKEN": frozenset({"BOS", "CLS", "EOS", "MASK", "PAD", "PAGE", "SEP", "STOP", "UNK"}),
    "PASS": _to_set(
        """ASK BAND BY COM COMPILER FIRST HIGH LOW MULTI MUST ONE OVER RENDER SECOND SHOULD SINGLE
        SUB TWO"""
    ),
    "PWD": frozenset({"INIT", "OLD", "ORIG", "ORIGINAL", "START"}),
    "PIN": frozenset({"CPU", "GPIO", "VERSION"}),
}
#: Documented defaults and placeholders, which are not secret and which occur in ordinary text.
_PUBLIC_VALUES = _to_set(
    """anything changeit changeme database disabled elasticsearch keycloak localhost not-needed
    password placeholder postgres postgresql rabbitmq redacted required undefined"""
)
_PUBLIC_HEADER = (
    r"(?i)accept.*|content-.*|cache-control|host|origin|user-agent|.*(referer|title|version|beta)"
)
_UUID = r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"
# A single segment after `/` is a path only if it has no digit or uppercase letter, unlike `/Xk9fP2mQ.Lr7`.
_FILE_PATH = r"(?!/[^/]*[A-Z0-9][^/]*$)(~|\.{0,2})((/[\w.@-]+)*/[\w@-]*\.\w+|(/[a-z0-9_.@-]+)+/?)"
#: The key of an object in a bucket, such as `reports/q3.csv`.
_OBJECT_KEY = r"([\w.=-]+/)+[\w.-]+\.[a-z][a-z0-9]{1,6}"
#: `$NAME`, `${NAME}`, `$(command)`, `{name}`, `<name>` and `***` refer to a value or replace it.
_REFERENCE = r"\$[A-Z_][A-Z0-9_]*|\$[a-z_]+|\$[({].*|\{.*\}|<.*>|\*+|\[REDACTED\]"
# A password can contain `/`, unless the text before that is a port, a reference to one, or a drive letter.
_URL_CREDENTIALS = (
    r"://(?P<user>[^\s/:@\"'\[\]]*)(?::(?P<password>[^\s/\"\[\]]+"
    r"|(?<!/\w:)(?!\d+[/,;?#]|[$<{])[^\s@\"'\[\]]{1,256}))?@"
)
_ORACLE_LOGIN = r"""\w+/(?P<password>[^\s@"']{1,256})@"""
_DATABASE_NAME = r"(?i)conn|dsn|oracle|database|(?<![a-z])db"
_CONNECTION_KEYWORD = r"(?i)(?<!\w)(?:server|data source|host|driver|dsn|database|uid|user ?id|username)\s*="
_CONNECTION_PASSWORD = (
    r"""(?i)(?:^|[;"'])\s*(?:password|pwd)\s*=\s*"""
    r"""(?:\{(?P<braced>[^}]+)\}(?=;)|(?P<plain>[^;"'\n]*[^;"'\s]))"""
)
_ARGUMENT_PASSWORD = r"""(?P<quote>["'])?(?P<password>(?(quote)[^"']+|[^\s;&|"']+))"""
#: Maps a substring to the patterns that require it. Each finds a password by its position.
_POSITIONAL_PASSWORDS = {
    "@": (
        r"(?<![\w.-])[\w.-]+:(?!//)(?P<password>\S{1,256}?)@(?:tcp[46]?|unix)\(",
        rf"""(?:jdbc:oracle:\w+:|\b(?:sqlplus|sqlldr|expdp|impdp) +(?:-\w+ +)*["']?){_ORACLE_LOGIN}""",
        rf"""(?<![^\s="']){_ORACLE_LOGIN}(?://)?[\w.-]+(?::\d+)?/\w""",
    ),
    # `docker run -u` takes a user and a group, and `rsync -u` a host and a path.
    "-u": (
        r"""(?:^|[;&|\n]|\bcurl\b)(?:(?!docker|podman|rsync|curl)[^;&|\n])*?(?<!\S)(?:-u *|--user[ =])"""
        r"""(?P<quote>["'])?[\w.@-]+:(?!//)(?P<password>(?(quote)[^"']+|[^\s;&|"']+))""",
    ),
    "-p": (
        rf"\b(?:mysql|mariadb)[\w-]* (?:[^;&|\n]{{0,256}}? )?-p{_ARGUMENT_PASSWORD}",
        rf"\bsshpass +-p *{_ARGUMENT_PASSWORD}",
    ),
}
_PRIVATE_KEY = r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?:\s|\\n)*([^-].{30,}?)(?:\s|\\n)*-----END"
# Between two lines of a printed key: line breaks, escaped or not, diff markers, line numbers and PEM headers.
_KEY_LINE_SEPARATOR = (
    r"""(?:\\++[nrt"]|(?:Proc-Type|DEK-Info|Version|Comment): [^\n\\]*+|[^A-Za-z\\]){0,40}?"""
)
_PRIVATE_KEY_HEADER = (
    rf"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?={_KEY_LINE_SEPARATOR}[A-Za-z0-9+/]{{40}})"
)
# Only the last line is short. A leading `+` is left, since it can be a diff marker.
_PRIVATE_KEY_LINE = (
    rf"{_KEY_LINE_SEPARATOR}([A-Za-z0-9/]"
    rf"(?:[A-Za-z0-9+/]{{39,}}+=*|[A-Za-z0-9+/=]{{3,}}+(?={_KEY_LINE_SEPARATOR}-----END)))"
)
# A match starts at an infrequent character of the token's prefix, so that `re` skips all other characters
# without trying the alternatives. The only group of each alternative starts where the token does.
_TOKEN_FORMATS = (
    r"[-_.AJ](?=[\w./-]{15})(?:"
    r"(?<=(gh[pousr]_))[A-Za-z0-9]{20,}|(?<=(github_))pat_\w{20,}|(?<=(glpat-))[\w-]{20,}"
    r"|(?<=(sk-))(?=[\w-]{0,200}?[A-Za-z0-9]{16})[\w-]{20,}|(?<=([sr]k_))(?:live|test)_[A-Za-z0-9]{16,}"
    r"|(?<=(xox[abeprs]-))[\w-]{16,}|(?<=(A))(?:[KS]IA[A-Z0-9]{16}\b|Iza[\w-]{35})|(?<=(ya29\.))[\w.-]{20,}"
    r"|(?:(?<=(hf_))|(?<=(npm_|gsk_)))[A-Za-z0-9]{30,}|(?<=(pypi-))AgE[\w-]{30,}"
    r"|(?<=(SG\.))[\w-]{20,200}+\.[\w-]{20,}|(?<=(eyJ))[\w-]{8,4096}+\.eyJ[\w-]{8,}+\.[\w-]{8,}"
    r"|(?<=hooks\.)slack\.com/services/([\w/]{20,})|(?<=discord\.)com/api/webhooks/([\w/-]{20,}))"
)
#: Each match of `_TOKEN_FORMATS`, and each private key, contains one of these substrings.
_FORMAT_MARKERS = (
    b"ghp_ gho_ ghu_ ghs_ ghr_ github_pat_ glpat- sk- k_live_ k_test_ xox AKIA ASIA AIza ya29. hf_ npm_ gsk_ "
    b"pypi- SG. eyJ slack.com discord.com PRIVATE"
)
#: The maximum offset of a match's start after the start of its marker. A match can also start one byte before
#: the marker.
_MAX_MARKER_BYTES = max(map(len, _FORMAT_MARKERS.split()))
_MIN_BYTES_PER_MARKER = 1000
#: From this length, a search for the markers is faster than a search for `_TOKEN_FORMATS`.
_MIN_MARKER_SEARCH_LENGTH = 300
#: A token does not continue a word, but can follow a JSON, URL or terminal escape.
_TOKEN_BOUNDARY = r"(?<![A-Za-z0-9_])(?<![A-Za-z0-9_]-)\Z|(?:\\[nrt]|\\u\w{4}|%\w\w|\[[\d;]*[mK])-?\Z"
_MAX_ESCAPE_LENGTH = 12
#: Matches the example tokens in documentation, such as `ghp_xxxxxxxx…` or `AKIA…EXAMPLE`.
_PLACEHOLDER_TOKEN = r"(?i)example|x{8}|0{8}|your[_-]"
_MIN_TOKEN_LENGTH = 20
# The value is in a lookahead, so that an assignment inside another one's value is also found.
_ASSIGNMENT = (
    r"""(?<![\w.-])(?:(?P<flag>--[\w-]+)[ \t]+(?!-)|(?P<name>[\w.-]+)(?:=|["']?:[ \t]*(?=["'])|:[ \t]+))"""
    r"""(?=(?:(?i:["']?(?:Bearer|Basic|Token) ))?+(?:"(?P<double>[^"]+)"|'(?P<single>[^']+)'"""
    r"""|(?P<plain>[^\s;&"',]{1,4096})))"""
)


@lru_cache(maxsize=4096)
def is_secret_name(variable: str) -> bool:
    """Return whether the variable, key or flag name `variable` indicates a secret value."""
    words = [word.upper() for word in re.findall(_NAME_WORD, variable)]
    if len(words) > 2 and words[-1] in _DEPLOYMENT_WORDS and words[-2] in _PASSWORD_ABBREVIATIONS:
        words.pop()
    if not words or words[-1] in _ATTRIBUTE_WORDS or words[0] in _SETTING_PREFIXES:
        return False
    if len(words) == 1 and words[0] in _AMBIGUOUS_NAMES:
        return False
    if len(words) > 1 and words[-2] in _NON_SECRET_QUALIFIERS.get(words[-1], ()):
        return False
    return (
        words[-1] in _SECRET_LAST_WORDS
        or any(word.endswith(_SECRET_SUFFIXES) for word in words)
        or any(f"{key_type}KEY" in "".join(words) for key_type in _KEY_TYPES)
    )


def _has_secret_word(name: str, secret_words: Collection[str]) -> bool:
    """Return whether `name` contains one of `secret_words`, as `OPENAI_KEY_PROD` does.

    Such a name is ambiguous, so the caller must also check the format of the value.
    """
    words = ["", *name.upper().split("_")]
    return (words[-1] == "ID" or words[-1] not in _ATTRIBUTE_WORDS) and any(
        word in secret_words and previous not in _NON_SECRET_QUALIFIERS.get(word, ())
        for previous, word in pairwise(words)
    )


def _is_opaque_token(value: str) -> bool:
    return bool(re.fullmatch(_UUID, value) or (re.fullmatch(r"[\w+/=.-]+", value) and _is_token_like(value)))


def _has_mixed_case_and_digit(value: str) -> bool:
    return bool(re.fullmatch(r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d)\S+", value))


def _is_path(name: str, value: str) -> bool:
    is_object_key = name.upper().endswith("KEY") and re.fullmatch(_OBJECT_KEY, value)
    return bool(is_object_key or re.fullmatch(_FILE_PATH, value))


def find_variable_spans(name: str, value: str) -> Iterator[Span]:
    """Yield the spans of the secrets in `value`, the value of the variable `name`.

    If `name` indicates a secret, one span covers all of `value`.
    """
    # `PRIMARY_KEY` is a credential of Azure services, but more often the name of a column.
    is_column = name.upper().endswith("PRIMARY_KEY") and re.fullmatch(r"[A-Za-z_]+", value)
    is_secret = (
        is_secret_name(name)
        or (_has_secret_word(name, ("KEY", "PASS", "PAT", "SECRET")) and _is_opaque_token(value))
        or (
            _has_secret_word(name, _PASSWORD_ABBREVIATIONS)
            and name != "PWD"
            and _has_mixed_case_and_digit(value)
        )
    )
    if value and is_secret and not is_column and not _is_path(name, value):
        yield 0, len(value)
    if "@" in value and re.search(_DATABASE_NAME, name) and (login := re.match(_ORACLE_LOGIN, value)):
        yield login.span("password")
    yield from find_command_spans(value)


def find_header_spans(name: str, value: str) -> Iterator[Span]:
    """Yield the spans of the secrets in `value`, the value of the HTTP header `name`.

    Any header is treated as a credential, unless `name` is standard or `value` is alphabetic.
    """
    if is_secret_name(name) or not (re.fullmatch(_PUBLIC_HEADER, name) or value.isalpha()):
        scheme = re.match(r"[A-Za-z-]+ +(?=\S+$)", value)
        yield scheme.end() if scheme else 0, len(value)
    if name.lower() == "cookie":
        yield from (match.span(1) for match in re.finditer(r"=([^;]+)", value))
    yield from find_command_spans(value)


def find_command_spans(text: str) -> Iterator[Span]:
    """Yield the spans of the secrets in `text`, a command line or connection string.

    Secrets are detected by format, by position and by the name that they are assigned to.
    """
    yield from find_format_spans(text)
    for start, end in _find_password_spans(text):
        if not re.fullmatch(_REFERENCE, text[start:end]):
            yield start, end
    if "=" not in text and ":" not in text and "--" not in text:
        return
    for match in re.finditer(_ASSIGNMENT, text):
        name = match["flag"] or match["name"]
        group = next(group for group in ("double", "single", "plain") if match[group])
        # `Pwd` of an ODBC connection string; `key` and `sig` of a URL's query.
        separator = text[max(match.start() - 1, 0)]
        is_credential = (separator == ";" and name.lower() == "pwd") or (
            separator in "?&" and name in ("key", "sig") and _is_token_like(match[group])
        )
        is_literal = not re.fullmatch(_REFERENCE, match[group]) and not _is_path(name, match[group])
        # A commit message in a CI variable can contain `auth: refactor the login`.
        is_prose = group == "plain" and ":" in match[0] and not re.search(r"\d", match[group])
        if (is_credential or is_secret_name(name)) and is_literal and not is_prose:
            yield match.span(group)


def _find_password_spans(text: str) -> Iterator[Span]:
    """Yield the spans of the passwords in connection strings and program arguments in `text`."""
    if ";" in text and "=" in text and re.search(_CONNECTION_KEYWORD, text):
        yield from (match.span(match.lastindex or 0) for match in re.finditer(_CONNECTION_PASSWORD, text))
    for substring, patterns in _POSITIONAL_PASSWORDS.items():
        for pattern in patterns if substring in text else ():
            yield from (match.span("password") for match in re.finditer(pattern, text))


def find_format_spans(text: str) -> Iterator[Span]:
    """Yield the spans of URL credentials, known token formats and private keys in `text`."""
    for match in re.finditer(_URL_CREDENTIALS, text) if "@" in text else ():
        if match["password"] and not re.fullmatch(_REFERENCE, match["password"]):
            yield match.span("password")
        if _is_token_like(match["user"]):
            yield match.span("user")
    if len(text) >= _MIN_TOKEN_LENGTH:
        yield from _find_token_spans(text)
    if "PRIVATE KEY" in text:
        yield from (match.span(1) for match in re.finditer(_PRIVATE_KEY, text))


def has_output_secret(data: bytes) -> bool:
    """Return whether `find_output_spans` finds a secret in `data`, without a regex search of most data."""
    if not (markers := _find_markers(data)):
        return False
    # The gap between two lines of a key is limited in characters, and can have multibyte ones, such as `│`.
    if b"PRIVATE KEY" in data:
        return bool(find_output_spans(data.decode(errors="surrogateescape")))
    text = data.decode("latin-1")
    # A marker is usually part of a word, as in `task-`. Trying a few offsets is faster than a search.
    if len(markers) * _MIN_BYTES_PER_MARKER < len(data):
        offsets = (
            offset for _, start, end in markers for offset in range(start - 1, end + _MAX_MARKER_BYTES)
        )
        if not any(map(partial(_compile_token_formats().match, text), offsets)):
            return False
    return bool(find_output_spans(text))


def _find_markers(data: bytes) -> list[tuple[int, int, int]]:
    return _build_marker_search().find_matches_as_indexes(data)


@cache
def _build_marker_search() -> BytesAhoCorasick:
    from ahocorasick_rs import BytesAhoCorasick, MatchKind

    return BytesAhoCorasick(_FORMAT_MARKERS.split(), MatchKind.LeftmostFirst)


def find_output_spans(text: str) -> list[Span]:
    """Return the spans of known token formats and private key lines in the agent output `text`.

    It is stricter than `find_format_spans`, because code and docs contain example credentials.
    """
    if len(text) < _MIN_TOKEN_LENGTH:
        return []
    if len(text) >= _MIN_MARKER_SEARCH_LENGTH and not _find_markers(text.encode(errors="replace")):
        return []
    spans = [
        span for span in _find_token_spans(text) if not re.search(_PLACEHOLDER_TOKEN, text[slice(*span)])
    ]
    for header in re.finditer(_PRIVATE_KEY_HEADER, text) if "PRIVATE KEY" in text else ():
        offset = header.end()
        while line := re.compile(_PRIVATE_KEY_LINE).match(text, offset):
            spans.append(line.span(1))
            offset = line.end()
    return spans


@cache
def _compile_token_formats() -> re.Pattern[str]:
    return re.compile(_TOKEN_FORMATS, re.ASCII)


def _find_token_spans(text: str) -> Iterator[Span]:
    for match in _compile_token_formats().finditer(text):
        start = match.start(match.lastindex or 0)
        if re.search(_TOKEN_BOUNDARY, text[max(start - _MAX_ESCAPE_LENGTH, 0) : start]):
            yield start, match.end()


def extract_secrets(text: str, spans: Iterable[Span], name: str = "") -> Iterator[str]:
    """Yield the strings to mask for the `spans` of `text`, which is the value of `name`.

    A default password, or a password that repeats a word of `name`, is public and is omitted.
    """
    for start, end in spans:
        secret = text[start:end]
        if secret.lower() not in _PUBLIC_VALUES and secret.upper() not in name.upper().split("_"):
            yield secret
            if "%" in secret:
                from urllib.parse import unquote

                yield unquote(secret)


def find_variable_secrets(name: str, value: str) -> Iterator[str]:
    """Yield the strings to mask for the variable `name`."""
    return extract_secrets(value, find_variable_spans(name, value), name)


def find_header_secrets(name: str, value: str) -> Iterator[str]:
    """Yield the strings to mask for the HTTP header `name`."""
    return extract_secrets(value, find_header_spans(name, value))


def _is_token_like(text: str) -> bool:
    """Return whether `text` has 16 consecutive alphanumeric characters and contains a digit.

    This distinguishes a random token from a name.
    """
    return bool(re.search(r"[A-Za-z0-9]{16}", text) and re.search(r"\d", text))
