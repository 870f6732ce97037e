"""Every link in the manual, and every mention of a page elsewhere, leads to a file and a heading."""

import re

from tests.support.agents import ROOT

README = ROOT / "README.md"
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
FOLDERS = ("benchmarks", "bin", "deploy", "elaunch", "examples", "tests")


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        yield (page.parent / target).resolve() if target else page, anchor


def leads_somewhere(target, anchor):
    return target.exists() and (not anchor or anchor in anchors(target))


def test_links_lead_somewhere():
    found = [(page, link) for page in [README, ROOT / "CHANGELOG.md", *MANUAL] for link in links(page)]
    assert len(found) > len(MANUAL)
    assert [(page, link) for page, link in found if not leads_somewhere(*link)] == []


def test_the_readme_lists_every_page():
    assert set(MANUAL) - {target for target, _ in links(README)} == set()


def test_pages_that_other_files_mention_exist():
    files = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*") if path.is_file()]
    found = [
        (path, ROOT / target, anchor)
        for path in files
        if path.suffix != ".pyc"
        for target, anchor in re.findall(
            r"\b(docs/[\w/-]+\.(?:md|svg))#?([\w-]*)", path.read_text(errors="replace")
        )
    ]
    assert found
    assert [(path, *link) for path, *link in found if not leads_somewhere(*link)] == []
