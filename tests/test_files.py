import errno

import pytest

from lhotse_ext import DataError
from lhotse_ext.files import writing_in


@pytest.mark.parametrize(
    ("number", "remedy"), [(errno.EDQUOT, "quota"), (errno.EROFS, "can be written to"), (errno.EIO, "another place")]
)
def test_a_failed_write_gets_the_remedy_for_its_cause(tmp_path, number, remedy):
    with pytest.raises(DataError, match=f"Cannot write to .*the cause.*{remedy}"), writing_in(tmp_path):
        raise OSError(number, "the cause")


def test_a_file_in_the_way_of_the_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DataError, match="not a file"), writing_in(tmp_path / "file" / "folder"):
        pass
