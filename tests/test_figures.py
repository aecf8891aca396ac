"""The manual's tables are those of the benchmarks' data file."""

import pytest

from benchmarks import measure, tables


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda path: path.name)
def test_each_table_is_that_of_the_data_file(page):
    text = page.read_text()
    assert tables.TABLE.search(text) and text == tables.filled(text, tables.load())


def test_each_part_is_measured_and_shown():
    data, names = tables.load(), tables.TABLE.findall(tables.PAGES[1].read_text())
    assert data["parts"].keys() == measure.PARTS.keys()
    assert {name for name, part in data["parts"].items() if part["figures"]} == {*names} - {
        "machine"
    }
    assert all(all(row[1:]) for row in tables.rows(data, "headlines"))
