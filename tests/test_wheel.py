import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

from packaging.requirements import Requirement

from tests.helpers import ENVIRONMENT, REPOSITORY, arguments, results_in


def test_the_wheel_holds_the_configs_and_kernels_and_trains_in_any_folder(tiny, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=REPOSITORY, check=True)
    with zipfile.ZipFile(*tmp_path.glob("*.whl")) as wheel:
        wheel.extractall("site")
    assert "metasplit.commands.main:main" in next(Path("site").glob("*/entry_points.txt")).read_text()
    assert Path("site/metasplit/shipped/mini-fast/weights.pt").is_file() and not list(
        Path("site").rglob("results.json")
    )
    command = "import metasplit.commands.main as entry; assert '/site/' in entry.__file__; entry.main()"
    environment = ENVIRONMENT | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([sys.executable, "-c", command, "train", *arguments(tiny)], env=environment, check=True)
    assert [run["kernels"] for run in results_in("runs").values()] == ["native"]


def test_the_optuna_extra_shuts_out_the_sweeper_that_cannot_run_a_search():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    (sweeper,) = map(Requirement, project["optional-dependencies"]["optuna"])
    assert "1.2.0" not in sweeper.specifier and "1.3.0" in sweeper.specifier
