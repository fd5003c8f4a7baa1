"""The manual's shell commands and links.

A command that measures, trains or compiles takes minutes or a GPU, so it is stopped once its
options have been accepted. Other tests do that work at a small size.
"""

import argparse
import re
import shlex
from importlib import import_module

import pytest

from manual import PAGES, blocks
from scripts import REPOSITORY, load_script, run_script

# These are run by test_packaging.py, the C++ tests, test_ring_scripts.py and `make test-vllm`.
RUN_ELSEWHERE = ("pip", "make", "cmake", "build/example/causal_attention", "torchrun", "vllm")


class AcceptedError(Exception):
    pass


def accept(*_):
    raise AcceptedError


def commands_of(program):
    lines = (line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines())
    found = []
    for line in dict.fromkeys(lines):
        words = shlex.split(re.sub(r"^[A-Z_]+=\S+ | > .*", "", line), comments=True)
        assert words[0] in ("tilewise", "python", *RUN_ELSEWHERE), line
        if words[0] == program:
            marks = [pytest.mark.pretrained] if "--model" in words else []
            found.append(pytest.param(words[1:], id=" ".join(words[1:]), marks=marks))
    return found


@pytest.mark.parametrize("arguments", commands_of("tilewise"))
def test_a_command(arguments, tilewise_command, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "questions.txt").write_text("Reply with one word: yes or no?\n")
    if arguments[0] in ("bench", "precompile"):
        monkeypatch.setattr(import_module("tilewise._cli.bench.run"), "run", accept)
        monkeypatch.setattr(import_module("tilewise._cli.precompile"), "_writable_cache", accept)
        with pytest.raises(AcceptedError):
            tilewise_command(*arguments)
    else:
        short = ["--max-new-tokens", "3"] if arguments[0] == "generate" else []
        result = tilewise_command(*arguments, *short)
        assert result.returncode == 0, result.stderr
        assert result.stdout


@pytest.mark.parametrize("arguments", commands_of("python"))
def test_a_script(arguments, monkeypatch):
    parse = argparse.ArgumentParser.parse_args
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", lambda self: accept(parse(self)))
    monkeypatch.syspath_prepend(REPOSITORY / "bench")
    with pytest.raises(AcceptedError):
        run_script(*arguments)


def test_every_section_of_figures_has_a_command():
    script = load_script("bench/figures.py")
    sections = script["commands_by_section"](script["PAGE"].read_text())
    assert {"dense-attention", "fp8", "the-flashattention-papers-claims", "cpu"} <= set(sections)
    assert all(sections.values())


def test_figures_are_kept_and_a_failure_stops_nothing(monkeypatch, tmp_path, capfd):
    page = tmp_path / "page.md"
    page.write_text("## A b\n```sh\nexit 3\nN=2 python -c 'print(6 * 7)'  # note\n```\n## C\n")
    main = load_script("bench/figures.py")["main"]
    monkeypatch.setitem(main.__globals__, "PAGE", page)
    monkeypatch.setattr("sys.argv", ["figures.py", "--folder", str(tmp_path)])
    assert main() == 1
    assert (tmp_path / "a-b.txt").read_text().endswith("# note\n42\n")
    assert re.findall("Failed: (.*)", capfd.readouterr().out) == ["exit 3"]


@pytest.mark.parametrize("page", [*PAGES, REPOSITORY / "CONTRIBUTING.md"], ids=lambda x: x.name)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*\]\([^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings], path
