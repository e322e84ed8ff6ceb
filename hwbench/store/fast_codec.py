"""Decode well-formed lines several times as fast as `codec`, for long histories."""

from importlib.util import find_spec

from hwbench.store.schema import FORMAT_VERSION, Header, Record

_RECORD_START = b'{"kind":"case",'
_HEADER_START = b'{"kind":"header","format_version":%d,' % FORMAT_VERSION

# A GPU machine that installs nothing may lack it, and `codec` then reads every line.
if _HAS_MSGSPEC := find_spec("msgspec") is not None:
    import msgspec

    _records, _headers = msgspec.json.Decoder(Record), msgspec.json.Decoder(Header)


def decode_plain_line(line: bytes) -> Header | Record | None:
    """None for any other line, such as one with a "NaN" or a mistake, which `codec` then reads."""
    if not _HAS_MSGSPEC:
        return None
    try:
        if line.startswith(_RECORD_START):
            return _records.decode(line)
        return _headers.decode(line) if line.startswith(_HEADER_START) else None
    except (msgspec.MsgspecError, ValueError, RecursionError):
        return None
