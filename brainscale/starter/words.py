"""What the words in file names and column names usually mean."""

import re
from collections.abc import Sequence
from datetime import datetime

from brainscale.recordings.tables import canonical

# Forms of a column's canonical name.
PERSON = (
    r"(src_)?(sub|subj|subject|participant|patient|person|individual)s?_?(id|no|nr|num|number|code|key|name)?"
    r"|(pt|pat)_?id|[rep]id|guid|mrn|scan_?dir_id"
)
FAMILY = (
    r"(rel_)?(family|fam|pedigree|household|sibship|kinship|twin_?pair|pair)_?(id|no|nr|num|number|code)?"
    r"|fid|(twin|mother)_?id"
)
FOLD = r"(cv_)?fold|split|subset"

ATLAS = (
    r"aal\d*|cc\d+|ho|ez|tt|harvard_?oxford|\d+parcels|d\d+_ts\d|(rois?|parc)\d+"
    r"|(schaefer|dosenbach|power|shen|gordon|glasser|basc|msdl|difumo|craddock|brainnetome|destrieux)\d*"
)
# Steps and pipelines of ABIDE, ADHD-200, HCP and CONN. Each makes another version of one recording.
_PROCESSING = (
    r"cpac|ccs|dparsf|niak|(no)?filt|(no)?global|preproc|minimal|msmall|hp\d+|clean|denoised|condition\d{3}"
)

# The word before a number, as in `visit_2` or `R03`, by the column that the number then makes.
_BEFORE_NUMBER = {
    "subject": r"sub|subj|sbj|subject|participant|patient|person",
    "family": r"fam|family|pair",
    "site": r"site|cent(er|re)|scanner",
    "group": r"group|grp|class|cohort",
    "session": r"ses|sess|session|visit|vis|wave|tp|timepoint|time|day|week|month|year|night|fu|[vtdwmy]",
    "run": r"run|block|trial|epoch|seg|segment|part|chunk|take|rep|r",
    "scan": r"scan|img|image|series|acq|exam|study|rec|record|recording|file|i",
}
# Whole words, likewise.
_WORDS = {
    "dir": r"lr|rl|ap|pa",
    "session": (
        r"bl|base(line)?|sc|screening|follow_?up\d*|fu\d*|pre|post|retest|before|after|first|second|on|off"
        r"|init|(v|t|m|y|ses|visit|month|year)\d\d?|\d\d?(m|mo|y|yr)"
    ),
    "subset": r"train(ing)?|val|valid|validation|dev|eval|test(ing)?|holdout",
    "kind": r"[rt]fmri",
    "task": (
        r"rest(ing)?\d?|task|movie\d?|e[oc]|(eyes_?)?(open|closed)|sleep|awake|nback"
        r"|wm|motor|emotion|gambling|language|relational|social"
    ),
    "group": (
        r"(healthy_?)?controls?|healthy|normal|abnormal|patients?|cases?|ctr?l|con|hc|nc|cn|tdc?|ad|[el]?mci|smc"
        r"|ftd|pd|sz|scz|mdd|bd|asd|adhd|autism|(no_)?epilepsy|dementia|young|old|(fe)?male|[mfh]"
    ),
    # Of ABIDE and ADHD-200.
    "site": (
        r"(caltech|cmu|kki|leuven|max_?mun|nyu|ohsu|olin|pitt(sburgh)?|sbl|sdsu|stanford|trinity|ucla|um|usm"
        r"|yale|peking|neuroimage|brown|washu)(_\w)?|site_?[a-z]"
    ),
    "montage": r"0\d_tcp_\w+",
}
# Names of folders that say nothing of whose data they hold.
PART_OF_A_STUDY = (
    rf"data|raw|bids|eeg|meg|fmri|func|(node_)?time_?series|outputs?|(no)?filt_(no)?global|rois_\w+"
    rf"|{_WORDS['subset']}|{_PROCESSING}|{ATLAS}"
)
# The columns in which one person can have several values.
REPEATS = ("date", "session", "run", "scan", "dir", "kind", "task", "montage")


def is_named(column: str, form: str) -> bool:
    return bool(re.fullmatch(form, canonical(column)))


def found_in(path: str, form: str) -> tuple[str, ...]:
    """The different words of this form in a path."""
    matches = re.finditer(rf"(?<![a-z0-9])({form})(?![a-z0-9])", path.lower())
    return tuple(dict.fromkeys(match[0] for match in matches))


def version(path: str) -> tuple[str, ...]:
    """The words that say how a recording was processed."""
    return (*found_in(path, f"{ATLAS}|{_PROCESSING}"), *re.findall(r"s?f?nwmrda", path))


def meaning(values: Sequence[str], before: str = "") -> str | None:
    """The column that a part of the paths stands for, if its values or the word before them tell."""
    distinct = set(values)
    if all(re.match(r"\d", value) for value in distinct):
        for name, form in _BEFORE_NUMBER.items():
            if re.fullmatch(form, before.lower()):
                return name
    if are_dates(distinct):
        return "date"
    shares = {
        name: sum(is_named(value, form) for value in distinct) / len(distinct)
        for name, form in _WORDS.items()
    }
    likeliest = max(shares, key=lambda name: shares[name])
    # Among many people's initials, a few spell such words by chance.
    return likeliest if shares[likeliest] >= 1 / 3 else None


def is_repeat(word: str) -> bool:
    """True for a word such as `2`, `visit2`, `retest` or `20150529`."""
    numbered = re.fullmatch(r"([A-Za-z]*)[-_]?(\d+)", word)
    if numbered and (not numbered[1] or meaning([numbered[2]], numbered[1]) in REPEATS):
        return True
    return meaning([word]) in REPEATS


def are_dates(values: set[str]) -> bool:
    if all(re.match(r"\d{4}([-_.]\d\d){2}|(\d\d[-_.]){2}\d\d|\d\d?[A-Za-z]{3}\d\d", each) for each in values):
        return True
    if all(re.fullmatch(r"\d{8}(T?\d{4}|T?\d{6})?", each) for each in values):
        return any(_months({each[:8] for each in values}, form) for form in ("%Y%m%d", "%d%m%Y", "%m%d%Y"))
    # Six digits can be an id, as in HCP. Consecutive ids do not spread over the months of the year.
    if len(values) >= 8 and all(re.fullmatch(r"\d{6}", each) for each in values):
        return any(_months(values, form) >= 3 for form in ("%y%m%d", "%d%m%y", "%m%d%y", "%Y%m"))
    return False


def _months(values: set[str], form: str) -> int:
    """How many months of the year the dates fall in, or 0 if one is no date."""
    try:
        dates = [datetime.strptime(value, form) for value in values]
    except ValueError:
        return 0
    # Shifted dates, as in de-identified clinical data, can lie far from today.
    return len({date.month for date in dates}) if all(1850 < date.year < 2250 for date in dates) else 0
