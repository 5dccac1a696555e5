"""A shared store's URL: libpq's, and three parameters of our own."""

from __future__ import annotations

import os
import re
from typing import Any
from urllib.parse import quote, unquote

import psycopg
from msgspec import Struct
from psycopg.conninfo import conninfo_to_dict

from waypost._base.errors import UsageError
from waypost._base.secrets import SHORTEST

_SCHEMA = "waypost"
_PATIENCE_SECONDS = 60.0
_SHORTEST_BARE = 16
# Without these, a server that vanishes without a word holds a connection for hours.
_DEFAULTS = {
    "application_name": "waypost",
    "connect_timeout": "10",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "30000",
}
_FORM = "Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, and percent-encode any of @/?&% in a name or password."


class Address(Struct, frozen=True, kw_only=True):
    """A store's URL, taken apart."""

    location: str  # no password, and nothing that can differ between two users of one server
    connection: dict[str, Any]
    schema: str
    bucket: str | None
    patience: float
    secrets: dict[str, str]

    def __repr__(self) -> str:
        return f"<Address {self.location}>"


def parse_address(url: str) -> Address:
    """No error quotes the URL: where it is malformed, any part of it may be the password."""
    url = url.strip()
    base, _, query = url.partition("?")
    authority, _, path = base.partition("://")[2].partition("/")
    if authority.count("@") > 1 or "@" in path + query or not url.isprintable():
        raise UsageError(f"The store's URL is malformed. {_FORM}")
    ours = {}
    theirs = []
    for part in filter(None, query.split("&")):
        name, _, value = part.partition("=")
        if name in ("schema", "bucket", "patience"):
            ours[name] = unquote(value)
        else:
            theirs.append(part)
    try:
        given = conninfo_to_dict(f"{base}?{'&'.join(theirs)}")
    except (psycopg.Error, UnicodeError):
        raise UsageError(f"The store's URL is malformed, or has an unknown parameter. {_FORM}") from None
    if not re.fullmatch(r"[0-9,]*", str(given.get("port", ""))):
        raise UsageError(f"The port in the store's URL is not a number. {_FORM}")
    schema = ours.get("schema", _SCHEMA)
    bucket = ours.get("bucket")
    if not re.fullmatch(r"(?!pg_)[a-z_][a-z0-9_]{0,62}", schema):
        raise UsageError("The store's schema= is not a plain name. Use up to 63 lower-case letters, digits and '_'.")
    if bucket is not None and not re.fullmatch(r"s3://[\w.-]+(/[\w-][\w.-]*)*/?", bucket, re.ASCII):
        raise UsageError("The store's bucket= is malformed. Write s3://BUCKET or s3://BUCKET/PREFIX.")
    patience = ours.get("patience", str(_PATIENCE_SECONDS))
    if not re.fullmatch(r"[0-9]+(\.[0-9]+)?", patience):
        raise UsageError("The store's patience= is not a number. Give the seconds to wait for a lost server.")
    host = quote(str(given.get("host", "")), safe=",:") + (f":{given['port']}" if given.get("port") else "")
    location = f"postgresql://{host}/{quote(str(given.get('dbname', '')))}"
    return Address(
        location=location if schema == _SCHEMA else f"{location}?schema={schema}",
        connection=_DEFAULTS | given | {"client_encoding": "UTF8"},
        schema=schema,
        bucket=bucket.rstrip("/") if bucket else None,
        patience=float(patience),
        secrets=_secrets(authority, theirs, given),
    )


def _secrets(authority: str, parameters: list[str], given: dict[str, Any]) -> dict[str, str]:
    """Each password as the URL frames it, and bare too unless it is short: `postgres` would garble ordinary text."""
    user = authority.rpartition("@")[0]
    typed = {f"{user}@": user.partition(":")[2]}
    typed |= {part: part.partition("=")[2] for part in parameters if "password=" in unquote(part)}
    framed = [form for form, password in typed.items() if password and len(form) >= SHORTEST]
    bare = [*typed.values(), *(given.get(name) for name in ("password", "sslpassword")), os.environ.get("PGPASSWORD")]
    forms = dict.fromkeys([*framed, *(form for form in bare if form and len(form) >= _SHORTEST_BARE)])
    secrets = {}
    for number, form in enumerate(forms, 1):
        name = "store password" if number == 1 else f"store password {number}"
        secrets[name] = form
    return secrets
