import tracemalloc
import zipfile

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from histograph.cohort.classes import class_key, find_classes, isup_of
from histograph.cohort.labels import checked_classes, read_labels
from histograph.cohort.names import patient_in_name
from histograph.cohort.splits import assign_folds, group_by_shared_keys
from histograph.errors import InputError, UsageError


def table(tmp_path, text, encoding="utf-8"):
    (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
    return tmp_path / "labels.csv"


@pytest.mark.parametrize(
    "text",
    [
        "slide_id,label\n007,é\0\na.1,None\nc,\n",
        "\ufeffSlide ID ; Label\r\n007 ; é\r\n;\r\nA.1.SVS;None\r\nc;N/A",
        'Cohort 2026\n\nnote\timage_id\tLABEL\t\n"x, y"\tC:\\scans\\007.tiff\té\t\n\ta.1\tNone\t\n\ta.1\tNone',
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    matching = read_labels(table(tmp_path, text)).match(["007", "a.1", "c", "7"])
    assert {name: case.label for name, case in matching.cases.items()} == {"007": "é", "a.1": "None"}
    assert list(matching.without_label) == ["c", "7"]


@pytest.mark.parametrize(
    "text",
    [
        "id,isup\na,0\nb,1\nc,2\nd,3\ne,",
        "id,GG\na,0.0\nb,GG1\nc,ISUP 2\nd,3.0\ne,n/a",
        "id,gleason_score\na,negative\nb,6\nc,3 + 4 = 7\nd,7 (4+3)\ne, ",
        "id,Primary pattern,Secondary pattern\na,0,0\nb,3,3\nc,3.0,4\nd,4,3\ne,3,",
        "id,Gleason 1,Gleason 2\na,Negative,\nb,3,3\nc,3,4\nd,4,3\ne,,",
        "Subject,Prostate study\nid,isup_grade\na,0\nb,1\nc,3+4\nd,3\ne,",
        "id,primary,secondary,gleason\na,lung,bone,0+0\nb,lung,bone,3+3\nc,lung,,3+4\nd,,,4+3\ne,,,",
        "id,grade\na,0+0\nb,GG1\nc,3+4\nd,ISUP 3\ne,-",
    ],
)
def test_every_way_to_write_a_grade_gives_the_same_classes(tmp_path, text):
    labels = read_labels(table(tmp_path, text))
    spelt = [case.label for case in labels.match("abcde").cases.values()]
    classes, groups = (find_classes(each, None, labels.zero_is_benign) for each in (spelt, "0123"))
    assert (classes.ordered, classes.benign_indices, len(classes.names)) == (True, (0,), 4)
    assert list(map(classes.index, spelt)) == [0, 1, 2, 3]
    assert list(map(groups.index, spelt[1:])) == [1, 2, 3]


def test_gleason_scores_have_their_published_grade_groups():
    scores = ["3+3", "3+4", "4+3", "4+4", "3+5", "5+3", "4+5", "5+4", "5+5", "0+0", "7"]
    assert list(map(isup_of, scores)) == [1, 2, 3, 4, 4, 4, 5, 5, 5, None, None]


def test_stamps_pair_of_tables_reads_as_one(tmp_path):
    clinical, slides = tmp_path / "clini.csv", tmp_path / "slide.csv"
    clinical.write_text("PATIENT,isMSIH\nP1,yes\nP2,no\nP3,\n,yes\n")
    slides.write_text("PATIENT,FILENAME,scanner\np1,a.1.h5,x\nP1,b.h5,x\nP2,c.h5,y\nP3,d.h5,y\nP4,e.h5,y\n,f.h5,y\n")
    ids = ["a.1", *"bcdef"]
    for pair in ([clinical, slides], [slides, clinical]):
        matching = read_labels(pair, site_column="scanner", slide_ids=ids).match(ids)
        found = {name: (case.label, case.patient, case.site) for name, case in matching.cases.items()}
        assert found == {"a.1": ("yes", "P1", "x"), "b": ("yes", "P1", "x"), "c": ("no", "P2", "y")}
    clinical.write_text("PATIENT,isMSIH\nP1,yes\nP1,no\n")
    with pytest.raises(InputError, match=r"clini\.csv .*: rows 2 and 3"):
        read_labels([clinical, slides])
    clinical.write_text("PATIENT,label\nP1,yes\n"), slides.write_text("PATIENT,FILENAME,label\nP1,a.h5,no\n")
    with pytest.raises(InputError, match=r"joined with slide\.csv.*two columns called 'label'"):
        read_labels([clinical, slides])


def test_a_patient_shown_once_or_with_several_cases_is_one_patient(tmp_path):
    book = openpyxl.Workbook()
    for row in (["slide_id", "case_id", "MRN", "label"], ["a", "c1", "P1", "x"], ["b", "c2", None, "y"]):
        book.active.append(row)
    book.active.merge_cells("C2:C3")
    book.save(tmp_path / "a.xlsx")
    assert [case.patient for case in read_labels(tmp_path / "a.xlsx").cases.values()] == ["P1", "P1"]


def test_a_workbook_reads_as_it_looks(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Title"], ["slide_id", "ISUP"], [7, 2.0]):
        book.active.append(row)
    book.active["A3"].number_format = "000"
    book.save(tmp_path / "a.xlsx")
    assert read_labels(tmp_path / "a.xlsx").cases["007"].label == "2"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("slide_id,stage,subtype\na,1,x", "stage, subtype.*--label-column"),
        ("slide_id,label,isup_grade\na,1,2", "--label-column"),
        ("slide_id,label\na,1\na.svs,2", "rows 2 and 3"),
        ("slide_id,label\na,1,5", "row 2 has more cells"),
        ("x,y\na,1", "column of slide ids"),
        ("slide_id,gleason\nb,6\na,7", "row 3 of column 'gleason' has a bare Gleason 7"),
        ("slide_id,label\nb,3+4\na,7.0", "row 3 .* bare Gleason 7"),
        ("slide_id,label\na,Gleason 7", "row 2 .* bare Gleason 7"),
        ("slide_id,label\nb,3+4\na,8", "row 3 .* bare Gleason 8"),
        ("slide_id,label\na,3 + 4 = 8", "row 2 .* do not add up"),
        ("slide_id,label\nb,3+4\na,2", "row 3 .* among Gleason scores"),
        ("slide_id,gleason_1,gleason_2\nb,3,4\na,7,7", "row 3 .* no Gleason pattern"),
        ("slide_id,label\na,", "column 'label' is blank"),
        ("PATIENT,isup\np,1", "--labels a second time"),
        ("slide_id,label\nb,1", "none of the slides"),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_labels(table(tmp_path, text)).match(["a"])


def test_an_unknown_encoding_is_refused(tmp_path):
    with pytest.raises(InputError, match="row 2 is not UTF-8"):
        read_labels(table(tmp_path, "slide_id,label\na,bénin", "latin-1"))


@pytest.mark.parametrize(
    "header",
    [
        *("patient_id", "Patient", "case_id", "Patient No.", "MRN", "anon_patient_id", "patient_uid"),
        *("Patient ID (anon)", "participant", "donor_id", "case_submitter_id", "bcr_patient_barcode"),
        *("cases.submitter_id", "SubjID", "Medical record number", "hashedPatientID"),
    ],
)
def test_a_patient_column_is_recognised(tmp_path, header):
    assert read_labels(table(tmp_path, f"slide_id,{header},label\na,P1,x")).cases["a"].patient == "P1"


@pytest.mark.parametrize(
    ("labels", "names", "ordered", "benign"),
    [
        (["10", "2", "2.0", "2", "1"], ("1", "2", "10"), True, ()),
        (["GG2", "benign", "ISUP 1"], ("benign", "ISUP 1", "GG2"), True, ("benign",)),
        (["4+3", "negative", "0+0", "0+0", "3 + 4 = 7", "4+4"], ("0+0", "3 + 4 = 7", "4+3", "4+4"), True, ("0+0",)),
        (
            ["normal", "Invasive", "invasive", "invasive", "benign"],
            ("benign", "invasive", "normal"),
            False,
            ("benign", "normal"),
        ),
        (["high grade", "benign", "normal"], ("normal", "benign", "high grade"), True, ("normal", "benign")),
        (["3+", "0", "1+"], ("0", "1+", "3+"), True, ()),
        (["Grade III", "Grade I", "Grade IV"], ("Grade I", "Grade III", "Grade IV"), True, ()),
    ],
)
def test_classes(labels, names, ordered, benign):
    classes = find_classes(labels)
    assert (classes.names, classes.ordered, classes.benign) == (names, ordered, benign)
    assert None not in map(classes.index, labels)


def test_the_user_can_order_classes_but_must_list_them_all():
    assert find_classes(["a", "B", "c"], ["c", " b", "a"]).names == ("c", "B", "a")
    with pytest.raises(UsageError, match="leaves out c"):
        find_classes(["a", "b", "c"], ["a", "b"])


def test_patients_in_names():
    assert patient_in_name("TCGA-2A-A8VL-01Z-00-DX1.2C2B") == "TCGA-2A-A8VL"
    assert patient_in_name("SOB_B_A-14-22549AB-100-001") == patient_in_name("SOB_B_A-14-22549CD-200-004") is not None
    assert patient_in_name("b001") is None


def test_published_tables_load_as_they_are(data):
    panda = read_labels(data / "panda/train.csv")
    classes = find_classes((case.label for case in panda.cases.values()), None, panda.zero_is_benign)
    assert (panda.column, len(panda.cases), classes.names, classes.benign) == (
        "isup_grade",
        10_616,
        tuple("012345"),
        ("0",),
    )
    sicap = read_labels(data / "sicap/wsi_labels.xlsx").match(path.stem for path in data.glob("sicap/features/*"))
    assert len(sicap.cases) == 30
    assert find_classes(case.label for case in sicap.cases.values()).ordered


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 30)), min_size=1, max_size=80), st.integers(2, 6))
def test_folds_keep_patients_whole_and_none_is_empty(slides, folds):
    labels, patients = np.array(slides).T
    fold_of = assign_folds(labels, patients, folds, 0)
    assert all(len(set(fold_of[patients == patient])) == 1 for patient in patients)
    assert len(set(fold_of)) == min(folds, len(set(patients)))


