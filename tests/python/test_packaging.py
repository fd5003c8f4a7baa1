"""Each way of installing gives a package that runs the README's example outside the checkout."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

import tilewise

ROOT = Path(__file__).resolve().parents[2]

builds_from_source = pytest.mark.skipif(
    "TILEWISE_TEST_INSTALL" not in os.environ,
    reason="compiles the library from scratch; run `make check-install`",
)


def environment_without_toolkit():
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("CUDA", "TILEWISE", "PYTHONPATH"))
    }
    folders = kept["PATH"].split(os.pathsep)
    kept["PATH"] = os.pathsep.join(each for each in folders if not Path(each, "nvcc").exists())
    return kept


def run(*command, cwd):
    result = subprocess.run(
        command, cwd=cwd, env=environment_without_toolkit(), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def readme_example():
    block = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert block, "the README has no Python example"
    return block[1]


@pytest.fixture(scope="module")
def source_archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, ROOT, cwd=folder)
    [archive] = folder.glob("*.tar.gz")
    return archive


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT, cwd=folder)
    [built] = folder.glob("*.whl")
    return built


@pytest.fixture
def git_url():
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("this is not a git checkout")
    return f"git+{ROOT.as_uri()}@{run('git', 'rev-parse', 'HEAD', cwd=ROOT).strip()}"


def test_the_module_and_the_metadata_agree_on_the_version():
    assert tilewise.__version__ == importlib.metadata.version("tilewise")


def test_the_readme_example_runs(tmp_path):
    subprocess.run([sys.executable, "-c", readme_example()], cwd=tmp_path, check=True)


@builds_from_source
def test_the_wheel_holds_only_the_python_package(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert [name for name in names if not re.match(r"tilewise(/|-.*\.dist-info/)", name)] == []
    assert {"tilewise/py.typed", "tilewise/_core.pyi"} <= set(names)


@builds_from_source
@pytest.mark.parametrize("source", ["wheel", "source_archive", "git_url"])
def test_a_fresh_install_runs_the_readme_example(source, request, tmp_path):
    venv = tmp_path / "venv"
    python = venv / "bin" / "python"
    run(sys.executable, "-m", "venv", venv, cwd=tmp_path)
    run(python, "-m", "pip", "install", request.getfixturevalue(source), cwd=tmp_path)

    # The declared dependencies alone are enough for the command line.
    assert "cpu" in run(venv / "bin" / "tilewise", "info", cwd=tmp_path).lower()

    # The example may use PyTorch, which is borrowed instead of being downloaded each time.
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    locate = "\nimport tilewise._core\nprint(tilewise._core.__file__)"
    output = run(python, "-c", readme_example() + locate, cwd=tmp_path)
    assert Path(output.splitlines()[-1]).is_relative_to(packages)
