import datetime

import numpy as np
import pandas as pd
import pytest

from brainscale.errors import UserError
from brainscale.recordings.tables import decode, from_tsv, labels, numbers, read_table, to_tsv, typed
from tests.support.cohorts import write
from tests.support.formats import save_workbook

CLEAN = "participant_id\tage\tgroup\nsub-1\t7.5\ta\nsub-2\tn/a\tb\n"


def read(tmp_path, text):
    return typed(read_table(write(tmp_path / "table.tsv", text), ["participant_id", "subject"]))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\t", ","),
        CLEAN.replace("\t", ", "),
        CLEAN.replace("\t", "   "),
        CLEAN.replace("\t", ";").replace("7.5", "7,5"),
        CLEAN.replace("7.5", "7,5"),
        CLEAN.replace("participant_id", "Participant ID").replace("n/a", "NaN"),
        CLEAN.replace("participant_id", "SUBJECT").replace("n/a", ""),
        "Cohort of 2026, one subject per row\n\n" + CLEAN.replace("sub-2", "\t\t\n\nsub-2"),
        CLEAN.replace("\n", "\t\n"),
        '"participant_id","age","group"\n"sub-1","7,5","a"\n"sub-2","NA","b"',
    ],
)
def test_a_table_as_people_save_it_gives_the_clean_result(tmp_path, text):
    expected = pd.DataFrame({"participant_id": ["sub-1", "sub-2"], "age": [7.5, None], "group": ["a", "b"]})
    pd.testing.assert_frame_equal(read(tmp_path, text).reset_index(drop=True), expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("participant_id", "who"), "no column named participant_id"),
        (CLEAN.replace("group", "AGE"), "two columns named age"),
        (CLEAN.replace("\t", ",").replace("7.5", "7,5"), "line 2, has more cells"),
        (CLEAN.replace("\ta\n", '\t"a\n'), "quotes"),
        (bytes(range(256)), "not text"),
        (b"\xd0\xcf\x11\xe0" + bytes(500), "Excel 97-2003.*Save it as .xlsx"),
        (b"PK\3\4" + bytes(500), "cannot be read as an .xlsx workbook"),
    ],
)
def test_an_unclear_table_is_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize(
    ("cell", "message"), [("1,250", "decimals or thousands"), ("12 s", "Write a number")]
)
def test_an_unclear_number_names_its_line(cell, message):
    with pytest.raises(UserError, match=f"line 4: .*{message}"):
        numbers(pd.Series(["3", cell], [3, 4], name="onset"), "line")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_each_of_excels_encodings_gives_the_same_text(tmp_path, encoding):
    assert read(tmp_path, CLEAN.replace("\ta\n", "\tTübingen\n").encode(encoding)).group.tolist() == [
        "Tübingen",
        "b",
    ]


def test_valid_utf8_is_never_taken_for_windows_1252():
    rng = np.random.default_rng(0)
    for first in (0xA1, 0xC0, 0x391, 0x430, 0x2010, 0x2200, 0x4E00):
        for length in (1, 2, 5, 12):
            word = "".join(map(chr, first + rng.integers(0, 24, length)))
            for text in (word, f"name,x\n{word},\N{MINUS SIGN}39.6\n", CLEAN * 99 + word):
                assert decode(text.encode()) == text


def test_a_workbook_gives_the_sheet_with_the_ids(tmp_path):
    rows = [
        ["Cohort"],
        [],
        ["Subject", "volume", "seen"],
        [7, 1.203, datetime.date(2020, 2, 1)],
        [8.0, "#N/A"],
    ]
    path = save_workbook(tmp_path / "a.xlsx", [["Read me"]], rows)
    found = read_table(path, ["subject"]).fillna("").to_numpy().tolist()
    assert found == [["7", "1.203", "2020-02-01"], ["8", "", ""]]


@pytest.mark.parametrize(
    "text",
    [
        'subject,volume,age\n1,"1,450,200",7.5\n2,"1,203",8',
        'subject,volume,age\n1,"1,450,200.0",7.5\n2,"1,203.0",8',
        "subject;volume;age\n1;1.450.200;7,5\n2;1.203;8",
        "subject\tvolume\tage\n1\t1\xa0450\xa0200\t7,5\n2\t1\xa0203\t8",
        "subject;volume;age\n1;1'450'200;7.5\n2;1'203;8",
    ],
)
def test_thousands_are_read_in_each_locale(tmp_path, text):
    assert read(tmp_path, text)[["volume", "age"]].to_numpy().tolist() == [[1_450_200, 7.5], [1203, 8]]


@pytest.mark.parametrize("text", ["subject;volume;age\n1;1.203;7,5", "subject\tvolume\tage\n1\t1,203\t7.5"])
def test_another_column_settles_what_a_separator_means(tmp_path, text):
    assert read(tmp_path, text).volume.tolist() == [1203]


def test_codes_stay_text_and_spellings_of_a_label_merge():
    assert typed(pd.DataFrame({"family": ["007", "12"]})).family.tolist() == ["007", "12"]
    assert labels(pd.Series(["ASD", "asd", "ASD", "None"])).tolist() == ["ASD", "ASD", "ASD", "None"]


def test_text_that_we_write_is_no_formula_and_reads_back():
    table = pd.DataFrame({"group": ["=1+1", "@x", "-1", "-cmd", "a\tb", "NA"]})
    assert to_tsv(table).decode().splitlines()[1:5] == ["'=1+1", "'@x", "-1", "'-cmd"]
    pd.testing.assert_frame_equal(from_tsv(to_tsv(table)), table)


def test_a_table_of_many_blocks_is_read_as_one(tmp_path, monkeypatch):
    rows = [f"sub-{n};1.20{n % 10};{'NA' if n % 3 else 'null'}" + ";2,5" * (n == 38) for n in range(40)]
    text = "A title\nparticipant_id;volume;trial;late\n" + "\n\n".join(rows)
    path = write(tmp_path / "table.csv", text)
    whole = read_table(path, ["participant_id"], ["trial"])
    monkeypatch.setattr("brainscale.recordings.tables._BLOCK_CELLS", 2500)
    pd.testing.assert_frame_equal(table := read_table(path, ["participant_id"], ["trial"]), whole)
    # The one decimal comma, in the last block, shows that the points of the first set thousands apart.
    assert table.loc[3].tolist()[:3] == ["sub-0", "1200", "null"] and table.late.dropna().to_dict() == {
        79: "2.5"
    }
    assert table.trial.count() == 14
    with pytest.raises(UserError, match="quotes may not pair up"):
        read_table(write(tmp_path / "cut.csv", text + '\nsub-40;"1'), ["participant_id"])
