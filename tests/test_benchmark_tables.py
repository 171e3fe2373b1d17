"""The tables that the benchmarks publish are those that docs/benchmarks.md has markers for."""

import re
from fnmatch import fnmatch

import pytest

from tests.support.prerequisites import ROOT


@pytest.fixture(scope="module")
def page():
    return (ROOT / "docs/benchmarks.md").read_text()


@pytest.fixture(scope="module")
def marker_names(page):
    return re.findall(r"<!-- table: (\S+) -->", page)


@pytest.fixture(scope="module")
def source():
    paths = [*ROOT.glob("benchmarks/*.py"), ROOT / "benchmarks/intrusions/report.py"]
    return "".join(path.read_text() for path in paths)


@pytest.fixture(scope="module")
def published_patterns(source):
    """The first argument of each call of publish_table, with `*` for each field of an f-string."""
    return [re.sub(r"{.*?}", "*", name) for name in re.findall(r'publish_table\(\s*f?"(.+?)"', source)]


def test_each_block_is_closed_and_has_its_own_name(page, marker_names):
    assert re.findall(r"<!-- (table|end)\b", page) == ["table", "end"] * len(set(marker_names))


def test_each_published_table_has_a_block(marker_names, published_patterns):
    assert published_patterns
    assert [pattern for pattern in published_patterns if not any(fnmatch(name, pattern) for name in marker_names)] == []


def test_each_block_is_named_by_a_benchmark(marker_names, published_patterns, source):
    computed_names = [name for name in marker_names if f'"{name}"' not in source]
    assert [name for name in computed_names if not any(fnmatch(name, pattern) for pattern in published_patterns)] == []
