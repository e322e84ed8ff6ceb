"""The JSON comes from pytest-benchmark itself."""

import copy
import json
import platform
import re

import pytest

import hwbench
from tests.processes import environment, python
from tests.tracking.made_up import strict_json

SOMEONES_TESTS = """
import pytest

@pytest.mark.parametrize("size", [10, 1000])
@pytest.mark.parametrize("device", [sorted, "/home/someone/data/a.bin"])
def test_sort(benchmark, device, size):
    benchmark.extra_info["status"] = "draft"
    benchmark.pedantic(sorted, [range(size)], rounds=9, iterations=3)

def test_many_rounds(benchmark):
    benchmark.pedantic(sorted, [range(9)], rounds=2500)
"""


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("someone")
    (folder / "test_it.py").write_text(SOMEONES_TESTS)
    only = environment(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    arguments = "-m", "pytest", "-p", "pytest_benchmark.plugin", "--benchmark-json", "out.json"
    finished = python(*arguments, cwd=folder, env=only)
    assert finished.returncode == 0, finished.stdout
    return json.loads((folder / "out.json").read_text())


@pytest.fixture
def document(written):
    return copy.deepcopy(written)


@pytest.fixture
def imported(cli, tmp_path):
    def call(document, out="runs", encoding="utf-8"):
        (tmp_path / "in.json").write_text(json.dumps(document), encoding=encoding)
        return cli("import", "in.json", "--out", out)

    return call


def slowed(document, factor, day):
    later = copy.deepcopy(document) | {"datetime": f"2030-01-{day:02}T00:00:00"}
    stats = later["benchmarks"][-1]["stats"]
    stats["median"] *= factor
    stats["data"] = [factor * seconds for seconds in stats["data"]]
    return later


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_results_are_exported_and_shown_like_ours(cli, imported, document, tmp_path, encoding):
    assert imported(document, encoding=encoding).returncode == 0
    frame = hwbench.load(tmp_path / "runs")
    theirs = [entry["stats"] for entry in document["benchmarks"]]
    assert list(frame["median_ms"]) == pytest.approx([1e3 * stats["median"] for stats in theirs])
    assert list(frame["rounds"]) == [9, 9, 9, 9, 2500]
    assert set(frame["provenance"]) == {"imported"}
    assert list(frame["param_size"][:4]) == [10, 1000, 10, 1000]
    assert (frame["status"][0], frame["extra_status"][0]) == ("ok", "draft")

    shown = cli("show", "runs").stdout
    assert "test_it.py::test_sort" in shown
    assert "(imported)" in shown
    assert "cold cache" not in shown


def test_a_run_names_no_host_or_folder_and_is_imported_once(imported, document, tmp_path):
    document["machine_info"]["node"] = "secret-host"
    imported(document)
    assert "imported before" in imported(document).stderr
    (path,) = (tmp_path / "runs").iterdir()
    assert "secret-host" not in path.read_text()
    assert "someone" not in path.read_text()
    assert platform.python_version() in path.read_text()


def test_an_import_is_whole_or_absent_and_mends_a_part_of_one(
    imported, document, tmp_path, full_disk
):
    with full_disk():
        assert ".jsonl: No space left" in imported(document).stderr
    assert not [*(tmp_path / "runs").iterdir()]
    imported(document)
    (path,) = (tmp_path / "runs").iterdir()
    whole = path.read_text()
    path.write_text(whole[: len(whole) // 2])
    assert "imported before" not in imported(document).stderr
    assert path.read_text() == whole


# With the names under which the first release stored them.
IDS = {
    "/api/users": "users@c93de4",
    "/admin/users": "users@074b6e",
    "<p><b>x</b></p>": "<p><b>x<p>@e0e697",
}


def with_ids(document, ids):
    entry = document["benchmarks"][-1]
    entries = [
        entry | {"fullname": f"t.py::test[{id}]", "param": id, "params": {"p": id}} for id in ids
    ]
    return copy.deepcopy(document | {"benchmarks": entries})


def test_ids_are_kept_as_pytest_wrote_them(imported, document, tmp_path):
    ids = [*IDS, "\\u65e5\\u672c", "/home/feed", "a/tmp/b", "http://host/tmp/x", "../a/b.py"]
    imported(with_ids(document, ids))
    frame = hwbench.load(tmp_path / "runs")
    assert list(frame["param"]) == list(frame["param_p"]) == ids


@pytest.mark.parametrize(
    "id", ["C:\\\\Users\\\\someone\\\\a.bin", "/Users/someone/a.bin", "/tmp/of-someone/a"]
)
def test_a_personal_folder_is_still_left_out(imported, document, tmp_path, id):
    imported(with_ids(document, [id]))
    assert "someone" not in next((tmp_path / "runs").iterdir()).read_text()


def test_a_series_that_was_stored_under_a_shortened_id_goes_on(cli, imported, document):
    imported(with_ids(document, IDS.values()), out="both")
    later = with_ids(document, IDS) | {"datetime": "2030-01-01T00:00:00"}
    imported(later, out="new")
    changes = json.loads(cli("compare", "both", "new", "--format", "json").stdout)["changes"]
    assert {(change["case"], change["metric"]) for change in changes} == {
        (f"t.py::test[{id}]", "median_ms") for id in IDS
    }
    imported(later, out="both")
    assert not re.search(r"\S@", cli("show", "both", "--details").stdout)


@pytest.mark.history
def test_results_are_compared_and_tracked(cli, imported, document):
    for day in range(1, 7):
        document["machine_info"]["node"] = f"host-{day}"
        imported(slowed(document, 1, day), "base")
    assert cli("track", "base").returncode == 0
    for out in ("new", "base"):
        imported(slowed(document, 3, 7), out)
    for command in (["compare", "base", "new"], ["track", "base"]):
        changes = strict_json(cli(*command, "--format", "json").stdout)["changes"]
        (change,) = [change for change in changes if change["regression"]]
        assert change["case"] == "test_it.py::test_many_rounds"
        assert change["percent"] == pytest.approx(200)


def test_a_control_in_extra_info_is_used(cli, imported, document):
    for out, run in (("base", document), ("new", slowed(document, 2, 1))):
        entry = run["benchmarks"][-1]
        entry["extra_info"]["hwbench_control_s"] = entry["stats"]["data"]
        imported(run, out)
    assert "1 slower with the machine" in cli("compare", "base", "new").stdout


def test_a_saved_run_has_no_rounds_and_so_no_interval(imported, document, tmp_path):
    for entry in document["benchmarks"]:
        del entry["stats"]["data"]
    assert imported(document).returncode == 0
    columns = set(hwbench.load(tmp_path / "runs"))
    assert {"median_ms", "median_low_ms"} & columns == {"median_ms"}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:500], "cut short"),
        (lambda text: '{"results": []}', "not pytest-benchmark's JSON"),
        (lambda text: text.replace('"median"', '"middle"'), "median"),
        (lambda text: text.replace('"median": ', '"median": -'), "negative"),
        (lambda text: text.replace('"datetime": "', '"datetime": "at '), "isoformat"),
        (lambda text: text.replace('"benchmarks":', '"benchmarks": [], "x":'), "no benchmark"),
        (lambda text: "", "is empty"),
    ],
)
def test_a_bad_file_is_named_and_the_others_still_load(cli, document, tmp_path, spoil, message):
    (tmp_path / "good.json").write_text(json.dumps(document))
    (tmp_path / "bad.json").write_text(spoil(json.dumps(document)))
    finished = cli("import", "bad.json", "good.json", "--out", "runs")
    assert finished.returncode == 2
    assert "bad.json" in finished.stderr
    assert message in finished.stderr
    assert len(hwbench.load(tmp_path / "runs")) == 5
