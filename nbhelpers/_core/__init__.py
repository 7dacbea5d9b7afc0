"""What knows nothing of models: errors, progress, processes, locks, upstream's private names."""

from nbhelpers._core import system
from nbhelpers._core.checklist import Check
from nbhelpers._core.console import Progress, report_status, shorten, show_command, size_text
from nbhelpers._core.errors import CookbookError, require_known, without_colour
from nbhelpers._core.imports import as_if_absent, collect_garbage_rarely
from nbhelpers._core.locks import host_cores, locked, machine_lock
from nbhelpers._core.progress import advance, showing_progress
from nbhelpers._core.textfile import Json, read_bytes, read_json_object, read_text
