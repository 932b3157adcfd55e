"""The runbooks: a page for each family of faults, with a section for each kind."""

import re

from vllm_watchdog.knowledge.advice import page_for
from vllm_watchdog.knowledge.data_files import FOLDER
from vllm_watchdog.verdict import Kind

PAGES = FOLDER / "runbook_pages"
_LINK = re.compile(r"\[([^\]]+)\]\(([\w.]*)#([\w-]+)\)")


def runbook_text(kind: Kind) -> str:
    """Markdown without links: the page's opening, the kind's section, and the sections of that page that it cites.

    Empty for a kind that a later release added.
    """
    page = page_for(kind)
    if page is None:
        return ""
    opening, *rest = re.split(r"^(?=## )", (PAGES / f"{page}.md").read_text(encoding="utf-8"), flags=re.MULTILINE)
    sections = {section.split()[1].lower(): section for section in rest}
    cited = [anchor for _, other_page, anchor in _LINK.findall(sections[kind]) if not other_page]
    text = "".join([opening, sections[kind], *(sections[anchor] for anchor in dict.fromkeys(cited))])
    return _LINK.sub(r"\1", text).rstrip() + "\n"
