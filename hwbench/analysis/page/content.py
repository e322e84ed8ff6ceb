"""Put the page's content together."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import pandas as pd

from hwbench.analysis.answer import answer_of
from hwbench.analysis.findings import findings
from hwbench.analysis.page.details import (
    Repeater,
    command_in_its_folder,
    result_details,
    run_details,
)
from hwbench.analysis.page.like_cases import like_cases
from hwbench.analysis.page.sortable import sortable_tables
from hwbench.device_kinds import DeviceKind
from hwbench.results.numbers import NOTABLE_GAIN
from hwbench.results.result import DeviceResults, short_hash
from hwbench.results.statement import Statement
from hwbench.topics import all_topics
from hwbench.topics.ceilings import published_ceilings


class Knowledge(NamedTuple):
    """What only the suites know, which this package may not import."""

    code_of: Callable[[Statement, DeviceKind], list[str]]
    repeat: Repeater


def page_content(
    devices: Sequence[DeviceResults],
    frames: Mapping[str, pd.DataFrame],
    catalogue: Sequence[Mapping[str, Any]],
    history: Mapping[str, Any] | None,
    knowledge: Knowledge,
) -> dict[str, Any]:
    """Strict JSON can hold it. A figure's `results` are keys of the page's `results`."""
    return {
        "devices": [_device(device, knowledge) for device in devices],
        "vendors": [_vendor(card) for card in catalogue],
        "frames": {name: _records(frame) for name, frame in frames.items()},
        "cases": like_cases(devices),
        "results": {r.id: row for d in devices for r, row in result_details(d, knowledge.repeat)},
        "runs": {run.header.run_id: run_details(run) for d in devices for run in d.runs},
        "history": history,
        "notable_gain": NOTABLE_GAIN,
    }


def _device(device: DeviceResults, knowledge: Knowledge) -> dict[str, Any]:
    views = dict.fromkeys(topic.view for topic in all_topics() if topic.findings)
    # Changing hosts have no id that lasts, and a link to their device must.
    identity = device.hardware.identity if device.hosts == 1 else device.hardware.device_class
    return {
        "id": short_hash(identity),
        "name": device.name,
        "class": device.hardware.device_class,
        "hosts": device.hosts,
        "runs": [run.header.run_id for run in device.runs],
        "answer": [
            {
                "section": statement.section.value,
                "text": statement.text,
                "rank": statement.rank,
                "results": statement.results,
                "command": statement.command,
                "code": "\n".join(knowledge.code_of(statement, device.kind)),
            }
            for statement in answer_of(device, command_in_its_folder)
        ],
        "findings": {view: list(map(asdict, findings(device, view))) for view in views},
        **{key: part(device) for topic in all_topics() for key, part in topic.page.items()},
        "tables": sortable_tables(device),
    }


def _vendor(card: Mapping[str, Any]) -> dict[str, Any]:
    facts = {name: card[name] for name in ("name", "architecture", "tdp_w", "source")}
    return facts | {"ceilings": published_ceilings(card["gb_per_s"], card["tflop_per_s"])}


def _records(frame: pd.DataFrame) -> Any:
    """With null for each number that is missing or not finite, within lists too."""
    return json.loads(json.dumps(frame.to_dict("records")), parse_constant=lambda _: None)
