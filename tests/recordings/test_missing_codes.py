import pytest

from tests.support.cohorts import plan, series_cohort, write


@pytest.mark.parametrize(("code", "below"), [("-9999", ""), ("-9.999E+03", ""), ("-9999", "Total\t-6715\n")])
def test_a_code_is_missing_however_a_spreadsheet_saves_it(tmp_path, code, below):
    spec = series_cohort(tmp_path, subjects=4)
    rows = "".join(f"sub-0{n}\t{score}\n" for n, score in enumerate([1204, code, 980, 1100]))
    write(tmp_path / "raw/participants.tsv", f"participant_id\tscore\n{rows}{below}")
    assert plan(spec).recordings.score.dropna().to_dict() == {0: 1204, 2: 980, 3: 1100}


def test_a_person_may_be_called_as_a_row_of_totals_is(tmp_path):
    spec = series_cohort(tmp_path, subjects=3)
    (tmp_path / "raw/sub-02.npy").rename(tmp_path / "raw/sub-sum.npy")
    write(tmp_path / "raw/participants.tsv", "participant_id\tscore\n00\t1\n01\t2\nSum\t7\nTotal\t10\n")
    assert plan(spec).recordings.score.tolist() == [1, 2, 7]
