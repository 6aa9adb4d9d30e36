"""Writes measured tables into docs/results.md, each between the two comments that bear its name."""

from collections.abc import Iterable
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/results.md"


def show(name: str, lines: Iterable[str], *, is_standard: bool = True, page: Path = PAGE) -> None:
    """Prints the lines. Only a standard run, with the default seeds and options, also puts them on the page."""
    text = "\n".join(lines).strip()
    print(text, end="\n\n", flush=True)
    if is_standard:
        start, end = f"<!-- {name} -->\n", f"<!-- end of {name} -->\n"
        before, rest = page.read_text("utf-8").split(start)
        page.write_text(f"{before}{start}\n{text}\n\n{end}{rest.split(end)[1]}", "utf-8")
