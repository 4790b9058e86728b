"""These are all the tables, by name."""

from benchmarks import (
    channels,
    control,
    hub,
    language,
    memory,
    micro,
    phones,
    quantization,
    runtimes,
    searches,
    serving,
    sparsity,
)

_MODULES = (sparsity, channels, quantization, searches, memory)
_MODULES_WITH_PAGES = (serving, hub, phones, micro, runtimes, control, language)
TABLES = {
    table.name: table for module in (*_MODULES, *_MODULES_WITH_PAGES) for table in module.TABLES
}
