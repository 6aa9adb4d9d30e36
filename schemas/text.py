"""Names come from users and files, and must stay text wherever they are shown."""


def printable(text: str) -> str:
    """Escapes control characters, which could control a terminal."""
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
