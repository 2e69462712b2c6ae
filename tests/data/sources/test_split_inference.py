"""Test rows are never trained on, and no group straddles a split, however a source marks them."""

import re

import pytest

import keras_scaled as ks

COUNT = 48
FILES = [f"images/{index}.png" for index in range(COUNT)]
TEST = set(range(36, COUNT))


def get_indices(data, split):
    names = data.splits[split].names if split in data.splits else ()
    return {int(re.findall(r"\d+", name)[-1]) for name in names}


def assert_groups_disjoint(data, get_group):
    groups = [set(map(get_group, get_indices(data, split))) for split in data.splits]
    assert sum(map(len, groups)) == len(set.union(*groups))


@pytest.fixture
def write_columns(write_images, write_table):
    """Write `files`, and a table with a label and a function of the row index for each heading."""

    def write(columns, files=FILES, name="labels.csv"):
        write_images(files)
        rows = [[x, "ab"[i % 2], *(f(i) for f in columns.values())] for i, x in enumerate(files)]
        return write_table(name, ",".join(["file", "label", *columns]), rows)

    return write


@pytest.mark.parametrize(
    ("heading", "train", "test"),
    [
        ("set", "", "test"),
        ("remark", "", "Test"),
        ("usage", "train_set", "test set"),
        ("test", 0, 1),
        ("Testing", "no", "yes"),
        ("in_test_set", "", "x"),
        ("train", 1, 0),
        ("holdout", "False", "True"),
    ],
)
def test_marked_rows_are_the_test_split(write_columns, load, heading, train, test):
    data = load(write_columns({heading: lambda i: test if i in TEST else train}))
    assert get_indices(data, "test") == TEST


def test_flag_columns_each_mark_a_split(write_columns, load):
    data = load(write_columns({"val": lambda i: int(i < 4), "test": lambda i: int(i in TEST)}))
    assert (get_indices(data, "val"), get_indices(data, "test")) == ({0, 1, 2, 3}, TEST)


@pytest.mark.parametrize(
    "cells", [["train"] * 36 + ["test"] * 11 + ["tset"], ["fit"] * 36 + ["test"] * 12]
)
def test_split_column_with_a_typo_is_refused(write_columns, load, cells):
    with pytest.raises(ks.InputError, match=r"split column 'part'.* not '(tset|fit)'"):
        load(write_columns({"part": cells.__getitem__}))


@pytest.mark.parametrize(
    "columns",
    [{"valid": lambda i: int(i > 3)}, {"status": lambda i: ("valid", "invalid")[i < 4]}],
)
def test_quality_check_is_not_a_split(write_columns, load, columns):
    assert len(load(write_columns(columns)).splits["val"]) == 4


@pytest.mark.parametrize("table", ["labels.csv", "train.csv"])
@pytest.mark.parametrize("second", ["dev", "extra", "val"])
def test_directories_in_paths_give_splits(write_columns, load, table, second):
    splits = ["test" if i in TEST else second if i < 4 else "train" for i in range(COUNT)]
    data = load(write_columns({}, [f"{top}/{i}.png" for i, top in enumerate(splits)], table))
    assert get_indices(data, "test") == TEST
    assert second == "extra" or get_indices(data, "val") == {0, 1, 2, 3}


def test_path_completes_a_column_that_marks_only_validation_rows(write_columns, load):
    files = [f"{'test' if i in TEST else 'train'}/{i}.png" for i in range(COUNT)]
    data = load(write_columns({"is_valid": lambda i: i < 4}, files))
    assert (get_indices(data, "val"), get_indices(data, "test")) == ({0, 1, 2, 3}, TEST)


def test_class_directory_named_test_is_not_a_split(write_columns, load):
    files = [f"{('control', 'test')[i % 2]}/{i}.png" for i in range(COUNT)]
    assert load(write_columns({}, files)).test is None


