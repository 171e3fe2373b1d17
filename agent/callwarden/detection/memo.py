"""Lets accesses that no detector can tell apart share what has been concluded from the first of them.

A memo never changes a result. Besides equal accesses, these share one:

- Paths that differ only in digits, such as a pid or a date, unless a pattern distinguishes digits in them.
- One service's reads in a directory that its baseline covers as a whole, unless a pattern matches them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from callwarden.detection.patterns import PatternSet, list_digit_patterns
from callwarden.detection.rules.definition import Rule
from callwarden.detection.rules.history import Recorder
from callwarden.detection.rules.matcher import Case, list_target_patterns
from callwarden.events.accesses import FILE_OPERATIONS, Access, Operation
from callwarden.events.grouped import ProcessEvent
from callwarden.events.paths import get_path_key
from callwarden.text_cache import TextCache

_ZERO = ord("0")
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
# `get_path_key` tells /lib64 from /lib65, and a template keeps the numbers of a device.
_PATHS_WITH_SIGNIFICANT_DIGITS = ("*/lib[0-9][0-9]/*", "/dev/*")
# The lists that the access baseline consults for a result that it stores in a memo.
_BASELINE_LISTS = ("@library_paths", "@secrets")
_READ = Operation.READ.value
_MAX_KNOWN_SERVICES = 16


@dataclass(slots=True)
class AccessMemo:
    """Each detector fills its own fields, from an access's operation, target, error, detail and target program."""

    rule_cases: list[Case] | None = None  # those that some process may satisfy; None until the rules have seen one
    record_access: Recorder | None = None  # adds it to the rules' history
    is_ignored: bool = False  # by the access baseline
    known_services: tuple[str, ...] = ()  # some of those whose baseline has the access
    may_install_program: bool = True  # or run a relocated one
    is_directory: bool = False  # it stands for files of any name

    def add_known_service(self, service: str) -> None:
        if not self.is_directory and len(self.known_services) < _MAX_KNOWN_SERVICES:
            self.known_services += (service,)


class MemoTable:
    """Valid for one bundle and one policy. `is_directory_known` takes a service and the path key of a directory."""

    def __init__(self, rules: Sequence[Rule], is_directory_known: Callable[[str, str], bool]) -> None:
        self._is_directory_known = is_directory_known
        digit_patterns = list_digit_patterns([*list_target_patterns(rules, FILE_OPERATIONS), *_BASELINE_LISTS])
        self._paths_with_significant_digits = PatternSet([*digit_patterns, *_PATHS_WITH_SIGNIFICANT_DIGITS])
        self._significant_reads = PatternSet([*list_target_patterns(rules, {_READ}), *_BASELINE_LISTS, "/dev/*"])
        # A shape is a target in which each digit is 0. False means that the accesses with this key share no memo.
        self._by_shape = TextCache[tuple[object, ...], AccessMemo | Literal[False]]()
        self._by_directory = TextCache[tuple[object, ...], AccessMemo | Literal[False]]()
        self._by_target = TextCache[tuple[object, ...], AccessMemo]()

    def find_memos(self, events: list[ProcessEvent[Access]]) -> list[AccessMemo]:
        memos = []
        get_memo = self._by_shape.get
        for event in events:
            access = event.event
            shape = access.target.encode("utf-8", "surrogatepass").translate(_DIGITS_TO_ZERO)
            key = access.operation, shape, access.error, access.detail, access.target_program
            if (memo := get_memo(key)) is None:
                memo = self._select_memo(event, has_digits=_ZERO in shape)
                self._by_shape.add(key, memo, len(shape) + len(access.detail))
            if memo is False:
                target_key = key, access.target
                text_length = len(shape) + len(access.detail)
                memo = self._by_target.get(target_key) or self._by_target.add(target_key, AccessMemo(), text_length)
            memos.append(memo)
        return memos

    def _select_memo(self, event: ProcessEvent[Access], *, has_digits: bool) -> AccessMemo | Literal[False]:
        """Returns the memo for the shape of this access."""
        access = event.event
        path = get_path_key(access.target)
        is_path = access.operation in FILE_OPERATIONS and path.startswith("/") and not access.target_program
        if has_digits and (not is_path or self._paths_with_significant_digits.matches(path)):
            return False
        if not is_path or access.operation != _READ:
            return AccessMemo()
        service = event.lineage.service
        directory = path.rpartition("/")[0]
        key = directory, service, access.error, access.detail
        if (memo := self._by_directory.get(key)) is None:
            is_known = self._is_directory_known(service, directory)
            memo = AccessMemo(known_services=(service,), is_directory=True) if is_known else False
            self._by_directory.add(key, memo, len(directory) + len(service) + len(access.detail))
        return memo if memo and not self._significant_reads.matches(path) else AccessMemo()
