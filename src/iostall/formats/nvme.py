"""An NVMe drive's SMART log, from `nvme smart-log` or `smartctl` as JSON, and a queue's requests, from debugfs.

    {"critical_warning": 0, "temperature": 306, "avail_spare": 100, "data_units_read": 14051417, ...}
    00000000d1e2f3a4 {.op=READ, .cmd_flags=, .rq_flags=IO_STAT, .state=in_flight, .tag=7, .internal_tag=-1}

nvme-cli gives kelvin and smartctl Celsius. A data unit is 512,000 bytes. Linux block/blk-mq-debugfs.c prints requests.
"""

from iostall.errors import FormatError
from iostall.formats.tool_json import document, first_number

SMART_COLUMNS = (
    *("critical_warning", "temperature_celsius", "spare_percent", "used_percent"),
    *("media_errors", "read_bytes", "written_bytes"),
)
QUEUE_COLUMNS = ("in_flight_commands", "submission_backlog_commands", "completion_backlog_commands")

_SMARTCTL_LOG = "nvme_smart_health_information_log"
_DATA_UNIT_BYTES = 512_000
_ZERO_CELSIUS = 273


def parse_smart(text: str) -> tuple[int | None, ...]:
    output = document(text)
    is_smartctl = isinstance(output, dict) and _SMARTCTL_LOG in output
    log = output[_SMARTCTL_LOG] if is_smartctl else output
    if first_number(log, "media_errors|data_units_read") is None:
        raise FormatError("the answer holds no NVMe SMART log")
    temperature = first_number(log, "temperature")
    if temperature is not None and not is_smartctl:
        temperature = temperature - _ZERO_CELSIUS if temperature >= _ZERO_CELSIUS else None
    return (
        first_number(log, "critical_warning"),
        temperature,
        first_number(log, "avail_spare|available_spare"),
        first_number(log, "percent_used|percentage_used"),
        first_number(log, "media_errors"),
        first_number(log, "data_units_read", _DATA_UNIT_BYTES),
        first_number(log, "data_units_written", _DATA_UNIT_BYTES),
    )


def parse_queue(busy: str, dispatch: str) -> tuple[int, int, int]:
    """``busy`` lists the requests that were started, and ``dispatch`` those that the driver had no room for."""
    completed = busy.count(".state=complete")
    return max(0, busy.count("{") - completed), dispatch.count("{"), completed
