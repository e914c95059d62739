import dataclasses

import pytest

from tests.cache.records import PROBLEM
from tests.report.browser import chromium
from tests.report.searches import MARKUP, store_markup, store_search

pytestmark = pytest.mark.slow


def test_a_real_search_and_markup_in_a_browser(caches, flashgen, tmp_path):
    assert flashgen("tune --heads 2 --seqlen 64 --head-dim 16 --trials 5").status == 0
    store_search(caches[0], problem=dataclasses.replace(PROBLEM, batch=4))
    store_markup(caches[0])
    searches = flashgen("report --json").json["searches"]
    number = 1 + next(index for index, search in enumerate(searches) if "length 64" in search["title"])
    source = flashgen("inspect --heads 2 --seqlen 64 --head-dim 16").out
    page, backgrounds = tmp_path / "report.html", set()

    def each(selector, expression):
        return tab.evaluate(f"[...document.querySelectorAll({selector!r})].map(e => {expression})")

    with chromium(tmp_path / "profile") as tab:
        for width, scheme in ((1280, "light"), (360, "dark")):
            tab.open(page, width, scheme)
            each("summary", "e.parentNode.open || e.click()")
            assert len(each(".search", "e.id")) == 4 and each("script, img, iframe, [src]", "e.tagName") == []
            assert each(".reason", "e.innerText").count(MARKUP + "\\ud800") == 2
            assert each(f"#search-{number} pre", "e.innerText") == [source]
            assert len(set(each(f"#search-{number} pre i", "getComputedStyle(e).color"))) >= 4
            assert each(f"#search-{number} h3 .tag", "e.innerText") == ["estimated"] * 3

            dots = each(f"#search-{number} circle", "e.getBoundingClientRect().x")
            assert len(dots) == 5 and dots == sorted(set(dots)) and 0 < dots[0] < dots[-1] < width
            assert each("html", "e.scrollWidth <= e.clientWidth") == [True]
            assert all(each("a", "!!document.querySelector(e.hash)"))
            backgrounds.update(each("body", "getComputedStyle(e).backgroundColor"))

            assert [sent["request"]["url"] for sent in tab.heard("Network.requestWillBeSent")] == [page.as_uri()]
            assert tab.heard("Log.entryAdded") == []  # which would name a request that the page's policy blocked
    assert len(backgrounds) == 2
