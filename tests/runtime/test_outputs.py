import pytest

from brainscale.errors import UserError
from brainscale.runtime.storage import outputs


def test_a_command_replaces_its_own_output_and_an_empty_file(tmp_path):
    (path := tmp_path / "out.tsv").touch()
    for data in (b"first", b"second"):
        outputs.write(str(path), data, "predict")
        assert path.read_bytes() == data


def test_the_users_files_and_edits_and_other_commands_outputs_are_kept(tmp_path):
    (tmp_path / "own.tsv").write_bytes(b"subject\tprediction\n01\t1\n")
    for name, command in [("edited.tsv", "predict"), ("other.tsv", "compare")]:
        outputs.write(str(tmp_path / name), b"a\t1\n", command)
    (tmp_path / "edited.tsv").write_bytes(b"a\t2\n")
    for path in tmp_path.glob("*.tsv"):
        before = path.read_bytes()
        with pytest.raises(UserError, match="did not write it"):
            outputs.write(str(path), b"new", "predict")
        assert path.read_bytes() == before
    with pytest.raises(UserError, match="is a folder"):
        outputs.check_replaceable(str(tmp_path), "predict")
