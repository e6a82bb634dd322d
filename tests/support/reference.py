"""Writes the tables of settings in docs/reference.md from their declarations: python -m tests.support.reference"""

import re

from ckptsync.settings import ABOUT, GROUPS, takes_several
from tests.support.servers import REPO

PAGE = REPO / "docs/reference.md"


def _rows():
    for heading, names in GROUPS.items():
        yield from ("", f"### {heading}", "", "| Setting | Default | Meaning |", "|---|---|---|")
        for name, about in ((name, ABOUT[name]) for name in names):
            flag = f"--{name.replace('_', '-')} {about.takes or ''}".strip().replace("|", "\\|")
            meaning = about.meaning + (" Repeatable." if takes_several(name) else "")
            yield f"| `{flag}` | {about.default if about.takes else 'off'} | {meaning} |"


def rewritten():
    tables = "\n".join(_rows())
    between = r"(?s)(?<=<!-- settings -->\n).*(?=<!-- end of settings -->)"
    text, found = re.subn(between, lambda _: f"{tables}\n\n", PAGE.read_text())
    assert found == 1
    return text


if __name__ == "__main__":
    PAGE.write_text(rewritten())
