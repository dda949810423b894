"""Each page's Python examples run in order, in an empty folder, and its links lead somewhere."""

import re

import pytest
from support import ROOT, run_python

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def marked(page):
    downloads = re.search(r'"[A-Z][\w-]+/[\w.-]+"', "".join(examples_of(page)))  # names a model on the hub
    return pytest.param(page, id=page.name, marks=[pytest.mark.hub] if downloads else [])


@pytest.mark.parametrize("page", [marked(page) for page in PAGES if examples_of(page)])
def test_the_examples_run(page, tmp_path, request):
    offline = {} if request.node.get_closest_marker("hub") else {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    program = "\n".join([*examples_of(page), "print('done')"])
    assert run_python(program, cwd=tmp_path, PYTHONPATH=str(ROOT), **offline).endswith("done")


def test_the_links_lead_to_files_and_the_readme_lists_every_page():
    def targets(page):
        return {
            (page.parent / link).resolve()
            for link in re.findall(r"\]\((?!http)([\w./-]+)[#)]", page.read_text("utf-8"))
        }

    assert [target for page in PAGES for target in targets(page) if not target.exists()] == []
    assert set(PAGES[1:]) <= targets(PAGES[0])


def test_the_links_lead_to_headings():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = [
        (page, *link) for page in PAGES for link in re.findall(r"\]\(([\w./-]*)#([\w-]+)\)", page.read_text("utf-8"))
    ]
    assert links
    assert [link for link in links if link[2] not in anchors(link[0].parent / link[1] if link[1] else link[0])] == []
