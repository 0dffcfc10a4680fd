import json
import sys

import psutil
import pytest

import typicality
from processes import COMMAND, Process, find_free_port, run_command, run_python, wait_until
from typicality_service.cli import main


@pytest.fixture
def csv_path(tmp_path):
    """A table whose labels end in a terminal control sequence."""
    rows = [f"r{row},{row % 7 + row / 50},{row * row % 11},{'ab'[row % 2]}\x1b[2J" for row in range(40)]
    path = tmp_path / "table.csv"
    path.write_text("\n".join(["key,u,v,kind", *rows]))
    return path


@pytest.mark.parametrize("backend", ["store", "server"])
def test_index_commands_work_on_each_backend(csv_path, tmp_path, service, capsys, backend):
    backend_flags = ["--store", tmp_path / "store"] if backend == "store" else ["--server", service.url]

    def run_main(*arguments):
        assert main([*map(str, [*arguments, *backend_flags])]) == 0
        return capsys.readouterr().out

    built = json.loads(
        run_main("build", csv_path, "--labels=kind", "--ids=key", "--gamma=0.25", "--name=cli", "--json")
    )
    assert (built["rows"], built["features"], built["high"]) == (40, 2, 10)
    assert built["id"] in run_main("list")
    summary = run_main("show", "cli")
    assert "share in H" in summary
    assert "\x1b" not in summary
    records = json.loads(run_main("show", "cli", "--rows=least-typical", "--count=3", "--json"))
    assert [record["id"] for record in records] == [f"r{record['row']}" for record in records] != []
    extended = json.loads(
        run_main("extend", "cli", csv_path, "--labels=kind", "--ids=key", "--name=cli2", "--json")
    )
    assert extended["rows"] == 80
    assert len(run_main("show", "cli2", "--rows=near-duplicates", "--count=1").splitlines()) == 3
    run_main("export", "cli", tmp_path / "out.csv")
    assert len((tmp_path / "out.csv").read_text().splitlines()) == 41
    run_main("plot", "cli", tmp_path / "embedding.png", "--color=split")
    assert (tmp_path / "embedding.png").read_bytes().startswith(b"\x89PNG")
    run_main("delete", "cli")
    assert built["id"] not in run_main("list")


def test_flags_keep_column_names_that_look_like_other_values(tmp_path, capsys):
    rows = [f"{row % 2},{row},{row % 3},{row % 5},{row * row % 11},{row / 7}" for row in range(30)]
    (tmp_path / "table.csv").write_text("\n".join(["none,null,[1],a,b,c", *rows]))
    command = (
        "--labels none --exclude null,a --exclude [1] --header --embedding none --seed 1 --seed 2 --json"
    )
    assert main(["build", str(tmp_path / "table.csv"), *command.split()]) == 0
    info = json.loads(capsys.readouterr().out)
    assert [spec["name"] for spec in info["input"]["fields"]] == ["b", "c"]
    assert len(info["classes"]) == 2
    assert (info["params"]["embedding"], info["params"]["seed"]) == ("none", 2)


def test_build_has_a_flag_for_every_option(capsys):
    assert main(["build", "--help"]) == 0
    expected = {f"--{name.replace('_', '-')}" for name in typicality.BuildOptions.__optional_keys__}
    assert expected <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("", "command is required"),
        ("token", "command is required"),
        ("biuld", "biuld"),
        ("build", "FILE"),
        ("build a.csv --gama 0.3", "--gama"),
        ("build a.csv --quality best", "best"),
        ("build a.csv --skip 1.5", "1.5"),
        ("show a --count 2.7", "2.7"),
        ("extend a b.csv --gamma 0.3", "--gamma"),
        ("list --store a --server b", "exclusive"),
    ],
)
def test_invalid_usage_exits_with_status_2(capsys, command, cause):
    assert main(command.split()) == 2
    output = capsys.readouterr()
    assert output.out == ""
    assert cause in output.err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["build", "absent.csv"], "no such file"),
        (["build", "a.npy", "--gamma=7"], "gamma must be"),
        (["show", "absent"], "no index"),
        (["list", "--store", "ftp://x"], "directory or an s3"),
        (["list", "--server", "localhost"], "http://"),
        (["serve", "--port", "99999"], "TYPICALITY_PORT"),
        (["token", "show"], "token create"),
    ],
)
def test_error_is_one_line_on_stderr(arguments, cause):
    result = run_command(*arguments)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
    assert cause in result.stderr


@pytest.mark.parametrize("command", ["list", "delete a", "extend a b.csv", "collect", "token list"])
def test_missing_store_is_not_created(tmp_path, capsys, command):
    assert main([*command.split(), "--store", str(tmp_path / "missing")]) == 1
    assert "no store at" in capsys.readouterr().err
    assert not (tmp_path / "missing").exists()


def get_imported_packages(statement):
    """The packages outside the standard library that `statement` imports in a new interpreter."""
    code = f"import sys; before = set(sys.modules); {statement}; print(*set(sys.modules) - before)"
    packages = {name.partition(".")[0] for name in run_python(code).splitlines()[-1].split()}
    return {name for name in packages - sys.stdlib_module_names if not name.startswith(("_", "cython"))}


def test_client_import_loads_only_numpy():
    assert get_imported_packages("import typicality") == {"numpy", "typicality"}


def test_help_loads_only_numpy_and_the_argument_parser():
    packages = get_imported_packages("from typicality_service.cli import main; main(['build', '--help'])")
    cyclopts_dependencies = {"attr", "attrs", "docstring_parser", "rich"}
    assert packages - cyclopts_dependencies == {"cyclopts", "numpy", "typicality", "typicality_service"}


def test_sigterm_stops_scheduler_and_worker_that_ignore_sigint():
    port = find_free_port()
    # A shell starts a background job with SIGINT ignored.
    background_command = ["sh", "-c", 'trap "" INT; exec "$@"', "sh", COMMAND]
    with (
        Process([*background_command, "scheduler", "--port", port]) as scheduler,
        Process([*background_command, "worker", "--scheduler", f"tcp://127.0.0.1:{port}"]) as worker,
    ):
        wait_until(lambda: worker.get_log_records("worker warm"))
        for parent in (worker, scheduler):
            children = parent.get_worker_processes()
            parent.process.terminate()
            parent.process.wait(60)
            _, still_alive = psutil.wait_procs(children, 60)
            assert not still_alive
