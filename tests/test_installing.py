"""Every installation method, run outside the checkout."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import httpx
import numpy as np
import pytest

from processes import Process, find_free_port, wait_until

ROOT = Path(__file__).parents[1]
BASE_ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
BUILD_SCRIPT = """
import numpy, typicality
assert {prefix!r} in typicality.__file__
index = typicality.Client({url!r}).build(numpy.arange(60.0).reshape(30, 2) % 7)
print(len(list(typicality.TypicalitySampler(index, 5))))
"""


def run_checked(*command, cwd, **environment):
    variables = {name: os.environ[name] for name in ("TYPICALITY_STORE", "TYPICALITY_CACHE")} | environment
    result = subprocess.run(
        [*map(str, command)], cwd=cwd, env=BASE_ENVIRONMENT | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install_in_venv(directory, *arguments):
    """Run `pip install` in a new virtual environment, and return the path of its interpreter."""
    run_checked(sys.executable, "-m", "venv", "--without-pip", directory / "env", cwd=directory)
    run_checked(
        sys.executable,
        "-m",
        "pip",
        "--python",
        directory / "env",
        "install",
        "--no-compile",
        *arguments,
        cwd=directory,
    )
    return directory / "env/bin/python"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a fresh git repository."""
    repository_path = tmp_path_factory.mktemp("repository")
    for name in ("client", "service"):
        shutil.copytree(ROOT / name, repository_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "constraints.txt"):
        shutil.copy(ROOT / name, repository_path)
    for command in (
        "init",
        "add .",
        "-c user.name=t -c user.email=t@localhost -c commit.gpgsign=false commit -m all",
    ):
        run_checked("git", *command.split(), cwd=repository_path)
    return repository_path


