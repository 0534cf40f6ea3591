"""The manual's links lead somewhere, and its reference pages leave nothing out."""

import re

import optstate
import pytest
from docs.extract import FENCED, PAGES, ROOT

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return FENCED.sub("", page.read_text())


def links(page):
    """Each as the file that it leads to, and the anchor in that."""
    text = re.sub(r"`[^`\n]*`", "code", prose(page))
    found = re.findall(r"\]\((?!\w+://)([^)#]*)#?([^)]*)\)", text)
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]


@each_page
def test_links_lead_to_files_and_headings(page):
    assert [path for path, _ in links(page) if not path.exists()] == []
    assert [(path, to) for path, to in links(page) if to and to not in anchors(path)] == []


@each_page
def test_the_source_files_that_a_page_names_exist(page):
    folders = "cmake|codegen|examples|include|runtime|schema/format|tests"
    named = re.findall(rf"`((?:{folders})/[\w./-]*)[` ]", prose(page))
    assert [path for path in named if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) - {path for path, _ in links(PAGES[0])} == set()


def test_every_error_code_has_a_cause_and_a_cure():
    header = (ROOT / "include/optstate/error.hpp").read_text()
    enum = re.search(r"enum class Code .*?\n};", header, re.DOTALL)[0]
    codes = re.findall(r"^  (\w+),", enum, re.MULTILINE)
    rows = re.findall(
        r"^\| `(\w+)` \| .+ \| .+ \|$", prose(ROOT / "docs/reference/errors.md"), re.MULTILINE
    )
    assert "damaged" in codes
    assert sorted(rows) == sorted(codes)


def test_every_option_is_described():
    options = {*optstate.SaveOptions.__annotations__, *optstate.LoadOptions.__annotations__}
    assert options - set(re.findall(r"`(\w+)`", prose(ROOT / "docs/reference/options.md"))) == set()


def test_every_public_python_name_is_described():
    described = re.findall(r"`(\w+)`", prose(ROOT / "docs/reference/python.md"))
    assert set(optstate.__all__) - set(described) == {"__version__"}
