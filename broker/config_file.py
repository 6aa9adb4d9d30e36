import tomllib
from pathlib import Path
from typing import Any

from gpuvigil.schemas.errors import InputError


def read_toml(path: Path) -> dict[str, Any]:
    try:
        content = path.read_bytes()
        is_utf16 = content.startswith((b"\xff\xfe", b"\xfe\xff"))
        return tomllib.loads(content.decode("utf-16" if is_utf16 else "utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check --config.") from None
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise InputError(f"Cannot read {path}: {error}. It must be TOML, in UTF-8.") from None
