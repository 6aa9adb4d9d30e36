"""Where `serve` listens, and the token that it asks for."""

from pathlib import Path

from gpuvigil.config import Settings
from gpuvigil.net.credentials import read_secret
from gpuvigil.schemas.errors import InputError

SERVE_PORT = 9643
MIN_TOKEN_LENGTH = 16


def token_of(settings: Settings) -> str | None:
    return checked_token(read_secret(settings.token, settings.token_file))


def checked_token(token: str | None) -> str | None:
    if token is not None and (len(token := token.strip()) < MIN_TOKEN_LENGTH or not token.isascii()):
        raise InputError(f"The token must be at least {MIN_TOKEN_LENGTH} ASCII characters. Try `openssl rand -hex 16`.")
    return token


def address_file(settings: Settings) -> Path:
    """Holds the server's address. DuckDB locks the history file, so `report` has to ask the server instead."""
    return settings.history_path.with_name(f"{settings.history_path.name}.url")
