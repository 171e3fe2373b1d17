"""Matches paths, endpoints and programs against shell-style patterns, in which `*` also matches `/`."""

import fnmatch
import re
import tomllib
from collections.abc import Iterable
from functools import cache, lru_cache
from importlib.resources import files

from callwarden import limits
from callwarden.events.paths import get_path_key
from callwarden.events.programs import get_program_key, split_program_name

_WILDCARD = re.compile(r"[*?\[]")
_CHARACTER_CLASS = r"\[!?+\]?+[^\]]*\]"
_DIGIT_OR_CLASS = re.compile(rf"([0-9])|{_CHARACTER_CLASS}")
_NON_LITERAL = re.compile(rf"[*?]|{_CHARACTER_CLASS}")


@cache
def load_named_lists() -> dict[str, list[str]]:
    return tomllib.loads(files(__package__).joinpath("patterns.toml").read_text())


def expand_named_lists(patterns: Iterable[str]) -> list[str]:
    """Replaces each `@NAME` by that list from patterns.toml. Raises ValueError if there is none."""
    expanded = []
    for pattern in patterns:
        if not pattern.startswith("@"):
            expanded.append(pattern)
        elif (members := load_named_lists().get(pattern[1:])) is None:
            raise ValueError(f"there is no list {pattern}; the lists are {', '.join(load_named_lists())}")
        else:
            expanded += expand_named_lists(members)
    return expanded


def list_digit_patterns(patterns: Iterable[str]) -> list[str]:
    """Returns those that may tell one digit from another, each widened so that it no longer does."""
    keys = dict.fromkeys(map(get_path_key, expand_named_lists(patterns)))
    widened = (_DIGIT_OR_CLASS.subn(lambda match: "[0-9]" if match[1] else "?", key) for key in keys)
    return [pattern for pattern, replacement_count in widened if replacement_count]


class PatternSet:
    """A regular expression is slow to compile and to run, so one is used only if the text has its longest literal."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._literals = set()
        self._others: dict[str, list[str]] = {}  # by their longest literal
        self._regexes: dict[str, re.Pattern[str]] = {}
        prefixes = []
        suffixes = []
        for pattern in dict.fromkeys(map(get_path_key, expand_named_lists(patterns))):
            match len(_WILDCARD.findall(pattern)):
                case 0:
                    self._literals.add(pattern)
                case 1 if pattern.endswith("*"):
                    prefixes.append(pattern[:-1])
                case 1 if pattern.startswith("*"):
                    suffixes.append(pattern[1:])
                case _:
                    self._others.setdefault(max(_NON_LITERAL.split(pattern), key=len), []).append(pattern)
        self._prefixes = tuple(prefixes)
        self._suffixes = tuple(suffixes)

    def matches(self, text: str) -> bool:
        """A path must be given as `get_path_key` spells it."""
        if text in self._literals or text.startswith(self._prefixes) or text.endswith(self._suffixes):
            return True
        for literal in self._others:
            if literal in text and (self._regexes.get(literal) or self._compile_regex(literal)).match(text):
                return True
        return False

    def _compile_regex(self, literal: str) -> re.Pattern[str]:
        self._regexes[literal] = re.compile("|".join(map(fnmatch.translate, self._others[literal])))
        return self._regexes[literal]


@lru_cache(limits.CACHED_PROGRAMS)
def list_program_files(program: str | None) -> tuple[str, ...]:
    """Returns the keys of its executable and its script."""
    if not program:
        return ()
    parts = split_program_name(get_program_key(program))
    return (parts.executable, parts.script) if parts.script else (parts.executable,)


def get_command_name(program: str) -> str:
    """Returns the file name of its script, or else its command."""
    parts = split_program_name(program)
    return parts.script.rpartition("/")[2] if parts.script else parts.command


class ProgramPatternSet:
    """A pattern with a `/` matches the executable or the script. Any other matches the command name."""

    def __init__(self, patterns: Iterable[str]) -> None:
        expanded = expand_named_lists(patterns)
        self._paths = PatternSet(pattern for pattern in expanded if "/" in pattern)
        self._commands = PatternSet(pattern for pattern in expanded if "/" not in pattern)
        self.matches = lru_cache(limits.CACHED_PROGRAMS)(self._matches)

    def _matches(self, program: str | None) -> bool:
        if not program:
            return False
        return self._commands.matches(get_command_name(program)) or any(
            map(self._paths.matches, list_program_files(program))
        )


@cache
def get_patterns(*patterns: str) -> PatternSet:
    return PatternSet(patterns)


@cache
def get_program_patterns(*patterns: str) -> ProgramPatternSet:
    return ProgramPatternSet(patterns)
