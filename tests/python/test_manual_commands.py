"""The manual's shell commands and links.

A command that measures, trains or compiles takes minutes or a GPU, so it is stopped once its
options have been accepted. Other tests do that work at a small size.
"""

import argparse
import re
import shlex
from importlib import import_module

import numpy as np
import pytest

from manual import PAGES, blocks
from scripts import REPOSITORY, load_script, run_script

# These are run by `make check-install`, the C++ tests and test_ring_scripts.py. `make test-vllm`
# selects the back end as the `vllm` command does, but starts no server.
RUN_ELSEWHERE = ("pip", "make", "cmake", "build/example/causal_attention", "torchrun", "vllm")


class AcceptedError(Exception):
    pass


def accept(*_):
    raise AcceptedError


def commands_of(program):
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    dockerfiles = "".join(block for page in PAGES for block in blocks(page, "dockerfile"))
    lines += re.findall(r"^RUN (.*?)(?: &&|$)", dockerfiles, re.MULTILINE)
    found = []
    for line in dict.fromkeys(lines):
        words = shlex.split(re.sub(r"^[A-Z_]+=\S+ | > .*", "", line), comments=True)
        assert words[0] in ("tilewise", "python", *RUN_ELSEWHERE), line
        if words[0] == program:
            marks = [pytest.mark.pretrained] if "--model" in words else []
            found.append(pytest.param(words[1:], id=" ".join(words[1:]), marks=marks))
    return found


def stop_bench_before_it_measures(monkeypatch, folder):
    """As if every device and peer were there, and the activations captured."""
    run, contenders = (import_module(f"tilewise._cli.bench.{x}") for x in ("run", "contenders"))
    named_device = run.machine.named_device
    monkeypatch.setattr(
        run.machine, "named_device", lambda name: named_device(name.replace("cuda", "cpu"))
    )
    monkeypatch.setattr(contenders, "_why_absent", lambda *_: None)
    monkeypatch.setattr(run, "Report", accept)
    (folder / "build").mkdir()
    np.savez(folder / "build/gpt2.npz", **dict.fromkeys("qkv", np.ones((4, 2, 64), np.float32)))


@pytest.mark.parametrize("options", ["--contenders nobody", "--set latent --pass backward"])
def test_a_wrong_bench_command_is_not_accepted(options, tilewise_command, monkeypatch, tmp_path):
    stop_bench_before_it_measures(monkeypatch, tmp_path)
    assert tilewise_command("bench", *options.split()).returncode == 1


@pytest.mark.parametrize("arguments", commands_of("tilewise"))
def test_a_command(arguments, tilewise_command, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "questions.txt").write_text("Reply with one word: yes or no?\n")
    if arguments[0] in ("bench", "precompile"):
        stop_bench_before_it_measures(monkeypatch, tmp_path)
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


@pytest.mark.parametrize(("spec", "contenders"), [(None, "a"), ("found", "a,fa3")])
def test_figures_do_without_an_absent_fa3(spec, contenders, monkeypatch, tmp_path, capfd):
    page = tmp_path / "page.md"
    page.write_text("## A\n```sh\necho a,fa3\n```\n")
    main = load_script("bench/figures.py")["main"]
    monkeypatch.setitem(main.__globals__, "PAGE", page)
    monkeypatch.setitem(main.__globals__, "find_spec", lambda _: spec)
    monkeypatch.setattr("sys.argv", ["figures.py", "--folder", str(tmp_path)])
    assert main() == 0
    assert (tmp_path / "a.txt").read_text().endswith(f"\n{contenders}\n")
    assert ("not installed" in capfd.readouterr().out) == (spec is None)


@pytest.mark.parametrize("page", [*PAGES, REPOSITORY / "CONTRIBUTING.md"], ids=lambda x: x.name)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*\]\([^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings], path
