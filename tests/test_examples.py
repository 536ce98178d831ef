import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def run(*arguments):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    return subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=ROOT, env=environment, capture_output=True, text=True
    )


def figures(report):
    return {what: int(number) for number, what in re.findall(r"^ +(\d+)  (.*)$", report, re.MULTILINE)}


def test_the_survey_reports_on_a_folder_with_awkward_files(tmp_path):
    (tmp_path / "good.py").write_bytes(b"\xef\xbb\xbfimport os.path\r\n\r\ndef f():\r\n    return '\\d'  # TODO\r\n")
    (tmp_path / "latin.py").write_bytes(b"# coding: latin-1\nclass Caf\xe9: pass\n")
    (tmp_path / "broken.py").write_text("def (")
    (tmp_path / "image.png").write_bytes(b"\x89PNG\0")
    (tmp_path / "huge.txt").write_text("x" * 2_000_001)
    (tmp_path / "\x1b[31m.txt").write_text("red")
    (tmp_path / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    result = run("examples/survey.py", tmp_path, tmp_path / "good.py")
    found = figures(result.stdout)
    assert (result.returncode, result.stderr) == (0, "7 of 7 files\n")
    assert [found[what] for what in ("files", "lines", "blank lines", "Python classes", "TODO", "os")] == [
        4,
        8,
        1,
        1,
        1,
        1,
    ]
    assert found[f"f in {tmp_path / 'good.py'}"] == 2
    assert found["Python files that do not parse"] == 1
    assert sum("such as" in what for what in found) == 3
    assert "\x1b" not in result.stdout


def test_the_survey_names_a_path_that_does_not_exist():
    result = run("examples/survey.py", "nowhere")
    assert (result.returncode, result.stderr.splitlines()[-1]) == (
        2,
        "survey.py: error: there is no file or folder nowhere",
    )


@pytest.mark.parametrize(
    "workload", sorted(set(re.findall(r'Row\("(.*?)"', (ROOT / "benchmarks/compare.py").read_text())))
)
def test_our_benchmark_driver_passes_its_own_checks(workload):
    result = run("benchmarks/ours.py", workload, 200)
    assert (result.returncode, result.stderr) == (0, "")
    assert f'"workload": "{workload}"' in result.stdout
