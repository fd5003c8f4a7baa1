"""Measures everything in docs/performance.md again, by running the commands on that page.

    python bench/figures.py [--only SECTION...]

Each section's output goes to the terminal and to a file. A command that fails, say for want of a
GPU, does not stop the others. Without FlashAttention-3, the tables lack its columns.
"""

import argparse
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/performance.md"


def commands_by_section(page: str) -> dict[str, list[str]]:
    sections = {}
    for section in re.split(r"^## ", page, flags=re.MULTILINE)[1:]:
        name = "-".join(re.findall(r"[a-z0-9']+", section.partition("\n")[0].lower()))
        blocks = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)
        sections[name.replace("'", "")] = "".join(blocks).splitlines()
    return sections


def succeeds(command: str, log: Path) -> bool:
    # So that `python` and `tilewise` are those of this environment.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    logged = f'{{ printf "\\n$ %s\\n" "$1"; {command}\n}} 2>&1 | tee -a "$0"'
    shell = ["bash", "-o", "pipefail", "-c", logged, str(log), command]
    return subprocess.run(shell, cwd=ROOT, env=os.environ | {"PATH": path}).returncode == 0


def main() -> int:
    page = PAGE.read_text()
    has_fa3 = find_spec("flash_attn_interface") is not None
    sections = commands_by_section(page if has_fa3 else page.replace(",fa3", ""))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=sections,
        default=list(sections),
        metavar="SECTION",
        help="any of %(choices)s",
    )
    parser.add_argument("--folder", type=Path, default=ROOT / "build/figures", help="for the files")
    arguments = parser.parse_args()
    try:
        arguments.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot make the folder {arguments.folder}: {error.strerror}")

    failed = []
    for name in arguments.only:
        log = arguments.folder.resolve() / f"{name}.txt"
        log.write_text("")
        failed += [command for command in sections[name] if not succeeds(command, log)]
    print(f"\nThe output is in {arguments.folder}.")
    if not has_fa3:
        print("FlashAttention-3 (flash_attn_interface) is not installed, so no ratio counts it.")
    for command in failed:
        print(f"Failed: {command}")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
