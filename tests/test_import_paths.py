import sys

import pytest

from orthotrain.config.import_paths import import_named


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """A working folder with blocks/mine.py, and a folder of installed packages with blocks/."""
    work, installed = tmp_path / "work", tmp_path / "installed"
    for folder in work, installed:
        (folder / "blocks").mkdir(parents=True)
    (work / "blocks" / "mine.py").write_text("VALUE = 7\n")
    monkeypatch.chdir(work)
    monkeypatch.setattr(sys, "path", [str(installed), *filter(None, sys.path)])
    yield work, installed
    for name in "blocks", "blocks.mine":
        sys.modules.pop(name, None)


def test_an_installed_folder_of_the_same_name_hides_nothing(folders):
    assert import_named("blocks.mine.VALUE") == 7


def test_an_installed_package_that_hides_the_users_own_is_named(folders):
    work, installed = folders
    (installed / "blocks" / "__init__.py").touch()
    with pytest.raises(ImportError) as raised:
        import_named("blocks.mine.VALUE")
    assert str(installed / "blocks" / "__init__.py") in str(raised.value)
    assert f"hides {work / 'blocks' / 'mine.py'}" in str(raised.value)


def test_an_installed_module_that_would_be_taken_instead_is_refused(folders):
    (folders[1] / "blocks" / "mine.py").write_text("VALUE = 8\n")
    with pytest.raises(ImportError, match=r"installed.* hides .*work"):
        import_named("blocks.mine.VALUE")


def test_an_installed_copy_of_the_users_own_module_is_taken(folders):
    (folders[1] / "blocks" / "mine.py").write_text("VALUE = 7\n")
    assert import_named("blocks.mine.VALUE") == 7


@pytest.mark.parametrize("path", ["blocks.mine.OTHER", "json.OTHER"])
def test_a_wrong_name_is_not_blamed_on_a_folder(folders, path):
    (folders[0] / "json").mkdir()
    with pytest.raises(AttributeError, match="no attribute 'OTHER'"):
        import_named(path)
