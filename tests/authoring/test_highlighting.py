"""The TextMate grammar keeps in step with the language. Its patterns are also valid in Python's dialect."""

import json
import keyword
import re

import pytest

from optdsl.check.vocabulary import BUILTINS, GIVEN
from optdsl.syntax.lines import DECLARATIONS
from tests.support.catalogue import ROOT

FOLDER = ROOT / "editors" / "vscode"
[ENTRY] = json.loads((FOLDER / "package.json").read_text())["contributes"]["grammars"]
GRAMMAR = json.loads((FOLDER / ENTRY["path"]).read_text())
RULES = [rule for rule in GRAMMAR["patterns"] if "match" in rule]


def words_of(*scopes):
    """The words that the rules for these scopes list."""
    rules = [rule for rule in RULES if rule.get("captures", {"1": rule})["1"]["name"].removesuffix(".optdsl") in scopes]
    return {word for rule in rules for word in re.findall(r"(?<=[(:|])[A-Za-z]\w*", rule["match"])}


def scopes_in(line):
    """Scans as TextMate does: the earliest match wins, and then the first rule."""
    found, position = {}, 0
    while matches := [(match, rule) for rule in RULES if (match := re.compile(rule["match"]).search(line, position))]:
        match, rule = min(matches, key=lambda each: each[0].start())
        for group, capture in rule.get("captures", {"0": rule}).items():
            found[match[int(group)]] = capture["name"].removesuffix(".optdsl")
        position = match.end()
    return found


def test_the_extension_is_whole():
    [language] = json.loads((FOLDER / "package.json").read_text())["contributes"]["languages"]
    assert (ENTRY["scopeName"], ENTRY["language"]) == (GRAMMAR["scopeName"], language["id"])
    assert json.loads((FOLDER / language["configuration"]).read_text())["comments"] == {"lineComment": "#"}


def test_it_lists_exactly_the_words_of_the_language():
    quoted = re.findall(r'"(\w+)"', (ROOT / "grammars" / "optdsl.lark").read_text(encoding="utf-8"))
    keywords = words_of("storage.type", "keyword.control", "keyword.operator.word", "constant.language")
    assert keywords == {*DECLARATIONS, *filter(keyword.iskeyword, quoted)}
    assert words_of("support.function") == {*BUILTINS, "range"}
    assert words_of("variable.language") == set(GIVEN)


@pytest.mark.parametrize(
    ("line", "word", "scope"),
    [
        ("optimizer Lion:", "Lion", "entity.name.type"),
        ("    state sum = zeros(param)", "state", "storage.type"),
        ("    state sum = zeros(param)", "sum", None),
        ("    state sum = zeros(param)", "zeros", "support.function"),
        ("    option rows:table(a, b) = (1, 2)", "table", "support.type"),
        ("    a, b = table[i]", "table", None),
        ("    size = norm(grad, per=neuron)", "neuron", "support.constant"),
        ("    update:", "update", "storage.type"),
        ("    update = grad", "update", None),
        ("    require -1 < lr", "require", "storage.type"),
        ("    require -= 1", "require", None),
        ("    x = 1.5e-3 * β1", "1.5e-3", "constant.numeric"),
        ("    x = 1.5e-3 * β1", "1", None),
        ("    x = param.ndim  # if", "ndim", "support.variable.property"),
        ("    x = param.ndim  # if", "if", None),
    ],
)
def test_a_word_is_coloured_by_its_use(line, word, scope):
    assert scopes_in(line).get(word) == scope
