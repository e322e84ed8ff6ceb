"""What hwbench knows about its own benchmarks. No other part of the engine names one.

Each module here has a `TOPIC`, and is found without being listed anywhere.
"""

import pkgutil
from functools import cache
from importlib import import_module

from hwbench.results.topic import Topic
from hwbench.store.schema import Declaration, Plan, Record

_USERS, _WITHOUT_A_TOPIC, _NOTHING_DECLARED = Topic(view="other"), Topic(), Declaration()


@cache
def all_topics() -> list[Topic]:
    modules = (import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__))
    return sorted((module.TOPIC for module in modules), key=lambda topic: topic.order)


@cache
def topic_of(built_in: str | None) -> Topic:
    if built_in is None:
        return _USERS
    return next((topic for topic in all_topics() if built_in in topic.benchmarks), _WITHOUT_A_TOPIC)


def is_reserved(name: str) -> bool:
    return name in topic_of(name).reserved


def usual_name(record: Record) -> str | None:
    """None for a benchmark that is not hwbench's own."""
    return record.built_in or (record.benchmark if is_reserved(record.benchmark) else None)


def topics_declaration(built_in: str | None) -> Declaration:
    return topic_of(built_in).benchmarks.get(built_in or "", _NOTHING_DECLARED)


def declaration_in(plan: Plan, record: Record) -> Declaration:
    """The one that the run has stored, or for an older run the one that a topic has."""
    return plan.declarations.get(record.benchmark) or topics_declaration(usual_name(record))