def test_dev_directory_is_the_validation_split(write_images, load):
    splits = ["test" if i in TEST else "dev" if i < 4 else "train" for i in range(COUNT)]
    data = load(write_images(f"{top}/{'ab'[i % 2]}/{i}.png" for i, top in enumerate(splits)))
    assert (get_indices(data, "val"), get_indices(data, "test")) == ({0, 1, 2, 3}, TEST)


@pytest.mark.parametrize("source", ["meta/train.txt", "", "images"])
def test_lists_of_files_give_the_splits(write_images, write_table, load, source):
    names = [f"{('pho', 'ramen')[index % 2]}/{index}" for index in range(230)]
    root = write_images(f"images/{name}.png" for name in names)
    write_table("meta/train.txt", "", zip(names[:220]))
    write_table("meta/test.txt", "", zip(names[220:]))
    write_table("meta/classes.txt", "", [["pho"], ["ramen"]])
    data = load(root / source)
    assert (data.class_names, get_indices(data, "test")) == (["pho", "ramen"], {*range(220, 230)})


def test_list_of_all_images_takes_the_splits_of_the_others(write_images, write_table, load):
    rows = [(file, "ab"[index % 2]) for index, file in enumerate(FILES)]
    write_table("list.txt", "", rows, " ")
    write_table("test.txt", "", rows[36:], " ")
    assert get_indices(load(write_images(FILES)), "test") == TEST


def test_lists_of_alternative_folds_give_no_split(write_images, write_table, load):
    names = [f"{'ab'[index % 2]}/{index}.png" for index in range(COUNT)]
    for fold, (train, test) in enumerate([(names[:24], names[24:]), (names[24:], names[:24])]):
        write_table(f"labels/train{fold}.txt", "", zip(train))
        write_table(f"labels/test{fold}.txt", "", zip(test))
    assert load(write_images(f"images/{name}" for name in names) / "images").test is None


def test_training_table_is_joined_with_its_labeled_siblings(write_images, write_table, load):
    write_images(FILES)
    rows = [(file, "ab"[index % 2]) for index, file in enumerate(FILES)]
    table = write_table("train_labels.csv", "file,label", rows[4:36])
    write_table("val_labels.csv", "file,label", rows[:4])
    write_table("test_labels.csv", "file", zip(FILES[36:]))
    data = load(table)
    assert (get_indices(data, "val"), data.test) == ({0, 1, 2, 3}, None)
    assert not get_indices(load(f"{table}:split=none"), "val") & {0, 1, 2, 3}


