"""`optdsl lsp`, as a client sees it."""

import json
import subprocess
import sys

import pytest
from lsprotocol import types

from optdsl.cli import main
from tests.editors.editor import CURSOR, Editor, text_in
from tests.support.catalogue import ROOT

RULE = """optimizer Rule:
    option 𝛽: float = 0.9  # Decay rate.
\f
    update:
        size = rms(grad, axis=-1) if param.ndim >= 2 else rms(grad)
        param -= 𝛽 * 𝛽 * grad / size
"""
SCALED = "def scaled(x):\n    return 2 * x\n"
CALLER = "from mine import scaled\n\noptimizer Rule:\n    update:\n        param -= scaled(grad)\n"
SAVED = pytest.mark.parametrize(
    "saved",
    [lambda x: x, lambda x: "\ufeff" + x.replace("\n", "\r\n"), lambda x: x.replace("    ", "\t").rstrip("\n")],
    ids=["plain", "bom-crlf", "tabs"],
)
# The command, with a checker that logs each text and fails on one. At the end it says whether torch was imported.
WATCHED = """
import sys
from optdsl.cli import main
from optdsl.lsp import checking

def watched(source, *arguments, draft=checking.draft, **keywords):
    print("checking", ascii(source.text), file=sys.stderr)
    if "crash" in source.text:
        raise ZeroDivisionError("planted")
    return draft(source, *arguments, **keywords)

checking.draft = watched
status = main(["lsp"])
print("torch:", "torch" in sys.modules, file=sys.stderr)
sys.exit(status)
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("work space")


@pytest.fixture(scope="module")
def running(root):
    yield (editor := Editor(root))
    assert editor.quit() == (0, "")


@pytest.fixture
def editor(running):
    yield running
    for uri in list(running.texts):
        running.close(uri)


@pytest.fixture
def uri(tmp_path):
    return (tmp_path / "règle 1.opt").as_uri()


@SAVED
def test_diagnostics_follow_the_buffer(editor, uri, saved):
    editor.write(uri, saved(RULE.replace("/ size", "/ sise")))
    assert editor.problems(uri) == [("sise", "unknown name 'sise'\ndid you mean 'size'?")]
    editor.write(uri, saved(RULE.replace("Rule", "__𝛽")))
    assert [marked for marked, _ in editor.problems(uri)] == ["__𝛽"]
    editor.write(uri, saved(RULE))
    assert editor.problems(uri) == []


def test_a_warning_is_cleared_on_closing(editor, uri):
    editor.write(uri, RULE.replace(" / size", ""))
    [warning] = editor.published(uri).diagnostics
    assert (warning.severity, warning.range.start.line) == (types.DiagnosticSeverity.Warning, 4)
    editor.close(uri)
    assert not editor.published(uri).diagnostics


@pytest.mark.parametrize(
    ("text", "message"), [("", "no optimizer"), ("\0", "not text"), ("#" * 100_001, "larger")], ids=range(3)
)
def test_a_buffer_that_is_no_spec_gets_a_diagnostic(editor, uri, text, message):
    assert editor.hover(uri, CURSOR + text) is None
    [(_, found)] = editor.problems(uri)
    assert message in found


def test_imports_read_buffers_before_the_disk(editor, uri, tmp_path):
    (mine := tmp_path / "mine.opt").write_text(SCALED)
    editor.write(uri, CALLER)
    assert editor.problems(uri) == []
    editor.write(mine.as_uri(), SCALED.replace("scaled", "other"))
    assert [marked for marked, _ in editor.problems(uri)] == ["scaled"]
    editor.close(mine.as_uri())
    assert editor.problems(uri) == []


def test_a_change_on_disk_refreshes_the_importer(editor, uri, tmp_path):
    editor.write(uri, CALLER)
    assert [marked for marked, _ in editor.problems(uri)] == ["mine"]
    assert [each.method for each in editor.registered] == [types.WORKSPACE_DID_CHANGE_WATCHED_FILES]
    (mine := tmp_path / "mine.opt").write_text(SCALED)
    event = types.FileEvent(mine.as_uri(), types.FileChangeType.Created)
    editor.client.workspace_did_change_watched_files(types.DidChangeWatchedFilesParams([event]))
    assert editor.problems(uri) == []


def test_an_untitled_buffer_imports_from_the_workspace(editor, root):
    editor.write((root / "mine.opt").as_uri(), SCALED)
    editor.write("untitled:Untitled-1", CALLER.replace("grad", "grat"))
    assert [marked for marked, _ in editor.problems("untitled:Untitled-1")] == ["grat"]
    assert editor.definition("untitled:Untitled-1", RULE.replace("/ size", "/ ‸size")).uri == "untitled:Untitled-1"


@pytest.mark.parametrize(
    ("body", "marked"),
    [(b"2 *", "mine"), (b"rms(x, axis=-1)", "scaled(grad)"), (b"\xff", "mine")],
    ids=["syntax", "rank", "bytes"],
)
def test_a_fault_in_an_import_is_shown_where_it_is_reached(editor, uri, tmp_path, body, marked):
    (tmp_path / "deep.opt").write_bytes(b"def deep(x):\n    return " + body + b"\n")
    (tmp_path / "mine.opt").write_text("from deep import deep\n" + SCALED.replace("2 * x", "deep(x)"))
    editor.write(uri, CALLER)
    [found] = editor.published(uri).diagnostics
    assert text_in(CALLER, found.range) == marked
    assert found.message.startswith("deep.opt:2: ")
    [cause] = found.related_information
    assert (cause.location.uri, cause.location.range.start.line) == ((tmp_path / "deep.opt").as_uri(), 1)


@SAVED
def test_hover_and_definition_count_in_utf16(editor, uri, saved):
    marked = saved(RULE.replace("𝛽 * 𝛽", "𝛽 * ‸𝛽"))
    hover, place = editor.hover(uri, marked), editor.definition(uri, marked)
    assert hover.contents.value == "```optdsl\noption β: float = 0.9\n```\n\nDecay rate."
    assert (text_in(saved(RULE), hover.range), text_in(saved(RULE), place.range)) == ("𝛽", "𝛽")
    assert (place.uri, place.range.start.line) == (uri, 1)
    levels = editor.hover(uri, saved(RULE.replace("/ size", "/ ‸size"))).contents.value
    assert levels.endswith("- **tensor** at rank 0 or 1\n- **row** at rank 2 or more")


def test_an_option_that_is_assigned_has_a_level(editor, uri):
    marked = RULE.replace("size = rms", "𝛽 = rms").replace("/ size", "/ ‸𝛽")
    assert "**row** at rank 2 or more\n\nDecay rate." in editor.hover(uri, marked).contents.value


def test_a_function_has_the_levels_of_its_open_callers(editor, uri, tmp_path):
    mine, marked = (tmp_path / "mine.opt").as_uri(), SCALED.replace("* x", "* ‸x")
    assert "Level" not in editor.hover(mine, marked).contents.value
    editor.write(uri, CALLER)
    assert "Level: **element**" in editor.hover(mine, marked).contents.value


def test_a_function_has_the_levels_of_a_caller_beside_it(editor, tmp_path):
    (tmp_path / "bytes.opt").write_bytes(b"\xff")
    (tmp_path / "rule.opt").write_text(CALLER)
    marked = "def helper(x):\n    return ‸x\n" + SCALED.replace("2 * x", "x / helper(rms(x))")
    shown = editor.hover((tmp_path / "mine.opt").as_uri(), marked).contents.value
    assert "Level: **tensor**\n\nAs called from `rule.opt`." in shown


def test_a_function_has_levels_when_it_is_imported_through_a_link(editor, uri, tmp_path):
    (target := tmp_path / "target.opt").write_text(SCALED)
    (tmp_path / "mine.opt").symlink_to(target)
    editor.write(uri, CALLER)
    assert "Level: **element**" in editor.hover(target.as_uri(), SCALED.replace("* x", "* ‸x")).contents.value


def test_definition_leads_from_a_changed_option_to_the_bundled_base(editor, uri):
    place = editor.definition(uri, "from adam import Adam\noptimizer Mine(Adam):\n    option ‸eps = 1\n")
    assert place.uri == (ROOT / "specs" / "adam.opt").as_uri()
    assert text_in((ROOT / "specs" / "adam.opt").read_text(), place.range) == "eps"


def test_completion_in_a_half_typed_line(editor, uri):
    items = sorted(editor.completions(uri, RULE.replace("grad / size", "clamp(si‸")), key=lambda each: each.sort_text)
    assert [each.label for each in items[:5]] == ["x=", "min=", "max=", "size", "β"]
    assert items[4].documentation.value == "Decay rate."


@pytest.mark.parametrize(("mark", "end"), [("", "\n"), ("\ufeff", "\r\n")])
def test_formatting_keeps_the_line_ends_and_the_mark(editor, uri, mark, end):
    tidy = mark + "def f(𝛽):\n    return 2 * 𝛽\n".replace("\n", end)
    assert editor.formatted(uri, tidy.replace(" * ", "*").rstrip()) == tidy
    assert editor.formatted(uri, tidy) == tidy
    assert editor.formatted(uri, broken := tidy.replace(" * ", "* /")) == broken


@pytest.mark.parametrize("end", ["", "\n"])
def test_formatting_replaces_whole_lines(editor, uri, end):
    [edit] = editor.edits(uri, "def f(x):\n  return x" + end)
    assert edit.range.end == types.Position(2, 0)


def test_it_survives_a_crash_skips_stale_texts_and_imports_no_torch(tmp_path, uri):
    editor = Editor(tmp_path, "-c", WATCHED)
    editor.write(uri, "crash")
    [(_, message)] = editor.problems(uri)
    assert "the checker failed: ZeroDivisionError('planted')" in message
    assert "Step size" in editor.hover(uri, "def f(x):\n    state ‸crash = 0  # Step size.\n").contents.value
    for count in range(len(RULE) + 1):
        editor.write(uri, RULE[:count])
    assert editor.problems(uri) == []
    assert "Level" in editor.hover(uri, marked := RULE.replace("/ size", "/ ‸size")).contents.value
    assert editor.completions(uri, marked) and editor.definition(uri, marked) and editor.formatted(uri, RULE)
    status, log = editor.quit()
    assert (status, log.splitlines()[-1]) == (0, "torch: False")
    assert "Traceback" in log
    assert log.count(f"checking {RULE!a}") == 1
    assert log.count("checking '") < len(RULE) / 4


def test_without_pygls_it_says_how_to_install_it(monkeypatch, capsys):
    assert main(["lsp", "--check"]) == 0
    monkeypatch.setitem(sys.modules, "pygls", None)
    assert main(["lsp"]) == 1
    assert "pip install '.[lsp]'" in capsys.readouterr().err


def test_the_extension_names_what_it_declares():
    folder = ROOT / "editors" / "vscode"
    manifest = json.loads((folder / "package.json").read_text())
    code, declared = (folder / manifest["main"]).read_text(), manifest["contributes"]
    [(setting, about)], [command] = declared["configuration"]["properties"].items(), declared["commands"]
    assert f'"{setting}"' in code and f'"{command["command"]}"' in code
    assert all(f'require("{name}/' in code for name in manifest["dependencies"])
    assert main([*about["default"][1:], "--check"]) == 0


@pytest.mark.slow
def test_the_benchmark_runs():
    command = [sys.executable, "-m", "benchmarks.editing", str(ROOT / "specs" / "cautious.opt")]
    header, row = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert "completion" in header and row.startswith("cautious")
