"""Month names as journalctl and dmesg abbreviate them, in the language of whoever ran the command."""

import re

from gpuvigil.collectors.recordings.cells import BadLineError

# English first; then German, French, Spanish, Italian, Portuguese, Dutch, Nordic, Polish, Turkish and Russian.
_MONTHS = (
    "jan jän janv ene gen sty oca янв",
    "feb févr fev lut şub фев",
    "mar mär mrz mars mrt мар",
    "apr avril avr abr kwi nis апр",
    "may mai mag mei maj май мая",
    "jun juin giu juni cze haz июн",
    "jul juil lug juli lip tem июл",
    "aug août ago sie ağu авг",
    "sep sept set wrz eyl сен",
    "oct okt ott out paź eki окт",
    "nov lis kas ноя",
    "dec dez déc dic des gru ara дек",
)
_ENGLISH = {name: names[:3] for names in _MONTHS for name in names.split()}
# Chinese, Japanese and Korean count their months.
_NUMBERED = re.compile(r"(0?[1-9]|1[0-2])[月월]")


def english_month(name: str) -> str:
    if numbered := _NUMBERED.fullmatch(name):
        return _MONTHS[int(numbered[1]) - 1][:3]
    if english := _ENGLISH.get(name.lower().rstrip(".")):
        return english
    raise BadLineError(
        f"the month {name!r} is not known; save the log with journalctl -k -o short-iso, or dmesg --time-format iso"
    )
