"""Images are blobs, on every kind of store. Upkeep must keep them, and a store that has one must say format 2."""

import base64
import json

import pytest

import waypost
from support.images import QUEUED, SHOWN, TAKEN, carried_on, run_with_images
from waypost._storage.blobs import ref_of


@pytest.fixture(params=["sqlite", "postgres", "bucket"])
def store(request, isolated):
    if request.param != "sqlite":
        request.getfixturevalue(request.param)
    with waypost.Store() as opened:
        yield opened


@pytest.fixture
def other(tmp_path):
    with waypost.Store(tmp_path / "other") as opened:
        yield opened


def copies(messages):
    """How many times the messages hold each image."""
    text = json.dumps(messages)
    return [text.count(base64.b64encode(image).decode()) for image in (SHOWN, TAKEN, QUEUED)]


def stored(store):
    return [not store._storage.blobs.missing([ref_of(image)[:-1]]) for image in (SHOWN, QUEUED)]


def format_of(store):
    return store._storage.db.format()


def test_the_first_image_raises_the_format(store):
    store.run("text", goal="Only words.").close()
    assert format_of(store) == 1
    run_with_images(store)
    store.run("r").close()
    assert format_of(store) == 2
    formats = [store.read(*at).checkpoint.versions["format"] for at in [("text",), ("r", "plain"), ("r",)]]
    assert formats == ["1", "1", "2"]


def test_a_commit_that_is_fenced_off_leaves_the_format(store):
    with pytest.raises(waypost.RunBusy), store.run("r", goal="Look.", dialect="openai") as run:
        store._storage.db.execute("UPDATE leases SET token = token + 1")
        run.send([waypost.Media(SHOWN)])
    assert format_of(store) == 1


def test_images_outlast_prune_and_gc(store):
    run_with_images(store)
    store.prune("r", keep_last=1, keep_labelled=False)
    assert store.gc().blobs == 0
    assert store.verify().damage == []
    assert store.sizes()[0].file_bytes > len(SHOWN + TAKEN + QUEUED)
    assert copies(carried_on(store)) == [1, 2, 1]


def test_a_fork_keeps_only_the_images_that_it_inherits(store):
    run_with_images(store)
    store.fork("r", "taken", new_id="early")
    store.fork("r", "queued", new_id="late")
    store.delete("r")
    store.gc()
    assert copies(carried_on(store, "late")) == [1, 2, 1]
    store.delete("late")
    store.gc()
    assert stored(store) == [True, False]
    assert copies(store.read("early").messages) == [1, 1, 0]
    assert store.verify().damage == []
    store.delete("early")
    store.gc()
    assert store.verify().blobs == 0


@pytest.mark.parametrize(("image", "last_good"), [(SHOWN, "plain"), (QUEUED, "taken")], ids=["shown", "queued"])
def test_the_last_good_checkpoint_comes_before_a_lost_image(store, image, last_good):
    run_with_images(store)
    sound = store.read("r", last_good).seq
    store._storage.maintenance.unindex([ref_of(image)[:-1]])
    verdict = store.verify()
    assert [damage.problem for damage in verdict.damage] == [
        f"the image or PDF output:{ref_of(image).hex()} is damaged or missing"
    ]
    assert sound <= verdict.last_good["r"] < verdict.damage[0].checkpoints[0]
    with pytest.raises(waypost.StoreDamaged, match="waypost verify"):
        carried_on(store)
    store.fork("r", verdict.last_good["r"], new_id="saved")
    store.delete("r")
    store.gc()
    assert store.verify().damage == []
    assert carried_on(store, "saved")[0]["content"] == "Look."


@pytest.mark.parametrize("outward", [True, False], ids=["out", "in"])
@pytest.mark.parametrize("way", ["archive", "copy"])
def test_images_and_their_format_travel(store, other, tmp_path, way, outward):
    source, target = (store, other) if outward else (other, store)
    run_with_images(source)
    source.fork("r", new_id="fork")
    source.delete("r")
    if way == "copy":
        target.copy_from(source._storage.address)
    else:
        source.export("fork", tmp_path / "fork.waypost")
        target.import_run(tmp_path / "fork.waypost")
    assert format_of(target) == 2
    target.gc()
    assert target.verify().damage == []
    assert copies(carried_on(target, "fork")) == [1, 2, 1]


def test_a_fork_from_before_any_image_travels_as_format_1(store, other, tmp_path):
    run_with_images(store)
    store.fork("r", "plain", new_id="fork")
    store.export("fork", tmp_path / "fork.waypost")
    other.import_run(tmp_path / "fork.waypost")
    assert format_of(other) == 1
    assert other.verify().blobs == 0


def test_a_checkpoint_as_json_has_its_images_inline(store, other, tmp_path):
    run_with_images(store)
    document = store.export_checkpoint("r")
    assert document["waypost"]["setup"]["versions"]["format"] == "1"
    assert copies(document) == [1, 1, 1]
    (tmp_path / "r.json").write_text(json.dumps(document))
    other.import_run(tmp_path / "r.json")
    assert format_of(other) == 1
    assert carried_on(other) == carried_on(store)
