"""Which files `init` takes for the recordings, and which part of their names for the person."""

import itertools
import string
from datetime import date, timedelta

import numpy as np
import pandas as pd
import pytest

from brainscale.cli.starter.patterns import People, layouts
from brainscale.recordings import bids


def cohort(form, people=30, visits=3):
    """Each file's name, with the number of the person whose it is."""
    files = {}
    for scan, (person, visit) in enumerate(itertools.product(range(people), range(visits))):
        name = form.format(
            id=1001 + person,
            n=1 + person,
            name="".join("bdgklmnprs"[int(digit)] + "a" for digit in f"{person:03d}"),
            dx=("AD", "CN")[person % 2],
            visit=1 + visit,
            letter="abc"[visit % 3],
            when=("bl", "m06", "m12")[visit % 3],
            extra=("", "_2", "_retest")[visit % 3],
            day=date(2015, 1, 5) + timedelta(7 * person + 211 * visit),
            scan=83421 + scan * 37 % (people * visits),
            serial=1 + scan,
        )
        files[name] = person
    return files


def is_right(layout, files):
    """Every file matches, and the subjects are exactly the people."""
    found = [bids.entities(path) | bids.placeholders(layout.pattern, path) for path in files]
    pairs = {(fields["subject"], person) for fields, person in zip(found, files.values(), strict=True)}
    return len(pairs) == len(set(files.values())) == len({subject for subject, _ in pairs})


@pytest.mark.parametrize(
    "form",
    [
        "{dx}/{id}_{day:%Y%m%d}.npy",
        "{dx}/{day:%Y%m%d}_{id}.npy",
        "{n}_{day:%Y%m%d}.npy",
        "{id}-{day:%Y-%m-%d}.npy",
        "{id}.{day:%d.%m.%Y}.npy",
        "{id}_{day:%y%m%d}.npy",
        "{id}_{day:%d%b%Y}.npy",
        "{id}_{day:%Y%m%d}T1030{visit:02d}.npy",
        "{day:%Y_%m_%d}/{name}.npy",
        "{name}_{day:%Y%m%d}.edf",
        "{id}_{visit}.npy",
        "{n:02d}_{visit}.npy",
        "{name}/{visit}.npy",
        "{visit}/{id}.npy",
        "visit{visit}/{n}.npy",
        "visit{visit}/sub-{n}.npy",
        "{id} {when}.npy",
        "{id}v{visit}.npy",
        "S{n:03d}R{visit:02d}.edf",
        "{id}{extra}.npy",
        "{id}_scan{serial}.npy",
        "scan_{serial:04d}_{id}.npy",
        "{scan}_patient{n}.npy",
        "sub-{id}_{day:%Y%m%d}.npy",
        "sub-{id}-{visit}.npy",
        "sub-{id}/visit{visit}/sub-{id}_bold.nii.gz",
        "{dx}/sub-{id}_visit-{visit}_bold.nii.gz",
        "OAS3{id}_MR_d{scan}.npy",
        "002_S_{id}_{when}.npy",
        "{n:03d}_S_{id}/rest/{day:%Y-%m-%d}_07_58_50.0/I{scan}/bold.nii",
        "train/{name}/s00{visit}_{day:%Y}/01_tcp_ar/{name}_s00{visit}_t000.edf",
    ],
)
def test_the_person_is_found_among_dates_visits_and_scans(form):
    files = cohort(form)
    layout = layouts(sorted(files), People())[0]
    assert layout.doubt is None and is_right(layout, files), layout.pattern


@pytest.mark.parametrize(
    "form",
    [
        "{id}_{scan}.npy",
        "{scan}_{id}.npy",
        "{scan}_{n}.npy",
        "{name}/{scan}.npy",
        "{dx}/{day:%Y%m%d}.npy",
        "{dx}/scan{serial}.npy",
        "visit{visit}/{scan}.npy",
        "scan_{id}_{visit}.npy",
        "M{id}_{scan}.npy",
        "{visit}_{n}.npy",
        "{day:%Y%m%d}_{visit}.npy",
        "{id}E{scan}.npy",
        "{id}({visit}).npy",
        "{id}{letter}.npy",
        "{id}{when}.npy",
        "{id}{day:%Y%m%d}.npy",
        "{name}{visit}.npy",
        "{name}{extra}.npy",
        "{id}{extra}/bold.nii",
        "sub-{id}v{visit}_bold.nii.gz",
        "sub-{id}{letter}/func/sub-{id}{letter}_task-a_bold.nii.gz",
    ],
)
def test_names_that_do_not_tell_are_doubted(form):
    assert layouts(sorted(cohort(form)), People())[0].doubt


