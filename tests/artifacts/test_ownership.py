"""Top folders that are links, are away, or are shared."""

import os
import shutil

import pytest

from dawn_dist.artifacts.fsck import check
from dawn_dist.artifacts.gc import collect, preview
from dawn_dist.artifacts.ownership import FOLDERS, OwnershipError
from dawn_dist.artifacts.retention import Keep
from dawn_dist.artifacts.store import Store
from tests.artifacts.stores import blob_path, contents
from tests.cli.test_upkeep import add_run
from tests.formats import files


def used(folder, text=b"IR"):
    store = Store.create(str(folder))
    add_run(store, "nightly", text)
    return store


def move_and_link(folder, disk):
    folder.symlink_to(folder.rename(disk))


def assert_refused(store, message):
    before = contents(store)
    for command in (collect, preview):
        with pytest.raises(OwnershipError, match=message):
            command(store, Keep(last=0))
    assert contents(store) == before


def assert_collected(store):
    assert collect(store, Keep(last=0)).removed_runs
    assert not [name for name in contents(store) if not name.startswith("hub/")]


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_can_move_to_another_disk_but_must_be_there(tmp_path, folder):
    store = used(tmp_path / "store")
    move_and_link(tmp_path / "store" / folder, tmp_path / "disk")
    (tmp_path / "disk").rename(tmp_path / "away")
    assert_refused(store, "which is not there")
    for use in (lambda: Store.create(store.files.url), lambda: check(store), store.ownership.adopt):
        with pytest.raises(OwnershipError, match="which is not there"):
            use()
    (tmp_path / "away").rename(tmp_path / "disk")
    assert_collected(used(tmp_path / "store"))


@pytest.mark.parametrize("is_released", [False, True])
def test_an_empty_mount_point_is_no_proof_that_there_are_no_runs(tmp_path, is_released):
    store = Store.open(str(files.unpacked("store-1.tar.xz", tmp_path))) if is_released else used(tmp_path / "store")
    (tmp_path / "store/runs").rename(tmp_path / "away")
    (tmp_path / "store/runs").mkdir()
    assert_refused(store, "lacks the runs")
    for _ in range(2):
        assert_refused(used(tmp_path / "store", b"made meanwhile"), "lacks the runs")
    store.ownership.adopt()
    assert_collected(store)


@pytest.mark.parametrize("folder", FOLDERS)
@pytest.mark.parametrize("first_is_linked", [False, True])
def test_neither_of_two_stores_collects_a_folder_that_they_share(tmp_path, folder, first_is_linked):
    first = used(tmp_path / "first")
    if first_is_linked:
        move_and_link(tmp_path / "first" / folder, tmp_path / "disk")
    (tmp_path / "second").mkdir()
    (tmp_path / "second" / folder).symlink_to((tmp_path / "first" / folder).resolve())
    second = used(tmp_path / "second", b"other IR")
    for store, other in ((first, "second"), (second, "first")):
        assert_refused(store, f"also used as .*{other}/{folder}")
        with pytest.raises(OwnershipError, match="still the same folder"):
            store.ownership.adopt()
    shutil.rmtree(tmp_path / "second")
    first.ownership.adopt()
    assert_collected(first)


def test_blobs_are_not_taken_for_damaged_entries_of_an_index_in_the_same_folder(tmp_path):
    for name in ("store", "disk"):
        (tmp_path / name).mkdir()
    for folder in ("blobs", "stages"):
        (tmp_path / "store" / folder).symlink_to(tmp_path / "disk")
    store = used(tmp_path / "store")
    before = contents(store)
    assert_refused(store, "also used as")
    assert "also used as" in check(store).unwritable
    assert contents(store) == before


def test_a_store_is_moved_or_copied_freely_unless_the_copy_shares_a_link(tmp_path):
    used(tmp_path / "first")
    moved = (tmp_path / "first").rename(tmp_path / os.fsdecode(b"d\xe9plac\xe9"))
    assert_collected(Store.open(str(shutil.copytree(moved, tmp_path / "copy"))))
    store = used(moved)
    move_and_link(moved / "blobs", tmp_path / "disk")
    assert_refused(Store.open(str(shutil.copytree(moved, tmp_path / "twin", symlinks=True))), "also used as")
    assert_collected(store)


def test_a_new_store_at_an_old_ones_path_does_not_collect_the_folder_that_both_link_to(tmp_path):
    used(tmp_path / "store")
    move_and_link(tmp_path / "store/blobs", tmp_path / "disk")
    (tmp_path / "store").rename(tmp_path / "last year")
    (tmp_path / "store").mkdir()
    (tmp_path / "store/blobs").symlink_to(tmp_path / "disk")
    assert_refused(used(tmp_path / "store", b"other IR"), "by another store")


def test_what_a_folder_held_before_the_store_was_made_is_not_the_stores(anywhere):
    Store(anywhere).files.write(blob_path("ab" * 32), b"another tool's")
    store = Store.create(anywhere)
    add_run(store, "nightly", b"IR")
    assert_refused(store, "may not have written")
    assert check(store).unwritable
    assert store.files.read(blob_path("ab" * 32))


def test_a_linked_folder_of_an_earlier_release_is_collected_once_it_is_adopted(tmp_path):
    store = Store.open(str(files.unpacked("store-1.tar.xz", tmp_path)))
    move_and_link(tmp_path / "store/blobs", tmp_path / "disk")
    assert_refused(store, "may not have written")
    assert_refused(used(tmp_path / "store"), "may not have written")
    store.ownership.adopt()
    assert_collected(store)
