"""What a check found, and how findings are shown."""

import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from ulysft.errors import Failure, brief
from ulysft.shipped import shipped


@dataclass(frozen=True)
class Finding:
    """`fail`: a run would not work. `warn`: it would be slow or at risk. Both come with a hint."""

    check: str
    level: Literal["ok", "warn", "fail"]
    text: str
    hint: str | None = None
    node: str | None = None  # None: it is about the whole job
    figures: dict[str, float] | None = None

    @classmethod
    def of(cls, check: str, failure: Failure) -> "Finding":
        return cls(check, "fail", failure.problem, failure.hint or f"See {shipped('docs', 'troubleshooting.md')}.")

    def as_json(self) -> dict[str, Any]:
        return {"mend" if key == "hint" else key: value for key, value in asdict(self).items()}


def guarded(check: str, look: Callable[[], Iterable[Finding]]) -> list[Finding]:
    """A check that raises becomes a finding: the other checks still run, and no rank leaves the others waiting."""
    found: list[Finding] = []
    try:
        found.extend(look())  # what it yields before it raises stays
    except Failure as failure:
        found.append(Finding.of(check, failure))
    except Exception as error:  # a broken installation or driver can raise anything
        hint = "Fix the findings above first; if there are none, reinstall the library that the message names."
        found.append(Finding(check, "fail", f"The check itself failed: {brief(error)}", hint))
    return found


def render(findings: Sequence[Finding], width: int = 100) -> str:
    """A table. Nodes that pass a check share a line, so that the one that differs stands out."""
    order = list(dict.fromkeys(finding.check for finding in findings))
    groups: dict[tuple[str, str, object], list[Finding]] = {}
    passes: Counter[tuple[str, str | None]] = Counter()
    for finding in sorted(findings, key=lambda finding: order.index(finding.check)):
        passes[finding.check, finding.node] += finding.level == "ok"
        place_in_node = (passes[finding.check, finding.node], finding.node is None)
        key = (finding.check, finding.level, place_in_node if finding.level == "ok" else finding.text)
        groups.setdefault(key, []).append(finding)
    several = len({finding.node for finding in findings if finding.node}) > 1
    margin = 8 + max(map(len, order))

    def wrap(head: str, text: str) -> str:
        rows = textwrap.wrap(text, width - margin, break_long_words=False, break_on_hyphens=False)
        return head.ljust(margin) + ("\n" + " " * margin).join(rows)

    lines = []
    for first, *others in groups.values():
        nodes = list(dict.fromkeys(finding.node for finding in (first, *others) if finding.node))
        same = all(other.text == first.text for other in others)
        text = first.text if same else f"{first.text} (--json has {len(others)} more.)"
        place = f"[{_names(nodes if same else nodes[:1])}] " if several and nodes else ""
        lines.append(wrap(f"{first.level.upper() if first.hint else 'ok':6}{first.check}", place + text))
        if first.hint:
            lines.append(wrap("", f"Fix: {first.hint}"))
    failed, warned = (sum(level == wanted for _, level, _ in groups) for wanted in ("fail", "warn"))
    return "\n".join([*lines, "", f"Failures: {failed}. Warnings: {warned}."])


def _names(nodes: Sequence[str]) -> str:
    return ", ".join(nodes[:8]) + (f" and {len(nodes) - 8} more" if len(nodes) > 8 else "")
