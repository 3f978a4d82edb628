"""Packaging and documentation checks."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from typer.main import get_command

from uqcli.cli.app import create_application

ROOT = Path(__file__).parent.parent
DOCUMENTATION_PATHS = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    ROOT / "sample_logits/README.md",
]


def test_wheel_runs_outside_checkout(tmp_path):
    install_command = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation"]
    subprocess.run([*install_command, "--no-index", "--target", tmp_path, ROOT], check=True)
    # `-S` disables `site`, so the editable install cannot supply a module missing from the wheel.
    python_path = os.pathsep.join([str(tmp_path), sysconfig.get_path("purelib")])
    sample_path = ROOT / "sample_logits/logits.safetensors"
    output = subprocess.check_output(
        [sys.executable, "-S", tmp_path / "bin/uq", "bi", sample_path],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": python_path},
    )
    assert b"5 members" in output


def test_sample_files_total_under_2_mb():
    assert sum(path.stat().st_size for path in ROOT.glob("sample_logits/*")) < 2_000_000


def test_every_option_is_documented():
    command_reference = (ROOT / "docs/commands.md").read_text()
    for command in get_command(create_application()).commands.values():
        option_names = [
            name for parameter in command.params for name in parameter.opts if name[0] == "-"
        ]
        assert [
            name for name in option_names if not re.search(f"`{name}[ `]", command_reference)
        ] == []


@pytest.mark.parametrize("page_path", DOCUMENTATION_PATHS, ids=lambda path: path.name)
def test_documentation_links_resolve_and_console_examples_match(uq, page_path):
    def tokenize_with_truncated_decimals(text):
        return re.sub(r"(\d\.\d{2})\d+", r"\1", text).split()

    text = page_path.read_text()
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", text):
        target_path = page_path.parent / target if target else page_path
        assert target_path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target_path.read_text().lower(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings
            ]

    shutil.copytree(ROOT / "sample_logits", "sample_logits")
    for console_block in re.findall(r"```console\n(.*?)```", text, re.DOTALL):
        for command_line, expected in re.findall(
            r"^\$ uq (.*)\n((?:(?!\$ ).*\n)*)", console_block, re.MULTILINE
        ):
            command_line, _, redirect_path = command_line.partition(" > ")
            result = uq(command_line)
            if redirect_path:
                Path(redirect_path).write_text(result.stdout)
            actual = result.stderr if redirect_path or not result.stdout else result.stdout
            pattern = ".*".join(
                re.escape(" ".join(tokenize_with_truncated_decimals(part)))
                for part in expected.split("[...]")
            )
            assert re.fullmatch(pattern, " ".join(tokenize_with_truncated_decimals(actual))), actual
