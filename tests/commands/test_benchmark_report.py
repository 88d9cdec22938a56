"""The table, the JSON and the chart, from saved results."""

import json
import math
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from benchmarks.__main__ import app
from benchmarks.record import Record, Result

SVG = "{http://www.w3.org/2000/svg}"
RESULTS = [
    Result("chain", "a < b", "vulkan", "s", None, 0.002, None, {"memory": 2e9}, "peer", 0.001, 1.0),
    Result("chain", "a < b", "kompute", "s", None, 0.004, None, {"memory": 2e9}, "peer", 0.001, 0.5),
    Result("matmul", "square", "vulkan", "s", None, 0.1, None, {"memory": 2e9, "float32": 4e12}, "peer", 0.4),
    Result("transfer", "up", "vulkan", "s", (1e9, "B/s"), 0.1, None, {"bus": 1e9}),
    Result("overhead", "idle", "vulkan", "%", None, 0.0, None),
]


@pytest.fixture
def report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def report(*arguments, results=RESULTS):
        Record({"vulkan": "a card"}, ["peer"], "gpu", 1, 3, 0.2, results, []).save(tmp_path / "saved.json")
        return CliRunner(env={"COLUMNS": "200"}).invoke(app, ["--from", "saved.json", *arguments])

    return report


def test_the_hardware_limit_is_the_slowest_resource_and_needs_all_of_a_cases_rates(report, tmp_path):
    def limits(*sheet):
        done = report("--json", "out.json", *sheet)
        return done.stdout, [
            each["hardware_limit"] for each in json.loads((tmp_path / "out.json").read_text())["results"]
        ]

    table, found = limits("--memory-gb-s", "2000", "--float32-tflop-s", "50", "--bus-gb-s", "40")
    assert [each and (each["resource"], round(each["share"], 6)) for each in found] == [
        ("memory", 0.5),
        ("memory", 0.25),
        ("float32", 0.8),
        ("bus", 0.25),
        None,
    ]
    assert "| 80 ms (float32) | 80% |" in table
    assert [bool(each) for each in limits("--memory-gb-s", "2000")[1]] == [True, True, False, False, False]
    assert "hardware limit" not in limits()[0]


def test_the_chart_puts_ratios_and_targets_on_a_logarithmic_axis(report, tmp_path):
    assert report("--chart", "chart.svg").exit_code == 0
    chart = ElementTree.parse(tmp_path / "chart.svg").getroot()
    labels = {each.text: float(each.get("x")) for each in chart.iter(f"{SVG}text")}
    assert "a < b vs peer" in labels

    def ratios(places):
        return [2 ** ((float(x) - labels["1x"]) / (labels["2x"] - labels["1x"])) for x in places]

    dots = [each.get("cx") for each in chart.iter(f"{SVG}circle")][2:]  # after the legend's
    ticks = [each.get("d")[1:].split()[0] for each in chart.iterfind(f"{SVG}path[@class='target']")][1:]
    for found, expected in zip(ratios(dots + ticks), [0.5, 0.25, 4, 1, 0.5], strict=True):
        assert math.isclose(found, expected, rel_tol=0.02)


def test_what_cannot_be_reported_is_refused(report, tmp_path):
    (tmp_path / "other.json").write_text("[]")
    for done, reason in [
        (report("--chart", "chart.svg", results=RESULTS[3:]), "no ratio to draw"),
        (report("--from", "other.json"), "was not written by --json"),
        (report("chain"), "takes no row or provider"),
    ]:
        assert done.exit_code == 2
        assert reason in done.stderr
