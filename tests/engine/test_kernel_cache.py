"""No run depends on the state of the compiler's cache."""

import json
import os
import shutil
from pathlib import Path

import pytest
from numpy.random import mtrand
from support import command

import distsgda
from distsgda.engine import kernel_cache as cache


@pytest.mark.slow
def test_an_unwritable_cache_gives_way_to_a_temporary_one(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv(cache.VARIABLE, "file/cache")
    with cache.cache_folder() as folder:
        (folder / "kernel").touch()
        assert os.environ[cache.VARIABLE] == str(folder)
    assert os.environ[cache.VARIABLE] == "file/cache"
    ended = command("train", "problem=quadratic", "rounds=1", "out=run")
    assert ended.returncode == 0, ended.stderr
    assert json.loads(Path("run/summary.json").read_text())["layout"]["engine"] == "vectorised"


@pytest.mark.skipif(os.uname().sysname != "Linux", reason="reads ELF headers")
def test_only_files_that_were_cut_short_are_removed():
    folder, library = Path("ab"), Path(mtrand.__file__).read_bytes()
    folder.mkdir()
    shutil.copy(mtrand.__file__, folder / "whole.so")
    contents = {"empty.so": b"", "half.so": library[:9999], "empty.py": b"", "whole.py": b"pass"}
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    for file in folder.iterdir():
        os.utime(file, (0, 0))
    (folder / "being_written.so").touch()
    cache.remove_damaged(Path())
    assert {file.stem for file in folder.iterdir()} == {"whole", "being_written"}
    assert len([*folder.glob("whole.*")]) == 2


@pytest.mark.slow
def test_a_damaged_cache_is_built_again_and_gives_the_same_run(monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, str(Path("kernels").absolute()))
    train = ("train", "problem=quadratic", "workers=2", "rounds=1", "engine=compiled")
    assert command(*train, "out=first").returncode == 0
    libraries = [*Path("kernels").rglob("*.so")]
    for library in libraries:
        os.truncate(library, library.stat().st_size // 2)
    assert command(*train, "out=second").returncode == 0
    for file in Path("kernels").glob("??/*.so"):
        assert not cache._is_cut_short(file)
        file.write_bytes(b"not a library" * 99)
    assert command(*train, "out=third").returncode == 0
    first, *others = (distsgda.load(out).metrics for out in ("first", "second", "third"))
    assert libraries and all(map(first.equals, others))