def test_folds_are_stratified_and_follow_the_seed():
    labels, patients = np.repeat([0, 1, 2], [50, 25, 5]), np.arange(80)
    fold_of = assign_folds(labels, patients, 5, 0)
    assert all(np.bincount(labels[fold_of == fold]).tolist() == [10, 5, 1] for fold in range(5))
    assert not np.array_equal(fold_of, assign_folds(labels, patients, 5, 1))


def test_groups_follow_chains_of_shared_keys():
    assert group_by_shared_keys([["a"], [], ["b"], ["a", "b"], ["c"]]).tolist() == [0, 1, 0, 0, 2]


def test_the_id_column_is_the_one_that_names_the_files(tmp_path):
    labels = read_labels(table(tmp_path, "slide_id,image_id,label\ns,a,x\ns,b,y"), slide_ids=["a", "b"])
    assert [(name, case.patient) for name, case in labels.cases.items()] == [("a", "s"), ("b", "s")]


def with_column(tmp_path, header, value_of):
    return table(tmp_path, f"slide_id,{header},label\n" + "".join(f"s{n},{value_of(n)},{n % 2}\n" for n in range(24)))


@pytest.mark.parametrize(
    ("header", "form"), [("accession", "{}"), ("Patienten-Nr", "{}"), ("specimen_id", "S{}"), ("paciente", "H-{:03}")]
)
def test_a_column_that_may_name_patients_stops_the_run_until_the_user_decides(tmp_path, header, form):
    path = with_column(tmp_path, header, lambda n: form.format(n // 2))
    with pytest.raises(InputError, match=f"column '{header}' may name patients"):
        read_labels(path)
    assert read_labels(path, patient_column=header).cases["s1"].patient == form.format(0)
    assert read_labels(path, patient_column="none").cases["s1"].patient is None


@pytest.mark.parametrize(
    ("header", "value_of"),
    [
        ("patient_age", lambda n: 50 + n // 2),
        ("scanner_id", lambda n: n % 5),
        ("pT", lambda n: f"T{n % 4}"),
        ("block_id", str),
    ],
)
def test_other_columns_are_not_taken_for_patients(tmp_path, header, value_of):
    assert read_labels(with_column(tmp_path, header, value_of)).patient_column is None


def test_two_patient_columns_must_agree_and_a_blank_one_gives_way(tmp_path):
    with pytest.raises(InputError, match="rows 2 and 3 are one patient by column 'donor', and not by column 'patient'"):
        read_labels(table(tmp_path, "id,patient,donor,label\na,1,D,x\nb,2,D,y"))
    assert read_labels(table(tmp_path, "id,patient,donor,label\na,,D,x\nb,unknown,D,y")).patient_column == "donor"


@pytest.mark.parametrize("word", ["GX", "[Not Available]", "[Unknown]", "'--", "not reported", "[Discrepancy]", "<NA>"])
def test_words_for_no_value_are_blank(tmp_path, word):
    labels = read_labels(table(tmp_path, f"id,grade\na,G1\nb,G2\nc,{word}"))
    assert labels.match("abc").without_label == {"c": "the label is blank"}


@pytest.mark.parametrize("stray", ["GB", "high grade", "see report"])
def test_a_stray_label_among_grades_stops_the_run_however_often_it_stands(tmp_path, stray):
    labels = read_labels(
        table(tmp_path, "id,grade\n" + "".join(f"{n},{('G1', 'G2', stray)[n % 3]}\n" for n in range(30)))
    )
    with pytest.raises(InputError, match=f"row 4 has '{stray}'"):
        checked_classes([case.label for case in labels.cases.values()], labels, None)


def test_scientific_notation_is_a_number():
    assert [class_key(text) for text in ("2.0E+00", "2,00E+00", "1e+01")] == ["2", "2", "10"]


def test_normal_tissue_does_not_inherit_its_patients_grade(tmp_path):
    tumour, normal = ids = ["TCGA-AA-0001-01Z-00-DX1", "TCGA-AA-0002-11A-01-TS1"]
    (clinical := tmp_path / "clinical.csv").write_text("bcr_patient_barcode,grade\nTCGA-AA-0001,G2\nTCGA-AA-0002,G3")
    slides = table(tmp_path, f"PATIENT,FILENAME\n{tumour[:12]},{tumour}\n{normal[:12]},{normal}")
    joined = read_labels([clinical, slides], slide_ids=ids)
    assert "normal tissue" in joined.match(ids).without_label[normal]
    assert "grade" not in joined.cases[normal].other_columns
    for label, labelled in (("G2", [tumour]), ("normal", ids)):
        assert (
            list(read_labels(table(tmp_path, f"id,grade\n{tumour},G2\n{normal},{label}")).match(ids).cases) == labelled
        )


def test_a_workbook_costs_only_its_filled_cells(tmp_path):
    book = openpyxl.Workbook()
    for row in (["slide_id", "label", "patient"], ["a", "x", "P"], ["b", "y"]):
        book.active.append(row)
    book.active["Z1048576"].number_format = "0.0"
    book.active.merged_cells.add("C2:C1048576")
    book.save(tmp_path / "a.xlsx")
    tracemalloc.start()
    cases = read_labels(tmp_path / "a.xlsx").cases
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert ([(case.label, case.patient) for case in cases.values()], peak < 20e6) == ([("x", "P"), ("y", "P")], True)
    with zipfile.ZipFile(tmp_path / "a.xlsx", "a", zipfile.ZIP_DEFLATED, compresslevel=1) as packed:
        packed.writestr("padding", bytes(201 << 20))
    with pytest.raises(InputError, match="over 200 MB"):
        read_labels(tmp_path / "a.xlsx")
