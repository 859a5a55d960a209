"""The result of a check, and the table in which the doctor shows its results."""

import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from ulysft.errors import Failure, describe_error
from ulysft.shipped import shipped
from ulysft.units import format_count

_TABLE_WIDTH = 100
_LEVEL_WIDTH = 6
_COLUMN_GAP = 2
_MAX_LISTED_NODES = 8


@dataclass(frozen=True)
class Finding:
    """One result of a check.

    The level `fail` means that a run would not work, and `warn` that it would be slow or at risk. Both come with a
    hint.
    """

    check: str
    level: Literal["ok", "warn", "fail"]
    text: str
    hint: str | None = None
    node: str | None = None  # None if the finding is about the job as a whole.
    metrics: dict[str, float] | None = None  # What the check has measured.

    @classmethod
    def of(cls, check: str, failure: Failure) -> Self:
        """Return the finding for a check that has raised one of our errors."""
        hint = failure.hint or f"See {shipped('docs', 'guides', 'troubleshooting.md')}."
        return cls(check, "fail", failure.problem, hint)

    def as_json(self) -> dict[str, Any]:
        return {
            "check": self.check,
            "level": self.level,
            "text": self.text,
            "mend": self.hint,
            "node": self.node,
            "figures": self.metrics,
        }


def run_check(name: str, check: Callable[[], Iterable[Finding]]) -> list[Finding]:
    """Collect a check's findings, and turn an error that it raises into one more.

    So the other checks still run, and no rank leaves the others waiting.
    """
    findings: list[Finding] = []
    try:
        findings.extend(check())  # What the check yields before it raises is kept.
    except Failure as failure:
        findings.append(Finding.of(name, failure))
    except Exception as error:  # A broken installation or driver can raise anything.
        hint = "Fix any failures above first. If there are none, reinstall the library that this error comes from."
        findings.append(Finding(name, "fail", f"This check could not be completed: {describe_error(error)}", hint))
    return findings


def failed_checks(findings: Iterable[Finding]) -> set[str]:
    return {finding.check for finding in findings if finding.level == "fail"}


def render(findings: Sequence[Finding]) -> str:
    """Write the findings as a table. Nodes that pass a check share a line, so that the one that differs stands out."""
    groups = _group_for_table(findings)
    names_nodes = len({finding.node for finding in findings if finding.node}) > 1
    margin = _LEVEL_WIDTH + max(len(finding.check) for finding in findings) + _COLUMN_GAP

    lines = []
    for group in groups:
        first = group[0]
        level = first.level.upper() if first.hint else "ok"
        lines.append(_table_row(level.ljust(_LEVEL_WIDTH) + first.check, _group_text(group, names_nodes), margin))
        if first.hint:
            lines.append(_table_row("", f"Fix: {first.hint}", margin))
    levels = Counter(group[0].level for group in groups)
    return "\n".join([*lines, "", f"Failures: {levels['fail']}. Warnings: {levels['warn']}."])


def _group_for_table(findings: Sequence[Finding]) -> list[list[Finding]]:
    """Group the findings that share a line, check by check.

    Problems share a line if their text is the same. The nth `ok` finding of a check on each node shares one whatever
    its text, since measurements differ a little between healthy nodes.
    """
    checks = list(dict.fromkeys(finding.check for finding in findings))
    ok_counts: Counter[tuple[str, str | None]] = Counter()
    groups: dict[tuple[object, ...], list[Finding]] = {}
    for finding in sorted(findings, key=lambda finding: checks.index(finding.check)):
        key: tuple[object, ...] = (finding.check, finding.level, finding.text)
        if finding.level == "ok":
            ok_counts[finding.check, finding.node] += 1
            is_about_job = finding.node is None
            key = (finding.check, finding.level, ok_counts[finding.check, finding.node], is_about_job)
        groups.setdefault(key, []).append(finding)
    return list(groups.values())


def _group_text(group: list[Finding], names_nodes: bool) -> str:
    """Return the text of a line. If the group's findings differ, only the first is shown."""
    text = group[0].text
    nodes = list(dict.fromkeys(finding.node for finding in group if finding.node))
    if any(finding.text != text for finding in group):
        text += f" (Pass --json to see {format_count(len(group) - 1, 'more result')}.)"
        nodes = nodes[:1]
    if not (names_nodes and nodes):
        return text
    listed = ", ".join(nodes[:_MAX_LISTED_NODES])
    if len(nodes) > _MAX_LISTED_NODES:
        listed += f" and {len(nodes) - _MAX_LISTED_NODES} more"
    return f"[{listed}] {text}"


def _table_row(label: str, text: str, margin: int) -> str:
    """Put `label` in the left margin, and wrap `text` beside it."""
    lines = textwrap.wrap(text, _TABLE_WIDTH - margin, break_long_words=False, break_on_hyphens=False)
    line_break = "\n" + " " * margin
    return label.ljust(margin) + line_break.join(lines)
