"""The manual's links lead somewhere, and its commands, code and zoo files are well formed."""

import ast
import json
import re
import tomllib

import jsonschema
import pytest

from dawn_dist.frontends.config import settings, zoo
from tests.deployment.commands import check_dawn
from tests.manual.pages import FENCED, PAGES, ROOT, blocks, commands

every_page = pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
SCHEMA = json.loads((ROOT / "docs/zoo.schema.json").read_text())
GOALS = re.search(r"^\.PHONY: (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1].split()


def prose(page):
    return FENCED.sub("", page.read_text())


def links(page):
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@every_page
def test_links_lead_to_files_and_headings(page):
    assert [link for link in links(page) if not link[0].exists() or (link[1] and link[1] not in anchors(link[0]))] == []


@every_page
def test_tables_have_rows(page):
    assert re.findall(r"^.*\n\|[-:| ]+\n(?!\|)", prose(page), re.MULTILINE) == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES.values()) - {path for path, _ in links(PAGES["README"])} == {PAGES["README"]}


@every_page
def test_commands_are_those_that_dawn_and_make_take_and_name_files_that_exist(page):
    for words in (words for block in blocks(page) for line in block.lines for words in commands(line)):
        if words[0] == "dawn" and not words[1].startswith("--"):
            check_dawn(words)
        assert words[0] != "make" or words[1] in GOALS
        for word in words:
            assert not re.match(r"(examples|benchmarks|cluster)/", word) or (ROOT / word.split(":")[0]).exists(), word


@every_page
def test_code_parses_and_zoo_files_fit_the_schema(page):
    for block in blocks(page):
        if block.language == "python":
            ast.parse(block.text)
        if block.language == "toml" and "source =" in block.text:
            jsonschema.validate(tomllib.loads(block.text), SCHEMA)


def test_the_schema_and_the_page_have_the_keys_that_dawn_reads():
    assert SCHEMA["properties"].keys() == set(zoo.TOP_KEYS)
    assert SCHEMA["definitions"]["model"]["properties"].keys() == settings.READERS.keys()
    assert [key for key in settings.READERS if f"`{key}`" not in PAGES["zoo-files"].read_text()] == []


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/**/zoo*.toml")), ids=lambda path: path.stem)
def test_the_examples_fit_the_schema(path):
    jsonschema.validate(tomllib.loads(path.read_text()), SCHEMA)
