"""Put the page's content together."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import pandas as pd

from hwbench.analysis.findings import findings
from hwbench.analysis.page.cards import card_of
from hwbench.analysis.page.details import result_details, run_details
from hwbench.analysis.page.like_cases import like_cases
from hwbench.analysis.page.sortable import sortable_tables
from hwbench.results.result import DeviceResults, short_hash
from hwbench.topics import all_topics
from hwbench.topics.ceilings import published_ceilings

_SIZE_AND_POWER_LIMIT = re.compile(r", \d+ GiB, \d+ SMs(, \d+ W)?")


def page_content(
    devices: Sequence[DeviceResults],
    frames: Mapping[str, pd.DataFrame],
    catalogue: Sequence[Mapping[str, Any]],
    history: Mapping[str, Any] | None,
) -> dict[str, Any]:
    """Strict JSON can hold it. A figure's `results` are keys of the page's `results`."""
    return {
        "devices": list(map(_device, devices, _short_names(devices))),
        "vendors": [_vendor(card) for card in catalogue],
        "frames": {name: _records(frame) for name, frame in frames.items()},
        "cases": like_cases(devices),
        "results": {r.id: row for device in devices for r, row in result_details(device)},
        "runs": {run.header.run_id: run_details(run) for d in devices for run in d.runs},
        "history": history,
    }


def _short_names(devices: Sequence[DeviceResults]) -> list[str]:
    """Without a card's size and power limit, unless those tell two cards apart."""
    names = [_SIZE_AND_POWER_LIMIT.sub("", device.name, count=1) for device in devices]
    pairs = zip(names, devices, strict=True)
    return [name if names.count(name) == 1 else device.name for name, device in pairs]


def _device(device: DeviceResults, short_name: str) -> dict[str, Any]:
    views = dict.fromkeys(topic.view for topic in all_topics() if topic.findings)
    return {
        "id": short_hash(device.hardware.identity),
        "name": device.name,
        "short_name": short_name,
        "class": device.hardware.device_class,
        "runs": [run.header.run_id for run in device.runs],
        "card": card_of(device),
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
