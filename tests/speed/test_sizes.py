"""`sizes` reads the history that forks share once, and counts for each what reading it alone would."""

from waypost._journal.reader import Span
from waypost._runs.access import journal_of, storage_of
from waypost._upkeep import sizes
from waypost._upkeep.roots import Reach, inherited_spans, named_by


def measured_alone(store, id):
    storage = storage_of(store)
    number = storage.catalog.find(id).number
    spans = [Span(number, 1, storage.catalog.head(number)), *inherited_spans(journal_of(store), number)]
    reach = Reach(storage.blobs)
    for span in spans:
        for named in named_by(journal_of(store), span):
            reach.add(*named)
    lengths = storage.maintenance.blob_lengths()
    return sum(storage.maintenance.journal_bytes(*span) for span in spans), sum(map(lengths.get, reach.hashes))


def test_forks_of_every_branch_are_counted_right(store, workspace, tmp_path, monkeypatch):
    with store.run("r", workspace=workspace) as run:
        seqs = []
        for number in range(24):
            (workspace / f"f{number % 5}").write_text(str(number) * 50)
            seqs.append(run.checkpoint())
            if number == 15:
                run.rewind(seqs[12])
    for seq in [*reversed(seqs), seqs[3]]:
        store.fork("r", seq)
    store.fork("r", seqs[5], new_id="f")
    with store.run("f", workspace=tmp_path / "f") as run:
        (tmp_path / "f/own").write_text("its own")
        store.fork("f", run.checkpoint())
    read = []
    monkeypatch.setattr(sizes, "named_by", lambda journal, span: read.append(span) or named_by(journal, span))
    found = {size.id: (size.journal_bytes, size.file_bytes) for size in store.sizes()}
    assert found == {id: measured_alone(store, id) for id in found} and len(found) == 28
    of_first = [span.last - span.first + 1 for span in read if span.run == storage_of(store).catalog.find("r").number]
    assert sum(of_first) < 4 * store.read("r").seq
