"""An archive is read as it extracts, however its members are named."""

import io
import stat
import tarfile
import zipfile

import pytest

from support import create_tar, create_zip
from weatherproof.data.sources.file_tree import list_members


def read_archive(path, content):
    path.write_bytes(content)
    return [(x.path.partition("/")[2], x.read()) for x in list_members(path, lambda _: True)]


def make_tar_link(name, target, link_type):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = link_type, target
    return info.tobuf()


@pytest.mark.parametrize("prefix", ["./d/", "d/./", "d//", "/d/", "../d/", "././d/", "x/../d/"])
@pytest.mark.parametrize(("name", "pack"), [("a.tar", create_tar), ("a.zip", create_zip)])
def test_member_names_are_normalised_and_the_last_wins(prefix, name, pack, tmp_path):
    files = {"d/1.png": b"old", f"{prefix}1.png": b"new", f"{prefix}2.png": b"2"}
    files[f"{prefix}.hidden.png"] = b""
    assert read_archive(tmp_path / name, pack(files)) == [("d/1.png", b"new"), ("d/2.png", b"2")]


def test_tar_links_resolve_within_the_archive(tmp_path):
    links = [
        ("d/1.png", "./d/1.png", tarfile.LNKTYPE),  # as GNU tar stores a file that is given twice
        ("d/hard.png", "d/1.png", tarfile.LNKTYPE),
        ("e/soft.png", "../d/hard.png", tarfile.SYMTYPE),
        ("f", "d", tarfile.SYMTYPE),
    ]
    content = create_tar({"d/1.png": b"1"})[:1024] + b"".join(make_tar_link(*x) for x in links)
    expected_names = ["d/1.png", "d/hard.png", "e/soft.png", "f/1.png", "f/hard.png"]
    actual = read_archive(tmp_path / "a.tar", content + bytes(1024))
    assert actual == [(name, b"1") for name in expected_names]


def test_zip_symlinks_resolve_within_the_archive(tmp_path):
    link = zipfile.ZipInfo("e/link.png")
    link.external_attr = stat.S_IFLNK << 16
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr(link, "../d/1.png")
        archive.writestr("d/1.png", b"1")
    actual = read_archive(tmp_path / "a.zip", stream.getvalue())
    assert actual == [("e/link.png", b"1"), ("d/1.png", b"1")]
