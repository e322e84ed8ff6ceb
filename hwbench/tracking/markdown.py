"""A report as GitHub's Markdown, for a pull request or a job summary."""

import re
from collections.abc import Iterable

from hwbench.tracking.reports import Report, Section

# A comment may have 65,536 characters.
_MOST_CHARACTERS = 60_000
_LONGEST_CELL = 300
# Words and figures. Not a hash, a mention or an address, which GitHub would turn into links.
_HARMLESS = re.compile(r"([A-Za-z]+|[-+]?[0-9.,]+%?)( ([A-Za-z]+|[-+]?[0-9.,]+%?))*")


def to_markdown(report: Report) -> str:
    parts = [
        f"### {report.headline}",
        *(f"Incomplete: {_as_text(gap)}" for gap in report.gaps),
        *report.remarks,
    ]
    room = _MOST_CHARACTERS
    tables = {}
    # What matters most gets its room first.
    for section in sorted(report.sections, key=lambda section: section.minor):
        tables[id(section)] = _section(section, room)
        room -= len(tables[id(section)])
    parts += [*(tables[id(section)] for section in report.sections), report.last_line]
    return "\n\n".join(filter(None, parts)) + "\n"


def _section(section: Section, room: int) -> str:
    headers, rows = section.without_empty_columns()
    lines = [_line(headers), _line("---" for _ in headers)]
    for shown, row in enumerate(rows):
        if room <= 0:
            lines.append(f"\n{len(rows) - shown} more rows are in the table and the JSON.")
            break
        lines.append(_line(_as_text(cell).replace("|", "\\|") for cell in row))
        room -= len(lines[-1])
    table, device = "\n".join(lines), _as_text(section.device)
    if section.minor:
        body = "\n\n".join(filter(None, [device, table]))
        return f"<details><summary>{section.title}</summary>\n\n{body}\n\n</details>"
    return " on ".join(filter(None, [f"**{section.title}**", device])) + f"\n\n{table}"


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _as_text(text: str) -> str:
    """In a code span, nothing is markup, a link or a mention."""
    text = "".join(char if char.isprintable() else " " for char in text[:_LONGEST_CELL]).strip()
    if not text or _HARMLESS.fullmatch(text):
        return text
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    gap = " " if len(fence) > 1 or text.endswith("\\") else ""
    return f"{fence}{gap}{text}{gap}{fence}"