@pytest.mark.parametrize(
    ("form", "listed"),
    [
        ("{id}_{scan}.npy", "{id}"),
        ("{scan}_{n}.npy", "{n}"),
        ("{visit}_{n}.npy", "{n}"),
        ("{name}/{scan}.npy", "{name}"),
        ("M{id}_{visit}.npy", "M{id}"),
        ("NDAR_INV{id}_{visit}.npy", "NDAR_INV{id}"),
        ("P{n:03d}_{scan}.npy", "{n}"),
    ],
)
def test_a_table_of_people_settles_it_and_gives_the_spelling(form, listed):
    files, ids = cohort(form), list(cohort(listed))
    layout = layouts(sorted(files), People({"a.csv": pd.DataFrame({"Subj": ids, "age": "30"})}))[0]
    assert layout.doubt is None and is_right(layout, files)
    assert set(map(bids.subject_key, layout.subjects)) == set(map(bids.subject_key, ids))


@pytest.mark.parametrize("listed", ["{id}_{day:%Y%m%d}", "{day:%Y%m%d}"])
def test_a_table_that_calls_scans_subjects_does_not_mislead(listed):
    files = cohort("{id}_{day:%Y%m%d}.npy")
    people = People({"a.csv": pd.DataFrame({"subject": list(cohort(listed)), "age": "30"})})
    assert is_right(layouts(sorted(files), people)[0], files)


@pytest.mark.parametrize("form", ["{dx}/{scan}.npy", "{scan}_{dx}_bold.nii.gz"])
@pytest.mark.parametrize(
    ("column", "listed", "is_doubted"),
    [
        (None, None, True),
        ("Subject", "{id}", True),
        ("Image ID", "{scan}", True),
        ("Subject", "{scan}", False),
        ("ID", "{scan}", False),
    ],
)
def test_a_lone_number_is_a_person_only_if_a_table_says_so(form, column, listed, is_doubted):
    tables = {"a.csv": pd.DataFrame({column: list(cohort(listed)), "age": "30"})} if column else {}
    assert bool(layouts(sorted(cohort(form)), People(tables))[0].doubt) == is_doubted


@pytest.mark.parametrize(
    "form", ["{dx}/{id}/bold.nii", "{id}_{day:%Y%m%d}.npy", "{dx}{n:02d}.edf", "{dx}_{n}.edf"]
)
def test_one_visit_each_is_no_cause_for_doubt(form):
    files = cohort(form, visits=1)
    layout = layouts(sorted(files), People())[0]
    assert layout.doubt is None and is_right(layout, files)


@pytest.mark.parametrize(
    ("files", "pattern"),
    [
        ("KKI_01_rois.1D MAX_MUN_02_rois.1D NYU_03_rois.1D notes.txt", "{site}_{subject}_rois.1D"),
        ("S1/S1R01.edf S1/S1R02.edf S2/S2R01.edf S2/S2R02.edf", "{subject}/{subject}R{run}.edf"),
        ("a/run1.nii a/run2.nii a/T1.nii b/run1.nii b/run2.nii b/mask.nii", "{subject}/run{run}.nii"),
        ("sub-1/eeg/sub-1_eeg.vhdr sub-2/ses-1/eeg/sub-2_ses-1_eeg.vhdr", "sub-*/**/eeg/sub-*_eeg.vhdr"),
        ("sub-1_hemi-L_bold.func.gii sub-1_hemi-R_bold.func.gii", "sub-*_bold.func.gii"),
        ("KKI/sub-1/sub-1_bold.nii NYU/sub-2/sub-2_bold.nii", "{site}/sub-*/sub-*_bold.nii"),
        ("one/sub-1.npy one/sub-2.npy two/sub-1.npy", "one/sub-*.npy"),
        ("SC4001E0-PSG.edf SC4002E0-PSG.edf SC4011E0-PSG.edf", "{subject}[12]E0-PSG.edf"),
        ("sub-1_task-motion_eeg.edf sub-2_task-motion_eeg.edf", "sub-*_eeg.edf"),
        ("100307.txt 100408.txt 100610.txt 101006.txt notes.txt", "{subject}.txt"),
        ("[v2]/ann.npy [v2]/bo.npy units.tsv", "?v2?/{subject}.npy"),
    ],
)
def test_patterns(files, pattern):
    layout = layouts(files.split(), People())[0]
    assert (layout.pattern, layout.doubt) == (pattern, None)


@pytest.mark.parametrize("form", ["sub-NDARINV{code}_bold.nii", "{code}.npy", "sub-ADNI{site}S{id}_bold.nii"])
def test_thousands_of_random_ids_are_no_cause_for_doubt(form):
    codes = np.random.default_rng(0).choice(list(string.digits + string.ascii_uppercase), (5000, 8))
    files = [form.format(code="".join(code), site=100 + n % 50, id=1000 + n) for n, code in enumerate(codes)]
    layout = layouts(files, People())[0]
    assert layout.doubt is None and len(set(layout.subjects)) == 5000
