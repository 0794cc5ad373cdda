"""The library works where it cannot keep compiled code, and where several processes fill one cache at once.

Each process here compiles everything that it runs, which takes a minute in all.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import drm
import gllvm

pytestmark = pytest.mark.study

FORMULA = "body_mass_g ~ sex + (1 | island)"
SCRIPT = f"""
import drm, gllvm
fit = drm.fit({FORMULA!r}, drm.datasets.penguins(), family="gamma")
str(fit.summary())
print(drm.__file__)
print(fit.loglik)
"""


@pytest.fixture
def installation(tmp_path):
    for package in (drm, gllvm):
        source = Path(package.__file__).parent
        shutil.copytree(source, tmp_path / source.name, ignore=shutil.ignore_patterns("__pycache__"))
    return tmp_path


def start(installation, home):
    env = {name: value for name, value in os.environ.items() if "CACHE" not in name}
    env |= {"HOME": str(home), "LOCALAPPDATA": str(home), "PYTHONPATH": str(installation)}
    command = [sys.executable, "-W", "error", "-c", SCRIPT]
    return subprocess.Popen(command, cwd=installation, env=env, stdout=subprocess.PIPE, text=True)


def assert_fits(process, installation):
    origin, loglik = process.communicate()[0].splitlines()
    expected = drm.fit(FORMULA, drm.datasets.penguins(), family="gamma").loglik
    assert Path(origin).is_relative_to(installation) and float(loglik) == pytest.approx(expected, abs=1e-8)


def test_a_read_only_installation_without_a_cache(installation):
    """Permissions do not bind an administrator, so a file stands wherever a cache would need a folder."""
    for path in [*(init.parent / "__pycache__" for init in installation.rglob("__init__.py")), installation / "home"]:
        path.touch()
    before = sorted(installation.rglob("*"))
    assert_fits(start(installation, installation / "home"), installation)
    assert sorted(installation.rglob("*")) == before


def test_processes_that_start_at_once_on_an_empty_cache(installation):
    for process in [start(installation, installation / "home") for _ in range(3)]:
        assert_fits(process, installation)
    kept = {path: path.stat().st_mtime_ns for path in installation.rglob("*.nb[ic]")}
    assert_fits(start(installation, installation / "home"), installation)
    assert kept and kept == {path: path.stat().st_mtime_ns for path in installation.rglob("*.nb[ic]")}
