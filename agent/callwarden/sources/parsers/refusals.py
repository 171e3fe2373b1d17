"""Recognizes files that are no log of calls, so that an error can say what they are."""

import codecs
import re
from collections import Counter

from callwarden.events.vocabulary import is_syscall_name, normalize_call_name
from callwarden.sources.parsers import columns
from callwarden.sources.parsers.base import CHUNK_BYTES

_REASONS_BY_PREFIX = {
    b"version https://git-lfs.": "it is a Git LFS pointer: fetch the file with `git lfs pull`",
    b"PERFILE2": "it is perf's binary data: give the output of `perf trace -i FILE`",
    b"LPKSHHRH": "it is a binary journal: give the output of `journalctl --file FILE -o json`",
    b"BZh": "it is compressed with bzip2: give the output of `bzcat FILE`",
    b"\xfd7zXZ": "it is compressed with xz: give the output of `xzcat FILE`",
    b"\x28\xb5\x2f\xfd": "it is compressed with zstd: give the output of `zstdcat FILE`",
    b"PK\x03\x04": "it is a ZIP archive or a spreadsheet: unpack it, or save it as CSV",
    codecs.BOM_UTF16_LE: "it is UTF-16, not UTF-8 text: give the output of `iconv -f UTF-16 -t UTF-8 FILE`",
    codecs.BOM_UTF16_BE: "it is UTF-16, not UTF-8 text: give the output of `iconv -f UTF-16 -t UTF-8 FILE`",
}
_PCAPNG_BYTE_ORDER_MARKS = (b"\x4d\x3c\x2b\x1a", b"\x1a\x2b\x3c\x4d")
_TABLE_REASON = (
    "it is a table, with no pid and call columns: give it to `train`, or to `scan` with a model that was trained on "
    "a table"
)
_MAX_TITLE_LINES = 5
_HASH_OR_LABEL = re.compile(rb"(?i)[0-9a-f]{32,}|benign|goodware|normal|malware|malicious|attack")
_OBJECT_BOUNDARY = re.compile(rb"\n}\s*{")
_REPORT_KEY = re.compile(rb'"(?:behavior|info|signatures)"')
_FALCO_ALERT = re.compile(rb":\d\d\.\d{9}\S*: (?:Emergency|Alert|Critical|Error|Warning|Notice|Informational|Debug) ")
# Such a line starts with an emoji of four bytes.
_TETRAGON_COMPACT_EVENT = re.compile(rb"(?m)^\xf0\x9f.. (?:process|exit) ")
_NUMBERED_TITLE = re.compile(rb"(\D*)(\d{1,9})")


def identify_other_content(sample: bytes) -> str | None:
    """Returns what `sample` is, as a reason for having no calls, or None if that is unknown."""
    if reason := next((each for prefix, each in _REASONS_BY_PREFIX.items() if sample.startswith(prefix)), None):
        return reason
    if b"\0" in sample:
        if sample.startswith(b"\n") and any(mark in sample[:12] for mark in _PCAPNG_BYTE_ORDER_MARKS):
            return "it is a binary capture: give the output of `sysdig -r FILE`"
        return "it is a tar archive: unpack it" if b"ustar" in sample[250:265] else "it is not UTF-8 text"
    start = sample[:256].lstrip()
    if start.startswith(b"<"):
        return "it is HTML or XML"
    if re.match(rb"\[\s*\{", start):
        return "it is a JSON array, not one object on each line: give the output of `jq -c '.[]' FILE`"
    if start.startswith(b"{"):
        return "it is not JSON with one object on each line: if it is indented, give the output of `jq -c . FILE`"
    if _FALCO_ALERT.search(sample[:4096]):
        return "it is Falco's text output: run Falco with `-o json_output=true`"
    if _TETRAGON_COMPACT_EVENT.search(sample[:4096]):
        return "it is Tetragon's compact output, which has no pids: run `tetra getevents -o json`"
    if columns.has_vague_header(sample):
        return "the column beside its pids has no system calls: if those names are calls, give --format columns"
    return _TABLE_REASON if _is_table(sample) else None


def is_indented_log(sample: bytes) -> bool:
    """Tells JSON Lines that have been indented from a sandbox's report, which is one object."""
    is_complete = len(sample) < CHUNK_BYTES and sample.rstrip().endswith(b"\n}")
    return bool(_OBJECT_BOUNDARY.search(sample)) or (is_complete and not _REPORT_KEY.search(sample))


def _is_table(sample: bytes) -> bool:
    """Returns whether `sample` has a header, or rows that have both data and identifiers or labels."""
    lines = [line for line in sample.split(b"\n", 50)[:50] if line.strip() and not line.startswith(b"#")]
    text = b"".join(lines)
    separator = max(b",", b";", b"\t", b"|", key=text.count)
    rows = [[cell.strip(b'" ') for cell in line.split(separator if separator in text else None)] for line in lines]
    if any(_is_header(row, rows[index + 1 :]) for index, row in enumerate(rows[:_MAX_TITLE_LINES])):
        return True
    if len(rows) < 2 or 2 * sum(len(row) > 1 for row in rows) <= len(rows):
        return False
    if 2 * sum(any(map(_HASH_OR_LABEL.fullmatch, (*row[:2], *row[-1:]))) for row in rows) > len(rows):
        return True
    if len(rows) > 3 and len({len(row) for row in rows[:-1]}) == 1 and {row[-1] for row in rows[:-1]} == {b"0", b"1"}:
        return True
    # The same columns are numbers in each row, and the others are text.
    is_text_by_column, count = Counter(tuple(cell[:1].isalpha() for cell in row) for row in rows).most_common(1)[0]
    has_numbers = any(cell[:1].isdigit() for cell in rows[-1])
    return 2 * count > len(rows) and any(is_text_by_column) and has_numbers


def _is_header(row: list[bytes], later_rows: list[list[bytes]]) -> bool:
    titles = [cell for cell in row if cell]
    if any(title.endswith(b":") for title in titles):  # it is a label and its value
        return False
    if len(titles) < 2 or len(set(titles)) < len(titles) or not later_rows:
        return False
    numbered = [match for title in titles if (match := _NUMBERED_TITLE.fullmatch(title))]
    numbers = [int(match[2]) for match in numbered]
    if len(numbers) >= 8 and numbers == list(range(numbers[0], numbers[0] + len(numbers))):
        return True
    words = [title for title in titles if not title.isdigit()]
    call_count = sum(is_syscall_name(normalize_call_name(word.decode(errors="replace"))) for word in words)
    if not words or 2 * call_count > len(words):
        return False
    # A list of calls repeats its names, and a header's stand nowhere else.
    later_cells = {cell for later_row in later_rows for cell in later_row}
    has_equal_width = 2 * sum(len(later_row) == len(row) for later_row in later_rows) >= len(later_rows)
    return has_equal_width and later_cells.isdisjoint(words)
