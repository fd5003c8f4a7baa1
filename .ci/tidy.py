"""Runs clang-tidy on what a build compiles, on the C++ example and on the device code."""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# The compile commands are g++'s, with flags that clang does not know.
HOST_FLAGS = ["--extra-arg=-Wno-unknown-warning-option", "--extra-arg=-Qunused-arguments"]
EXAMPLE_FLAGS = ["-std=c++20", "-Iinclude"]
DEVICE_FLAGS = [
    "-xc++-header",
    "-std=c++20",
    "--target=nvptx64-nvidia-cuda",
    "-march=sm_90a",
    "-nostdinc",
    "-Isrc",
    "-include.ci/nvrtc_builtins.hpp",
]


def compiled_sources(build: Path) -> list[Path]:
    entries = json.loads((build / "compile_commands.json").read_text())
    paths = {Path(entry["file"]).resolve() for entry in entries}
    ours = [ROOT / folder for folder in ("src", "bindings", "tests")]
    return sorted(path for path in paths if any(map(path.is_relative_to, ours)))


def invocations(build: Path) -> list[list[str]]:
    host = [[str(path), f"-p={build}", *HOST_FLAGS] for path in compiled_sources(build)]
    examples = [[str(path), "--", *EXAMPLE_FLAGS] for path in ROOT.glob("examples/**/*.cpp")]
    device = [[str(path), "--", *DEVICE_FLAGS] for path in ROOT.glob("src/**/*.cuh")]
    return host + examples + device


def is_clean(arguments: list[str]) -> bool:
    command = ["clang-tidy", "--quiet", *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout, result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a folder with compile_commands.json")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--only", default="", help="only files whose path contains this")
    options = parser.parse_args()

    chosen = [each for each in invocations(options.build.resolve()) if options.only in each[0]]
    with ThreadPoolExecutor(options.jobs) as pool:
        clean = sum(pool.map(is_clean, chosen))
    print(f"clang-tidy: {clean} of {len(chosen)} files are clean")
    return 0 if 0 < clean == len(chosen) else 1


if __name__ == "__main__":
    sys.exit(main())
