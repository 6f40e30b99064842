import re

from manual.blocks import PAGES, ROOT, name_of, tokens_of


def anchors_of(page):
    blocks = tokens_of(page)
    titles = (blocks[at + 1].content for at, block in enumerate(blocks) if block.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links_of(page):
    """The file and the anchor of each one that stays in the project."""
    for part in (part for block in tokens_of(page) for part in block.children or []):
        link = part.attrs.get("href") or part.attrs.get("src")
        if link and "://" not in link:
            file, _, anchor = link.partition("#")
            yield page.parent / file if file else page, anchor


def test_every_link_in_the_manual_leads_somewhere():
    anchors = {page: anchors_of(page) for page in PAGES}
    broken = [
        f"{name_of(page)}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links_of(page)
        if not target.exists() or (anchor and anchor not in anchors[target.resolve()])
    ]
    assert not broken


def test_the_readme_lists_every_page():
    assert set(PAGES) - {target for target, _ in links_of(ROOT / "README.md")} <= {ROOT / "README.md"}
