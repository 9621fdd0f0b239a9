import pytest
from typer.testing import CliRunner

from brainscale.cli import app
from brainscale.errors import UserError
from brainscale.runtime import storage


def doctor(*urls):
    return CliRunner().invoke(app, ["doctor", *map(str, urls)])


@pytest.fixture(autouse=True)
def quiet(monkeypatch):
    """The command would take over the package's logger for the rest of the tests."""
    monkeypatch.setattr("brainscale.cli.console.log_to_console", lambda: None)
    monkeypatch.delenv("BRAINSCALE_SCAN", raising=False)


def test_every_back_end_is_shown_and_a_folder_is_left_as_it_was(tmp_path):
    result = doctor(tmp_path)
    states = dict(line.split(maxsplit=1) for line in result.stdout.splitlines() if line.startswith("  "))
    assert result.exit_code == 0
    assert states.keys() == {"cpu", "reference", "triton", "mamba-ssm"}
    assert states["cpu"] == "works, and is used"
    assert f"{tmp_path}: can be written, read and listed\n" in result.stdout
    assert not list(tmp_path.iterdir())


def test_a_bucket_is_tried(bucket):
    assert f"{bucket}: can be written, read and listed\n" in doctor(bucket).stdout
    assert storage.names(bucket) == []


def test_mistakes_are_named_together_after_all_else_is_checked(tmp_path, monkeypatch):
    monkeypatch.setenv("BRAINSCALE_SCAN", "quick")
    (tmp_path / "file").touch()
    result = doctor(tmp_path / "file", "nosuch://place", tmp_path)
    assert isinstance(result.exception, UserError)
    for cause in ("BRAINSCALE_SCAN=quick", "Not a directory", "nosuch"):
        assert cause in str(result.exception)
    assert result.stdout.count(": failed") == 2 and f"{tmp_path}: can be written" in result.stdout
