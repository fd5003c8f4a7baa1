import math
import os
import subprocess
import sys

# Standard attention's error sets the tolerances, so it must not depend on who made the processor.
# MKL reads this when PyTorch is imported.
os.environ["MKL_CBWR"] = "COMPATIBLE"

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

pytest.register_assert_rewrite(
    "oracle", "gradient_oracle", "inputs", "paged_inputs", "mirrored_cache", "models", "training"
)

import paths  # noqa: E402
from inputs import Maker  # noqa: E402
from tilewise import _cli, _numpy, _torch  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],  # shrinking a numerical failure takes many minutes
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if not item.get_closest_marker("gpu"):
            continue
        if not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no GPU"))
        elif item.get_closest_marker("hopper") and not paths.TAKES_HOPPER_SCHEDULE:
            item.add_marker(pytest.mark.skip(reason="needs Hopper's schedule"))


@pytest.fixture(autouse=True)
def _outputs_start_as_nan(monkeypatch):
    """Shows any element that is not written, and any use of a workspace's old contents."""
    for module in (_torch, _numpy):

        def empty(*arguments, allocate=module.LIBRARY.empty):
            array = allocate(*arguments)
            if "float" in str(array.dtype):
                array.fill_(math.nan) if isinstance(array, torch.Tensor) else array.fill(math.nan)
            return array

        monkeypatch.setattr(module, "LIBRARY", module.LIBRARY._replace(empty=empty))


@pytest.fixture(autouse=True)
def _dropout_is_seeded():
    torch.manual_seed(0)


@pytest.fixture
def tilewise_command(monkeypatch, capsys):
    """Runs the command line in this process."""

    def invoke(*arguments):
        monkeypatch.setattr(sys, "argv", ["tilewise", *arguments])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            _cli.main()
        return subprocess.CompletedProcess(arguments, stop.value.code, *capsys.readouterr())

    return invoke


@pytest.fixture(params=paths.DEVICES)
def device(request):
    return request.param


@pytest.fixture
def make(device):
    """Makes inputs of the device's usual type; the library chooses the path."""
    return Maker(device, torch.float32 if device == "cpu" else torch.bfloat16)


@pytest.fixture
def gpu():
    yield Maker("cuda", torch.bfloat16)
    torch.cuda.empty_cache()  # other test processes share the card


def _each_fixture(all_paths):
    @pytest.fixture(
        params=[
            pytest.param(
                (path, dtype), id=f"{path}-{paths.name_of(dtype)}", marks=paths.marks_of(path)
            )
            for path in all_paths
            for dtype in path.dtypes
        ]
    )
    def fixture(request):
        """Like `make`, but once for each path and type, with that path forced."""
        path, dtype = request.param
        with path.forced():
            yield Maker(path.device, dtype, path)

    return fixture


def _path_fixture(all_paths):
    @pytest.fixture(params=paths.as_parameters(all_paths))
    def fixture(request):
        with request.param.forced():
            yield request.param

    return fixture


each = _each_fixture(paths.CPU_PATHS + paths.GPU_PATHS)
path = _path_fixture(paths.CPU_PATHS + paths.GPU_PATHS)
each_backward = _each_fixture(paths.BACKWARD_PATHS)
backward_path = _path_fixture(paths.BACKWARD_PATHS)
each_paged = _each_fixture(paths.PAGED_PATHS)
paged_path = _path_fixture(paths.PAGED_PATHS)
