"""Label tables as spreadsheets and annotation tools export them."""

import pytest
from test_layouts import make_class_files, make_flat_files, make_pairs, read_study

from support import create_tiny_config
from weatherproof.errors import UserError
from weatherproof.pipeline.plan.study import Plan


def make_table(header, row_format, names=("cat", "dog")):
    rows = [
        row_format.format(stem=f"{stem}{index}", label=name, cat=int(stem == "cat"), dog=label)
        for label, (stem, name) in enumerate(zip(("cat", "dog"), names, strict=True))
        for index in range(5)
    ]
    return "\n".join([header, *rows, ""])


def read_labels(root, text, name="labels.csv", **dataset):
    sets, warnings = read_study(
        root, make_flat_files("images") | {name: text.encode()}, dataset=dataset
    )
    return sorted(sets["train"] + sets["test"]), warnings


@pytest.mark.parametrize(
    ("header", "row_format"),
    [
        ("sep=;\nfile;label", "{stem}.png;{label}"),
        ("Survey of March, by file\n\nfile;label", "{stem}.png;{label}"),
        ("file,label", "{stem}.png,{label},"),
        ("mask_path,image_path,label", "masks/x.png,images/{stem}.png,{label}"),
        ("image,cat,dog", "{stem},{cat}.0,{dog}.0"),
        ("annotator,choice,id,image", "1,{label},7,/data/upload/1/0a1b2c3d-{stem}.png"),
        ("choice,image", "{label},/data/local-files/?d=photos%2Fimages%2F{stem}.png"),
        ("choice,image", "{label},s3://bucket/images/{stem}.png?signature=a/b"),
    ],
)
def test_exports_give_the_same_labels(header, row_format, tmp_path):
    assert read_labels(tmp_path, make_table(header, row_format))[0] == make_pairs()


def test_roboflow_tables_are_one_hot(tmp_path):
    table = make_table("filename, Unlabeled, cat, dog", "{stem}.png, 0, {cat}, {dog}")
    files = {f"{x}/_classes.csv": f"{table}x.png, 1, 0, 0".encode() for x in ("train", "valid")}
    sets, _ = read_study(tmp_path, files | make_flat_files("train") | make_flat_files("valid"))
    assert sets == {"train": make_pairs(), "test": make_pairs()}


@pytest.mark.parametrize("header", ["file_name,camera", "file_name,north,south"])
def test_metadata_does_not_replace_class_directories(header, tmp_path):
    fields = ["{0}", "{0},{1}"][header.count(",") - 1]
    files = make_class_files("train", "test")
    rows = [f"{path},{fields.format(x % 2, 1 - x % 2)}" for x, path in enumerate(files)]
    sets, warnings = read_study(
        tmp_path, files | {"metadata.csv": "\n".join([header, *rows]).encode()}
    )
    assert sets == {"train": make_pairs(), "test": make_pairs()}
    assert "metadata.csv has no label column" in warnings


def test_named_columns_are_used_and_printed(tmp_path):
    table = make_table("Datei,label,Rasse", "{stem}.png,animal,{label}")
    columns = {"file_column": "datei", "label_column": "Rasse"}
    assert read_labels(tmp_path, table, **columns)[0] == make_pairs()
    plan = Plan(create_tiny_config(dataset={"kind": "folder", "path": str(tmp_path), **columns}))
    expected_line = f"Labels of train, test: {tmp_path.name}/labels.csv (column: Rasse)."
    assert expected_line in list(plan.conditions.describe_sets())
    with pytest.raises(UserError, match=r"'breed'\. The columns are Datei, label, Rasse"):
        read_labels(tmp_path, table, **columns | {"label_column": "breed"})


@pytest.mark.parametrize(
    ("header", "row_format", "expected_message"),
    [
        ("id,breed", "{stem},{label}", "has no label column among id, breed.*label_column"),
        ("file,label", "{stem},pet, {label}", "line 2 has 3 fields"),
        ("file,label,", "{stem},pet, {label}", "line 2 has 3 fields"),
        ("file,label,notes\ncat0,cat,", "{stem},pet, {label},", "line 3 has 4 fields"),
        ("file,label", '{stem},"{label}', "Check its quotes"),
        ("file,label,Label", "{stem},{label},x", "two columns named 'label'"),
        ("file,cat,dog", "{stem},1,{dog}", "line 7 has the classes cat, dog"),
        ("image,choice", '{stem},"{{""choices"": []}}"', "line 2 .* is not one class"),
        ("file,label,split\ncat0,cat,test", "{stem},{label},train", "both in test and in train"),
        ("file,label", "{stem},", "its column label has no labels"),
        ("", "{stem},{label}", "no header with a file column"),
    ],
)
def test_ambiguous_table_errors_name_the_table(header, row_format, expected_message, tmp_path):
    with pytest.raises(UserError, match=rf"labels\.csv.*{expected_message}"):
        read_labels(tmp_path, make_table(header, row_format))


@pytest.mark.parametrize(
    ("name", "spelling"),
    [
        ("a", "a\0"),
        ("1", "1.0"),
        ("1", "01"),
        ("a b", "a\N{NO-BREAK SPACE}b"),
        ("a", "a\N{ZERO WIDTH SPACE}"),
    ],
)
def test_spellings_of_a_class_are_merged(name, spelling, tmp_path):
    table = make_table("file,label", "{stem},{label}", (name, "dog"))
    labels, warnings = read_labels(tmp_path, table.replace(f"cat0,{name}", f"cat0,{spelling}"))
    assert labels == make_pairs(names=(name, "dog"))
    assert f"{spelling!r} as {name!r}" in warnings


def test_decimal_codes_remain_distinct_classes(tmp_path):
    table = make_table("file,label", "{stem},{label}", ("1.1", "1.10"))
    assert read_labels(tmp_path, table)[0] == make_pairs(names=("1.1", "1.10"))


def test_missing_value_markers_are_no_class_unless_configured(tmp_path):
    table = make_table("file,label", "{stem},{label}").replace("cat0,cat", "cat0,NA")
    labels, warnings = read_labels(tmp_path, table)
    assert labels == make_pairs()[1:]
    assert "rows with 'NA' have no label" in warnings
    assert read_labels(tmp_path, table, missing_labels=[])[0] == [("NA", 0), *make_pairs()[1:]]


def test_split_column_may_have_another_heading(tmp_path):
    rows = [
        f"{name}{x % 100},{name},{'Test' if x % 100 < 2 else 'Train'}" for name, x in make_pairs()
    ]
    table = "\n".join(["file,label,set", *rows]).encode()
    assert read_study(tmp_path, make_flat_files("images") | {"labels.csv": table})[0][
        "test"
    ] == make_pairs(2)


def test_split_column_does_not_make_a_site_image_clean(tmp_path):
    table = make_table("file,label,split", "images/{stem}.png,{label},train")
    files = {"labels.csv": f"{table}train-fog/dog1.png,dog,train".encode()}
    with pytest.raises(UserError, match="Write train-fog in its split column"):
        read_study(
            tmp_path,
            make_flat_files("images") | make_flat_files("train-fog") | files,
            corruptions="fog",
        )
    files["labels.csv"] += b"-fog"
    sets, _ = read_study(tmp_path, files, corruptions="fog", methods="mda")
    assert sorted(sets["train"] + sets["test"]) == make_pairs()
    assert [pair for pair in sets["train-fog"] if pair[0]] == [("dog", 101)]
