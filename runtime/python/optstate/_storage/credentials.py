"""Keeps credentials out of names and messages."""

import os
import re
from collections.abc import Iterator, Mapping
from urllib.parse import quote, unquote

_LOGIN = re.compile(
    r"""(?<=://) (?!arn:) (?P<has_no_port>(?<=s3://))?
    (?P<user>[^/:?\s\[]*)
    # A password may hold a slash, though a URL should escape it. A port is no password.
    (?: : (?(has_no_port)|(?!\d+[/?\s'"])) (?P<password>.*?) )?
    @ (?![^/\s]*@)""",
    re.VERBOSE,
)
_QUERY = re.compile(r"\?(?!versionId=[^&]*$)[^?\s'\"]*=[^\s'\"]*")
# In other protocols, a question mark alone may be part of a name.
_WEB_QUERY = re.compile(r"""(?i)(https?://[^\s?'"]*)\?([^\s'"]*)""")
_SIGNED = re.compile(r"(?i)\b(credential=|signature=|bearer )[^\s,'\"]+")
_SECRET_NAME = re.compile(r"(?i)key|secret|token|pass|credential|auth|cookie|connection_string")
_VARIABLE = re.compile(r"(AWS|AZURE|FSSPEC|GOOGLE|HF)_")


def _without_query(text: str) -> str:
    return _QUERY.sub("", _WEB_QUERY.sub(r"\1", text))


def without_credentials(url: str) -> str:
    def user(login: re.Match[str]) -> str:
        # These use a name alone for an account or a container. Elsewhere it may be a token.
        keeps = re.match(r"(abfss?|az|ftp|sftp|smb|ssh|hdfs)://", login.string) and login["user"]
        return login["user"] + "@" if keeps else ""

    return "::".join(_without_query(_LOGIN.sub(user, link, count=1)) for link in url.split("::"))


def _secrets_among(value: object, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _secrets_among(item, is_secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets_among(item, is_secret)
    elif isinstance(value, str | bytes):
        text = value if isinstance(value, str) else value.decode(errors="replace")
        for login in _LOGIN.finditer(text):
            yield from (login["password"] or login["user"]).split("/")
        for query in _QUERY.findall(text):
            yield from re.findall(r"=([^&]{8,})", query)
        for _, query in _WEB_QUERY.findall(text):
            yield from (item for item in query.split("&") if "=" not in item)
        if is_secret:
            yield text
            yield from re.findall(r"(?i)(?:key|sig|signature)=([^;&]+)", text)


def redacted(text: str, settings: object) -> str:
    """A client or a server may quote any of the settings: URLs and options, nested at will."""
    variables = {name: value for name, value in os.environ.items() if _VARIABLE.match(name)}
    secrets = {secret.strip() for secret in _secrets_among([settings, variables])} - {""}
    spellings = {form for s in secrets for form in (s, quote(s, safe=""), unquote(s))}
    text = _SIGNED.sub(r"\1***", _without_query(_LOGIN.sub("", text)))
    for secret in sorted(spellings, key=len, reverse=True):
        # A short one is also found inside ordinary words.
        pattern = re.escape(secret) if len(secret) >= 8 else rf"(?<!\w){re.escape(secret)}(?!\w)"
        text = re.sub(pattern, "***", text)
    return text
