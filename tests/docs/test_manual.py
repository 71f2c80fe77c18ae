"""The manual's links lead somewhere, and its reference pages say what the code does."""

import re

import pytest

import orthotrain
from tests.docs.test_run_pages import blocks
from tests.training.runs import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("plugins/*/*.md"))]


@pytest.mark.parametrize(
    ("page", "sections"),
    [
        ("masks", [None]),
        ("gating", ["Any module", "In CI"]),
        ("kernels", ["Judge any function"]),
        ("kernels-reference", [None]),
    ],
)
def test_the_python_examples_run(page, sections):
    examples = [one for section in sections for one in blocks(page, "python", section)]
    assert examples
    exec(compile("\n".join(examples), f"{page}.md", "exec"), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text(encoding="utf-8")):
        name, _, heading = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if heading:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert heading in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_ops_page_lists_each_built_in_implementation():
    text = (ROOT / "docs/kernels-reference.md").read_text(encoding="utf-8")
    rows = re.findall(r"(?m)^\| `(\w+)` \| (`.*?`) \| `\(", text)
    listed = {(op, name) for op, names in rows for name in re.findall(r"\w+", names)}
    built_in = {(x.op, x.name) for x in orthotrain.Registry().implementations if x.built_in}
    assert listed == built_in
