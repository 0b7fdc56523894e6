"""The output of the model checks."""

import html
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

LINE_WIDTH = 100
REPORT_ALPHA = 0.01  # the significance level of each check
WARNING_ALPHA = 1e-4  # lower, because warnings are emitted on every fit


class Finding(NamedTuple):
    """One violated assumption in a `CheckReport`.

    - `kind` (str): the check, such as `"overdispersion"`.
    - `message` (str): what was measured.
    - `remedy` (str): how to change the model.
    - `serious` (bool): whether the reported intervals are wrong. A serious finding is also emitted as a
      `ModelWarning` when fitting.
    """

    kind: str
    message: str
    remedy: str
    serious: bool

    def __str__(self) -> str:
        return f"{self.kind.capitalize()}: {self.message} {self.remedy}"


@dataclass(frozen=True)
class CheckReport:
    """The result of `check()`. It supports `len` and iteration over its findings.

    - `findings` (tuple of `Finding`): the violated assumptions.
    - `ok` (bool): whether there are no findings.
    """

    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        return not self.findings

    def __iter__(self) -> Iterator[Finding]:
        return iter(self.findings)

    def __len__(self) -> int:
        return len(self.findings)

    def __repr__(self) -> str:
        lines = self._format_lines()
        return "\n".join(textwrap.fill(line, LINE_WIDTH, initial_indent="- ", subsequent_indent="  ") for line in lines)

    def _repr_html_(self) -> str:
        items = "".join(f"<li>{html.escape(line)}</li>" for line in self._format_lines())
        return f"<ul>{items}</ul>"

    def _format_lines(self) -> list[str]:
        return [str(finding) for finding in self.findings] or ["The checks found nothing wrong."]
