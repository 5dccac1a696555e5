"""Turns, and the rewinds, restores, reverts and applies that start from them, in a real browser."""

import re

import pytest
from playwright.sync_api import expect

import waypost
from support.history import call, mailer, save
from support.page import at, go, press, tab
from support.postgres import postgres_url
from support.tools import reply
from support.waits import held

LINES = "".join(f"line {number}\n" for number in range(1, 11))


@waypost.tool(effect="workspace")
def edit(call: waypost.Call, path: str, old: str, new: str) -> str:
    """Replace text in a file."""
    file = call.workspace / path
    file.write_text(file.read_text().replace(old, new) if old else new)
    return "edited"


def work(store, workspace):
    """Turn 2 plants a fault. Turn 4 builds on turn 3."""
    (workspace / "app.py").write_text(LINES)
    (workspace / ".gitignore").write_text("*.log\n")
    with store.run("night", goal="Tidy up.", workspace=workspace) as run:
        call(run, edit, path="notes.md", old="", new="notes\n")
        call(run, edit, path="app.py", old="line 2\n", new="BUG\n")
        call(run, edit, path="app.py", old="line 8\n", new="eight\n")
        call(run, edit, path="app.py", old="eight\n", new="acht\n")
        call(run, edit, path="build.log", old="", new="noise\n")


@pytest.fixture(params=["folder", "postgres"])
def any_store(request, monkeypatch, tmp_path):
    if request.param == "folder":
        yield request.getfixturevalue("store")
        return
    with postgres_url() as url:
        monkeypatch.setenv("WAYPOST_STORE", url)
        monkeypatch.setenv("WAYPOST_LOCAL_FOLDER", str(tmp_path / "local"))
        with waypost.Store() as store:
            yield store


def test_finding_a_turn_reverting_it_and_undoing_that(any_store, workspace, ui, page, shot):
    work(any_store, workspace)
    app = workspace / "app.py"
    page.goto(ui())
    page.get_by_role("link", name="night").click()
    rows = page.get_by_role("listbox").get_by_role("option")
    expect(rows).to_contain_text(["Tidy up.", "1edit notes.mdnotes.md", "2edit app.py", "3", "4", "1 ignored by git"])
    panel = tab(page, "Files")
    expect(panel.locator(".added")).to_have_text(["+BUG", "+acht", "+notes"])
    page.get_by_label("With files that git ignores").check()
    expect(panel).to_contain_text("+noise")

    page.locator("#turn-3").click()
    expect(panel.locator(".added")).to_have_text(["+eight"])
    press(page, "Revert…")
    dialog = page.get_by_role("dialog")
    expect(dialog.get_by_role("alert")).to_contain_text(re.compile("conflict.*app.py"))
    expect(dialog.get_by_role("button", name="Revert")).to_be_disabled()
    press(page, "Cancel")

    page.locator("#turn-2").click()
    expect(panel.locator(".added")).to_have_text(["+BUG"])
    shot("turn")
    press(page, "Revert…")
    expect(dialog.locator(".removed")).to_have_text(["-BUG"])
    any_store.fork("night")  # which is no move of the run's
    with any_store.run("night") as run:
        run.send("One more thing.")
    press(page, "Revert")
    expect(dialog.get_by_role("alert")).to_contain_text(re.compile("has moved on.*One more thing", re.DOTALL))
    assert "BUG" in app.read_text()
    shot("refused")
    press(page, "Revert")
    done = page.get_by_role("region", name="What was done")
    expect(done).to_contain_text(re.compile("Reverted night@turn:2 .* To undo: waypost revert night@"))
    assert app.read_text() == LINES.replace("line 8", "acht")
    expect(rows.last).to_contain_text(re.compile("restore.*turn 2.*app.py"))
    shot("reverted")

    expect(page.get_by_role("dialog")).to_have_count(0)  # it closes after the page has been drawn again
    press(page, "Undo…")
    press(page, "Revert")
    expect(dialog).to_have_count(0)
    assert "BUG" in app.read_text()

    page.locator("#turn-1").click()
    at(page, f"night@{any_store.turns('night')[0].seq}")
    press(page, "Rewind…")
    press(page, "Rewind")
    expect(done).to_contain_text("To undo: waypost rewind night@")
    expect(rows).to_contain_text(["Tidy up.", "notes.md", "rewind"])
    expect(rows).to_have_count(3)
    assert app.read_text() == LINES
    expect(page.get_by_role("dialog")).to_have_count(0)  # it closes after the page has been drawn again
    press(page, "Undo…")
    press(page, "Rewind")
    expect(page.locator("#turn-5")).to_be_visible()
    assert "acht" in app.read_text()