def test_wheel_and_git_url_install_every_file(repository, tmp_path):
    run_checked(sys.executable, "-m", "build", "--outdir", tmp_path, repository, cwd=tmp_path)
    expected = {
        path.relative_to(repository / directory)
        for directory in ("client", "service")
        for path in (repository / directory).glob("typ*/**/*.*")
    }
    for name, source in {"wheel": next(tmp_path.glob("*.whl")), "git": f"git+{repository.as_uri()}"}.items():
        (tmp_path / name).mkdir()
        python = install_in_venv(tmp_path / name, "--no-deps", source)
        site_packages = next(python.parents[1].glob("lib/*/site-packages"))
        assert all((site_packages / path).is_file() for path in expected)
        (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
        assert (
            run_checked(python.with_name("typicality"), "list", "--json", "--store", name, cwd=tmp_path)
            == "[]\n"
        )


def test_client_package_works_without_the_service_package(repository, tmp_path, service):
    python = install_in_venv(
        tmp_path, "-c", ROOT / "constraints.txt", f"git+{repository.as_uri()}#subdirectory=client"
    )
    installed = {
        path.name.partition("-")[0] for path in python.parents[1].glob("lib/*/site-packages/*.dist-info")
    }
    httpx_dependencies = {"anyio", "h11", "httpcore2", "idna", "socksio", "truststore", "typing_extensions"}
    assert installed - httpx_dependencies == {"filelock", "httpx2", "numpy", "tqdm", "typicality_client"}
    assert (
        run_checked(python, "-c", BUILD_SCRIPT.format(prefix=str(tmp_path), url=service.url), cwd=tmp_path)
        == "6\n"
    )
    with pytest.raises(AssertionError, match="needs the full typicality package"):
        run_checked(python, "-c", "import typicality; typicality.build([[1], [2]])", cwd=tmp_path)


def test_dockerfile_base_images_follow_python_version():
    images = re.findall(r"^FROM (\S+)", (ROOT / "docker/Dockerfile").read_text(), re.MULTILINE)
    assert set(images) == {f"python:{(ROOT / '.python-version').read_text().strip()}-slim"}


@pytest.mark.parametrize(
    ("build_arguments", "has_gpu"),
    [
        ({"EXTRAS": "[text]"}, False),
        ({"EXTRAS": "[gpu,text]"}, True),
        ({"EXTRAS": "[text]", "GPU_EXTRA": "[gpu]"}, True),
    ],
)
def test_dockerfile_installs_the_gpu_extra_with_a_c_compiler(tmp_path, build_arguments, has_gpu):
    """Print each stage's install command, with only the arguments that the stage declares."""
    commands = []
    for stage in (ROOT / "docker/Dockerfile").read_text().split("\nFROM ")[1:]:
        variables = {name: build_arguments.get(name, "") for name in re.findall(r"\nARG (\w+)", stage)}
        script = re.search(r"\nRUN (.* install .*)", stage)[1]
        script = re.sub(r"(^|&& |\) )(?!case)", r"\1echo ", script)
        commands.append(run_checked("sh", "-fc", script, cwd=tmp_path, **variables))
    pip_command, apt_command = commands
    assert "text" in pip_command
    assert ("gpu" in pip_command, "gcc" in apt_command) == (has_gpu, has_gpu)


def test_dockerfile_steps_give_a_working_service(repository, tmp_path):
    """Run the build stage's COPY and RUN lines and then the CMD, in a directory instead of an image."""
    dockerfile = (ROOT / "docker/Dockerfile").read_text().replace("/opt/typicality", str(tmp_path / "opt"))
    build_directory = tmp_path / "src"
    build_directory.mkdir()
    for step, arguments in re.findall(r"^(COPY|RUN) (.*)", dockerfile.split("\nFROM ")[1], re.MULTILINE):
        if step == "RUN":  # compiling every module would double the time
            run_checked(
                "sh",
                "-c",
                arguments,
                cwd=build_directory,
                PIP_NO_COMPILE="0",
                PATH=f"{Path(sys.executable).parent}:{os.defpath}",
            )
        else:
            *sources, target = shlex.split(arguments)
            for source in sources:
                copy = shutil.copytree if (repository / source).is_dir() else shutil.copy
                copy(repository / source, build_directory / target)
    shutil.rmtree(build_directory)
    port = str(find_free_port())
    url = f"http://127.0.0.1:{port}"
    command = json.loads(
        re.search("^CMD (.*)", dockerfile, re.MULTILINE)[1]
        .replace("0.0.0.0", "127.0.0.1")
        .replace("8000", port)
    )
    settings = {"TYPICALITY_STORE": str(tmp_path / "store"), "PYTHONPATH": ""}
    with Process([tmp_path / "opt/bin" / command[0], *command[1:]], settings):
        wait_until(lambda: httpx.get(f"{url}/readyz").is_success)
        (tmp_path / "t.csv").write_text("n,text\n1,a b\n2,b c\n4,c d\n")
        assert (
            run_checked(
                tmp_path / "opt/bin/python",
                "-c",
                BUILD_SCRIPT.format(prefix=str(tmp_path), url=url),
                cwd=tmp_path,
            )
            == "6\n"
        )
        assert httpx.get(f"{url}/page/vendor/regl-scatterplot.js").is_success
        built = run_checked(
            tmp_path / "opt/bin/typicality", "build", "t.csv", "--text=text", "--server", url, cwd=tmp_path
        )
        assert "text (tfidf)" in built


def test_demo_and_mnist_example_run(tmp_path, service, digits):
    output = run_checked(sys.executable, ROOT / "examples/demo.py", cwd=tmp_path)
    error_percents = np.array(re.findall(r"(\S+)%$", output, re.MULTILINE), float).reshape(2, 4)
    assert error_percents.max() < 20
    assert (error_percents[:, -1] < 0.8 * error_percents[:, 0]).all()  # adaptive, against shuffling
    assert (tmp_path / "out/digits.png").stat().st_size > 10_000
    x = (digits[0] * 15).astype(np.uint8).reshape(-1, 8, 8)
    y = digits[1]
    np.savez(tmp_path / "small.npz", x_train=x[300:], y_train=y[300:], x_test=x[:300], y_test=y[:300])
    output = run_checked(
        sys.executable,
        ROOT / "examples/mnist_over_rest.py",
        "small.npz",
        cwd=tmp_path,
        TYPICALITY_URL=service.url,
    )
    assert [float(line.split()[-1]) > 0.7 for line in output.splitlines()] == [True, True]
