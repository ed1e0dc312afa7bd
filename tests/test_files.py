import errno
import os
import stat

import pytest
import torch

from dsprune import files, tensor_files
from dsprune.errors import UserError


@pytest.fixture
def umask_022():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("given", [0o700, 0o2750])
def test_an_empty_folder_keeps_its_mode_and_group_even_while_it_is_filled(tmp_path, given, umask_022):
    (out := tmp_path / "out").mkdir()
    group = 4321 if os.geteuid() == 0 else os.getgroups()[-1]
    os.chown(out, -1, group)
    out.chmod(given)
    with files.atomic(out) as partial:
        partial.mkdir()
        (partial / "secret").write_text("x")
        assert [mode(each) for each in tmp_path.iterdir()] == [given] * 2
    assert (mode(out), out.stat().st_gid, os.listdir(out)) == (given, group, ["secret"])  # noqa: PTH208
    assert (out / "secret").stat().st_gid == (group if given & stat.S_ISGID else os.getegid())


def test_tensors_follow_the_umask(tmp_path, umask_022):
    tensor_files.write(tmp_path / "a.safetensors", {"a": torch.ones(1)}, 1)
    assert mode(tmp_path / "a.safetensors") == 0o644


def test_a_second_writer_is_refused_and_the_first_leaves_no_lock(tmp_path):
    with files.exclusive(tmp_path / "out"), pytest.raises(UserError, match="Another command is writing"):
        files.exclusive(tmp_path / "out").__enter__()
    assert not any(tmp_path.iterdir())


def test_a_folder_is_removed_although_nfs_keeps_one_of_its_files(tmp_path, monkeypatch):
    def unlink_as_nfs_does(path, *, dir_fd=None):
        if str(path).startswith(".nfs"):
            raise OSError(errno.EBUSY, "Device or resource busy")
        os.rename(path, ".nfs0001", src_dir_fd=dir_fd, dst_dir_fd=dir_fd)

    (folder := tmp_path / "spill").mkdir()
    (folder / "open").touch()
    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", unlink_as_nfs_does)
        files.remove(folder)
    assert not folder.exists()
    files.remove_leftovers(tmp_path)
    assert not any(tmp_path.iterdir())