def test_restoring_a_file_and_applying_a_fork(store, workspace, ui, page, tmp_path, shot):
    work(store, workspace)
    app = workspace / "app.py"
    page.goto(ui("night"))
    panel = tab(page, "Files")
    page.locator("#turn-2").click()
    expect(panel.locator(".added")).to_have_text(["+BUG"])
    press(page, "Restore as it was before…")
    dialog = page.get_by_role("dialog")
    expect(dialog.locator(".removed")).to_have_text(["-BUG", "-acht"])
    app.write_text(app.read_text() + "typed since\n")
    press(page, "Restore")
    expect(dialog.get_by_role("alert")).to_contain_text("changed since the preview")
    expect(dialog.locator(".removed").last).to_have_text("-typed since")
    press(page, "Restore")
    expect(dialog).to_have_count(0)
    assert app.read_text() == LINES

    store.fork("night", new_id="other")
    save(store, "other", tmp_path / "other", {"new.py": "from the fork\n"})
    (tmp_path / "other/unsaved.py").write_text("")
    go(page, "run=other")
    expect(page.locator("#turn-1")).to_contain_text("in night")
    press(page, "Apply…")
    expect(page.get_by_label("To the folder")).to_have_value(str(workspace))
    expect(dialog).to_contain_text(re.compile(r"unsaved.py, so they are not applied.*\+from the fork", re.DOTALL))
    shot("apply")
    page.get_by_label("To the folder").fill(str(tmp_path / "absent"))
    expect(dialog.get_by_role("button", name="Apply")).to_be_disabled()
    page.keyboard.press("Tab")
    expect(dialog.get_by_role("alert")).to_contain_text("no folder")
    page.get_by_label("To the folder").fill(str(workspace))
    page.keyboard.press("Tab")
    press(page, "Apply")
    expect(page.get_by_role("region", name="What was done")).to_contain_text("To undo: waypost revert night@")
    assert (workspace / "new.py").read_text() == "from the fork\n"


def test_a_conflicting_file_can_be_kept_while_the_rest_is_applied(store, workspace, ui, page, tmp_path, shot):
    work(store, workspace)
    store.fork("night", new_id="other")
    save(store, "other", tmp_path / "other", {"new.py": "from the fork\n", "notes.md": "theirs\n"})
    (workspace / "notes.md").write_text("mine\n")
    page.goto(ui("other"))
    press(page, "Apply…")
    dialog = page.get_by_role("dialog")
    expect(dialog.get_by_role("alert")).to_contain_text(re.compile("conflict.*notes.md"))
    press(page, "Keep these as they are")
    expect(dialog).to_contain_text(re.compile(r"\+from the fork.*left alone.*notes.md", re.DOTALL))
    shot("kept")
    press(page, "Apply")
    expect(dialog).to_have_count(0)
    assert [(workspace / name).read_text() for name in ("new.py", "notes.md")] == ["from the fork\n", "mine\n"]


def test_a_repeat_has_its_own_words_and_a_replaced_hold_is_not_decided_unseen(store, ui, page, shot):
    mail, sent = mailer()

    def again(to):
        store.rewind("letters", 1)
        with store.run("letters") as run:
            run.append(reply(("mail", {"to": to})))
            run.advance([mail])

    with store.run("letters", goal="Write.") as run:
        call(run, mail, to="ada")
    held(again, "ada")
    page.goto(ui("letters"))
    card = page.get_by_role("region", name="mail waits for you")
    expect(card).to_contain_text(re.compile("has not run.*Earlier, at letters@.*receipt-ada", re.DOTALL))
    expect(card).not_to_contain_text("did not happen")

    held(again, "bob")
    expect(card).to_contain_text("to: bob")
    press(page, "Run it")
    refusal = page.get_by_role("alert")
    expect(refusal).to_contain_text(re.compile("has moved on.*rewind", re.DOTALL))
    with store.run("letters") as run:
        run.checkpoint("later")
    at(page, f"letters@{run.seq}")
    expect(refusal).to_be_visible()
    shot("refused")

    page.reload()
    press(page, "Do not run it")
    expect(card).to_have_count(0)
    assert sent == ["ada"] and "was not run" in store.read("letters").messages[-1]["content"]
