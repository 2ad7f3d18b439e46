import os
import stat
import time

from hypothesis import given
from hypothesis import strategies as st

from streamweir.accounting.usage_journal import UsageJournal
from streamweir.accounting.usage_totals import LedgerRow, UsageCounters


def build_row(version, model="a/b"):
    return LedgerRow("writer", 20_000, "web", model, version, UsageCounters(requests=version))


def read_journal(directory, min_age_seconds=0):
    return UsageJournal(directory, "reader").read_foreign_rows(min_age_seconds)


@given(st.data())
def test_a_journal_truncated_at_any_byte_gives_its_last_whole_row(tmp_path_factory, data):
    directory = tmp_path_factory.mktemp("journal")
    journal = UsageJournal(directory, "writer")
    for version in (1, 2, 3):
        journal.append([build_row(version, "모델\n")])
    journal.close()
    [path] = directory.iterdir()
    content = path.read_bytes()
    content = content[: data.draw(st.integers(0, len(content)))]
    path.write_bytes(content)

    whole_count = content.count(b"]]")
    assert read_journal(directory)[0] == [build_row(whole_count, "모델\n")][:whole_count]


def test_rewrite_keeps_only_the_given_rows_in_a_private_file(tmp_path):
    journal = UsageJournal(tmp_path / "usage", "writer")
    journal.append([build_row(1, "a/written"), build_row(2)])

    journal.rewrite([build_row(2)])

    [path] = (tmp_path / "usage").iterdir()
    assert read_journal(path.parent) == ([build_row(2)], [])
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    journal.rewrite([])
    assert not list(path.parent.iterdir())


def test_a_file_is_read_once_it_is_stale_and_deleted_only_once_it_is_old(tmp_path):
    journal = UsageJournal(tmp_path, "writer")
    journal.append([build_row(1)])
    journal.close()
    [path] = tmp_path.iterdir()

    assert read_journal(tmp_path, min_age_seconds=50) == ([], [])
    assert journal.read_foreign_rows(0) == ([], [])
    os.utime(path, (time.time() - 100,) * 2)
    assert read_journal(tmp_path, min_age_seconds=50) == ([build_row(1)], [path])
