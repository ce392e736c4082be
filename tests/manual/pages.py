"""The code blocks of the README and of the pages under docs/."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    language: str
    text: str

    @property
    def lines(self):
        """Those that a user would type into a shell."""
        lines = self.text.replace("\\\n", " ").splitlines()
        if self.language == "console":
            return [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
        return lines if self.language == "sh" else []


def blocks(page):
    return [Block(*found) for found in FENCED.findall(page.read_text())]


def commands(line):
    """The words of each simple command in a line, without its redirections."""
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    found = [[]]
    for word in lexer:
        if word in (">", ">>", "<"):
            next(lexer)
        elif set(word) <= set(lexer.punctuation_chars):
            found.append([])
        else:
            found[-1].append(word)
    return [words for words in found if words]