@pytest.mark.parametrize(
    "heading",
    ["patient_nr", "Patient Code", "study_id", "subject_idx", "StudyInstanceUID", "cow_id"],
)
def test_group_column_keeps_groups_disjoint(write_columns, load, caplog, heading):
    assert_groups_disjoint(load(write_columns({heading: lambda i: i // 4})), lambda i: i // 4)
    assert f"groups from '{heading}'" in caplog.text


@pytest.mark.parametrize("get_study", [lambda _: "ADNI", lambda i: i // 2 % 2 + 1])
def test_study_name_or_counter_does_not_join_patients(write_columns, load, get_study):
    table = write_columns({"patient": lambda i: i // 4, "study_id": get_study})
    assert_groups_disjoint(load(table), lambda i: i // 4)


def test_numbered_splits_are_train_val_and_test(write_columns, load):
    data = load(write_columns({"split": lambda i: 2 if i in TEST else int(i < 4)}))
    assert (get_indices(data, "val"), get_indices(data, "test")) == ({0, 1, 2, 3}, TEST)


def test_identifier_equal_to_label_is_not_a_group(write_columns, load):
    assert len(load(write_columns({"kind_id": lambda i: i % 2})).splits["val"]) == 4


@pytest.mark.parametrize("seed", range(3))
def test_all_group_columns_are_applied(write_columns, load, seed):
    columns = {"group": lambda i: i // 8 * 2 + i % 2, "patient_id": lambda i: i // 2}
    data = load(write_columns(columns), seed=seed)
    for get_group in columns.values():
        assert_groups_disjoint(data, get_group)


def test_crossed_groups_raise_and_advice_keeps_patients(write_columns, load_with_advice):
    table = write_columns({"site": lambda i: i % 3, "Patient ID": lambda i: i // 4})
    assert_groups_disjoint(load_with_advice(table, "No image can be held out"), lambda i: i // 4)


@pytest.mark.parametrize("padded", ["{:03}", "Patient_{:02}"])
def test_leading_zeros_make_no_new_group(write_columns, load, padded):
    table = write_columns({"patient": lambda i: (padded if i % 4 < 2 else "{}").format(i // 4)})
    for seed in range(3):
        assert_groups_disjoint(load(table, seed=seed), lambda i: i // 4)


@pytest.mark.parametrize("directory", ["patient{}", "sub-{:02}", "clip{}", "P{}"])
@pytest.mark.parametrize("seed", range(3))
def test_subdirectory_groups_span_classes(write_images, load, directory, seed):
    def get_group(index):  # The classes have different sets of directories.
        return index // 4 if index % 2 else index // 6 + 3

    files = (f"{'ab'[i % 2]}/{directory.format(get_group(i))}/{i}.png" for i in range(COUNT))
    assert_groups_disjoint(load(write_images(files), seed=seed, val_fraction=0.3), get_group)


@pytest.mark.parametrize("path", ["train/patient{:03}/study{}/{}.png", "scans/{}-x/{}/{}.png"])
def test_directories_in_a_table_are_groups(write_columns, load, path):
    table = write_columns({}, [path.format(i // 4, i % 2, i) for i in range(COUNT)])
    assert_groups_disjoint(load(table), lambda i: i // 4)
    assert load(f"{table}:group=none").fingerprint != load(table).fingerprint


def test_subjects_equal_to_classes_are_not_groups(write_columns, load):
    table = write_columns({}, [f"subject{i % 2}/{i}.png" for i in range(COUNT)])
    assert len(load(table).splits["val"]) == 4


def test_patient_directory_in_the_test_split_is_not_trained_on(write_images, load):
    splits = ["test" if i > 37 else "train" for i in range(COUNT)]
    files = (f"{top}/{'ab'[i % 2]}/patient{i // 4}/{i}.png" for i, top in enumerate(splits))
    assert_groups_disjoint(load(write_images(files)), lambda i: i // 4)


def test_group_pattern_keeps_groups_disjoint(write_images, load):
    root = write_images(f"{'ab'[i % 2]}/tree{i // 4}_{i}.png" for i in range(COUNT))
    assert_groups_disjoint(load(rf"{root}:group_pattern=tree(\d+)"), lambda i: i // 4)


def test_groups_are_read_from_sibling_table(write_columns, write_table, load):
    table = write_columns({})
    write_table("metadata.csv", "image,age,lesion_id", [(i, 40, i // 4) for i in range(COUNT)])
    for source in (table, f"{table}:group=lesion_id"):
        assert_groups_disjoint(load(source), lambda i: i // 4)


@pytest.mark.parametrize("source", ["", "imgs", "imgs/train"])
def test_groups_come_from_a_table_above_the_classes(write_images, write_table, load, source):
    root = write_images(f"imgs/train/c{i % 2}/img_{i}.png" for i in range(COUNT))
    rows = [(f"p{i // 4}", f"c{i % 2}", f"img_{i}.png") for i in range(COUNT)]
    write_table("drivers.csv", "subject,classname,img", rows)
    data = load(root / source)
    assert data.class_names == ["c0", "c1"]
    assert_groups_disjoint(data, lambda i: i // 4)


def test_tables_of_a_neighboring_dataset_are_not_read(write_images, write_table, load):
    root = write_images(f"photos/{'ab'[index % 2]}/{index}.png" for index in range(COUNT))
    rows = [(index, "test" if index in TEST else "train") for index in range(COUNT)]
    write_table("other_split_study/labels.csv", "id,split", rows)
    assert load(root / "photos").test is None
