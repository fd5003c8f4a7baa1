"""Tables of every named set, with as many contenders as a GPU usually has."""

import io

import pytest
from rich.console import Console

from tilewise._cli.bench.results import Absent, CaseResult, Measured, Report
from tilewise._cli.bench.sets import SETS
from tilewise._cli.bench.tables import print_report


def report_of(case_set):
    def result(case):
        seconds = 1e-3 * case.rate(1)  # A rate of 1,000.
        outcomes = {
            "tilewise": Measured((seconds,), 2**26, 2.3e-3),
            "cudnn": Measured((1.25 * seconds,), 2**26, 2.3e-3),
            "fa2": Measured((2 * seconds,), 2**26, 2.3e-3),
            "fa3": Absent("unsupported", "takes no [bias]"),
            "standard": Absent("out of memory", "needs 128 GiB"),
        }
        return CaseResult(case, outcomes)

    sections = {title: list(map(result, cases)) for title, cases in case_set.sections.items()}
    return Report({"device": "a GPU"}, sections, 1000, {"bfloat16": 1000, "float32": 1000})


@pytest.mark.parametrize("name", SETS)
def test_no_figure_or_reason_is_cut_at_80_columns(name):
    case_set, text = SETS[name].in_pass("both"), io.StringIO()
    console = Console(file=text, width=80, markup=False)
    print_report(console, report_of(case_set), compact=case_set.compact)
    words = " ".join(text.getvalue().split())
    row = "1000 800 500 n/a OOM 1.25x 2.3e-03" if case_set.compact else "1000 64.0 MiB 2.3e-03"
    assert words.count(row) == len(case_set.cases)
    assert words.count("fastest peer 1.250x 1.250x") == len(case_set.sections)
    assert "fa3, unsupported: takes no [bias]" in words
    assert "standard, out of memory: needs 128 GiB" in words


def test_the_random_shapes_lie_off_the_grid():
    cases = SETS["random"].cases
    assert len(cases) == 20
    assert all(c.length % 2 and c.batch % 2 and c.heads // c.kv_heads % 2 for c in cases)
    lengths = sorted(case.length for case in cases)
    assert 100 <= lengths[0] < 150
    assert 35_000 < lengths[-1] <= 50_000
    assert {case.dim for case in cases} == {64, 80, 96, 128, 192, 256}
    assert {case.causal for case in cases} == {False, True}
