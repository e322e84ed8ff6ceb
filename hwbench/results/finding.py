"""One sentence about a device."""

from dataclasses import dataclass

from hwbench.results.result import Result, ids_of


@dataclass(frozen=True)
class Finding:
    text: str
    warning: bool = False
    results: tuple[str, ...] = ()

    def based_on(self, *results: Result) -> "Finding":
        """A sentence is read without its table, so it must carry the table's doubts."""
        doubt = " (!) Other work disturbed this." if any(r.disturbed for r in results) else ""
        return Finding(self.text + doubt, self.warning, tuple(ids_of(results)))
