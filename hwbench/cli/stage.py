"""Print one benchmark's results while the run goes on."""

from dataclasses import replace

from hwbench.analysis.latest import latest_by_device
from hwbench.analysis.tables import tables_with_reports
from hwbench.cli.details import print_table
from hwbench.cli.terminal import paragraph, say, stdout
from hwbench.store.schema import Run


def print_stage(run: Run, benchmark: str) -> None:
    (device,) = latest_by_device([run])
    own = (result for result in device.results if result.record.benchmark == benchmark)
    device = replace(device, results=[r for r in own if r.record.status != "unsupported"])
    paragraph(device.name, "bold underline")
    for report, table in tables_with_reports(device):
        print_table(table)
        say("")
        for statement in report.at_once(device):
            paragraph(f"{statement.section.value}: {statement.text}")
            if code := statement.code(device.kind):
                for line in ("", *code, ""):
                    say(line, "cyan")
    say("")
    stdout.file.flush()
