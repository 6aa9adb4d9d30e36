"""Reads a password or a token from the config or from a file."""

from pathlib import Path

from pydantic import SecretStr

from gpuvigil.schemas.errors import InputError


def read_secret(value: SecretStr | None, file: Path | None) -> str | None:
    if value:
        return value.get_secret_value()
    try:
        return file.read_text(encoding="utf-8-sig").rstrip("\r\n") if file else None
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise InputError(f"Cannot read the secret in {file}: {reason}. Check the file.") from None
