#!/usr/bin/env python3
"""Measure each open alarm of a history again, against its last good commit, and bisect it.

confirm_alarms.py HISTORY SUITE DEVICE

It prints Markdown, and exits with status 1 if an alarm is confirmed or cannot be tried. Run it in
a full clone, on a machine with that kind of device. It needs nothing installed.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

_HWBENCH = [sys.executable, str(Path(__file__).with_name("bootstrap.py")), "hwbench"]
# A case that fails at the last good commit too is not broken by the code either.
_CLEARING = ("no slower", "no worse", "faster", "better", "still fails")
_CONFIRMED, _UNTRIED = "**confirmed**", "**could not be tried**"

Change = dict[str, Any]


def _hwbench(*arguments: str) -> str:
    """Its report, or nothing. Its progress and its errors go to the log."""
    done = subprocess.run([*_HWBENCH, *arguments], stdout=subprocess.PIPE, check=False)
    return done.stdout.decode()


def _code(text: str) -> str:
    """Names come from run files, and stay text in a table."""
    plain = "".join(char if char.isprintable() and char not in "`|" else " " for char in text)
    return f"`{plain}`"


def _percent(change: Change | None) -> str:
    percent = change and change["percent"]
    return f"{percent:+.1f}%" if isinstance(percent, float | int) else ""


def _finding(alarm: Change, again: Change | None, cases: set[str]) -> str:
    """`cases` are those of the second measurement, which lists no status that stayed `ok`."""
    is_ok = alarm["metric"] == "status" and alarm["case"] in cases
    verdict = again["verdict"] if again else "no worse" if is_ok else None
    if again and again["regression"]:
        return _CONFIRMED
    if again and verdict == "inconclusive" and again["percent"] < 2 * again["threshold_percent"]:
        return "not confirmed: too noisy to tell"
    if verdict not in _CLEARING:
        return _UNTRIED
    packages = [name for name in alarm["differences"] if name in alarm["first_after"]["packages"]]
    also = f", or that of {_code(', '.join(packages))}, which changed" if packages else ""
    return f"not confirmed: the machine's{also}"


def _try_again(good: str, alarms: list[Change], suite: str, device: str) -> tuple[bool, str]:
    """Whether the job should fail, and what to say."""
    where = suite, "--device", device
    report = good and _hwbench("run", *where, "--against", good, "--format", "json")
    changes = json.loads(report)["changes"] if report else []
    measured = {(change["case"], change["metric"]): change for change in changes}
    lines = ["| alarm | case | metric | tracked | in turn | finding |", "|---" * 6 + "|"]
    findings = set()
    for alarm in alarms:
        again = measured.get((alarm["case"], alarm["metric"]))
        findings.add(finding := _finding(alarm, again, {case for case, _ in measured}))
        names = (_code(alarm[key]) for key in ("id", "case", "metric"))
        lines.append(f"| {' | '.join([*names, _percent(alarm), _percent(again), finding])} |")
    text = f"Against {_code(good[:10] or 'no known commit')}:\n\n" + "\n".join(lines)
    if _CONFIRMED in findings:
        text += "\n\n" + _hwbench("bisect", good, "HEAD", *where, "--format", "markdown")
    return bool(findings & {_CONFIRMED, _UNTRIED}), text


def main() -> None:
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    history, suite, device = sys.argv[1:]
    if not (report := _hwbench("track", history, "--format", "json")):
        sys.exit(2)
    by_commit: dict[str, list[Change]] = {}
    tracked = json.loads(report)
    alarms = [change for change in tracked["changes"] if change["standing"] in ("new", "unsettled")]
    if tracked["outcome"] != "pass" and not alarms:
        print(f"### {tracked['summary']}")
        sys.exit(2)
    for change in alarms:
        # A run's id has the kind of its device, as in 20261231-021700-cuda0-1a2b3c.
        if f"-{device}" in change["first_after"]["run_id"]:
            commit = change["last_before"]["commit"]
            by_commit.setdefault(commit["id"] if commit else "", []).append(change)
    tried = [_try_again(good, alarms, suite, device) for good, alarms in by_commit.items()]
    fails = any(own for own, _ in tried)
    verdict = "An alarm stands" if fails else "No alarm is confirmed" if tried else "No alarm"
    print(f"### {verdict} on {device}", *(text for _, text in tried), sep="\n\n")
    sys.exit(fails)


if __name__ == "__main__":
    main()
