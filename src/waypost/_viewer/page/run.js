// One run: its timeline beside the chosen checkpoint. With none chosen, it follows the latest.

import * as actions from "./actions.js";
import { chart } from "./chart.js";
import { badge, changes, clear, dismissible, dollars, get, h, href, link, load, loading, note, notice, number, once, poll, problem, show, when } from "./dom.js";
import { holdList, waitCard } from "./holds.js";
import { PANELS } from "./panels.js";
import { familyTree, unread } from "./standing.js";
import { timeline } from "./timeline.js";

const SETTLE_MILLISECONDS = 60; // a held key passes over checkpoints without loading each
const button = (label, onclick, disabled) => h("button", { onclick: once(onclick), disabled }, label);

export function runPage({ run }, signal) {
  const rows = []; // the checkpoints, by SEQ - 1
  const remembered = {}; // by the tabs, from one checkpoint to the next
  let branches = null; // the timeline's last answer, without its rows
  let standing = {};
  let place = {};
  let chosen = null; // the SEQ on show
  let drawn = null; // the panel's `{place, at, top}`, once it shows that place
  let timer = 0;
  const branchesChanged = changes();
  const titleChanged = changes();
  const waitsChanged = changes();
  const title = h("div");
  const outcome = h("div");
  const waits = h("div", { class: "holds" });
  const facts = h("div");
  const tabs = h("nav", { class: "tabs", "aria-label": "Views" });
  const panel = h("div", { class: "panel", tabindex: 0, role: "region", "aria-label": "Checkpoint" }, loading());
  const update = h("button", { class: "primary newer", hidden: true, onclick: () => go(place) }, "The run has gone on. Show the latest");
  const box = h("input", { type: "search", placeholder: "Search this run", "aria-label": "Search this run" });
  const list = timeline(run, choose, (mode) => change({ rows: mode }));
  const sizes = chart(choose);
  const holds = holdList(run, () => acted());
  const here = (changed) => href({ ...place, ...changed });

  function tab() {
    if (Object.hasOwn(PANELS, place.tab)) return place.tab;
    return standing.is_workflow ? "steps" : "messages";
  }

  function change(changed) {
    history.replaceState(null, "", here(changed));
    go({ ...place, ...changed });
  }

  function choose(at) {
    change({ at, message: null });
  }

  async function refreshNow() {
    const { rows: added, turns, ...answer } = await get("timeline", { run, after: rows.length }).catch((error) => {
      if (!rows.length) show(panel, problem(error));
      throw error;
    });
    if (signal.aborted) return;
    if (branches && branches.number !== answer.number) return location.reload(); // deleted, and made anew
    for (const [seq, kind, turn, tokens, summary, label, restart] of added) rows.push({ seq, kind, turn, tokens, summary, label, restart });
    if (turns) list.addTurns(turns);
    branches = answer;
    if (!branchesChanged([branches, rows.length])) return;
    list.update(rows, branches);
    sizes.update(rows.filter((row) => !list.isAbandoned(row)));
    if (!place.at && !place.message) select(rows.length, false);
    try {
      drawStanding(await get("standing", { run }));
      await drawCheckpoint();
    } catch (error) {
      branchesChanged(null);
      throw error;
    }
  }

  let refreshing = Promise.resolve();
  const refresh = () => (refreshing = refreshing.then(refreshNow, refreshNow));

  /** `words` say what was done, and `undo` has the command and the dialog that take it back. */
  async function acted(words, undo) {
    const hint = undo && [" To undo: ", h("code", {}, undo.command), " ", button("Undo…", undo.open)];
    show(outcome, words && h("section", { class: "hold wait", "aria-label": "What was done" }, dismissible(words, hint)));
    await refresh().catch(() => {}); // the action stands, and the next poll tells of the failure
    if (words) holds.lookAgain();
    choose(null);
    notice(`Recorded. ${standing.carry_on}`);
    panel.focus();
  }

  function drawStanding(latest) {
    standing = latest;
    if (!holds.update(latest)) branchesChanged(null);
    if (waitsChanged([{ ...latest, seq: 0 }, branches.inbox])) show(waits, latest.waits.map(waitCard), unread(latest, branches.inbox));
    const isDead = branches.status === "interrupted" && !latest.holds.length;
    if (!titleChanged([{ ...branches, lineage: null }, latest.goal, latest.has_files, isDead])) return;
    const forks = branches.forks.map(([, name]) => [" ", link(name)]);
    const scrolled = title.querySelector(".family")?.scrollTop;
    show(
      title,
      h("div", { class: "row" }, h("h1", {}, run), badge(branches.status), h("span", { class: "grow" }), latest.has_files && button("Apply…", apply)),
      h("p", { class: "goal" }, latest.goal),
      isDead && note(`Its process died. ${latest.carry_on}`),
      branches.parent && note("A fork of ", link(branches.parent)),
      latest.parent_run && note("A child of ", link(latest.parent_run)),
      forks.length > 0 && h("p", { class: "goal muted" }, "Forks:", forks),
      familyTree(run, branches.family),
    );
    title.querySelector(".family")?.scrollTo(0, scrolled);
    drawTabs();
  }

  /** By default, to the folder of the run that this one was forked from. */
  async function apply() {
    const source = branches.parent && (await get("standing", { run: branches.parent.split("@")[0] }).catch(() => null));
    actions.apply(run, source?.workspace, acted);
  }

  const rewind = (to) => actions.rewind(run, to, standing.workspace, acted);

  /** The button that takes back the chosen turn or checkpoint alone. */
  function takingBack(point) {
    const row = list.turnAt(point.seq);
    if (row?.kind === "rewind" || point.kind === "rewind") {
      const { seq } = rows.findLast((each) => each.kind === "rewind" && each.seq <= point.seq);
      return button("Undo this rewind…", () => rewind(seq - 1));
    }
    const at = row?.kind === "turn" ? `turn:${row.turn}` : point.seq;
    return standing.has_files && button("Revert…", () => actions.revert(run, at, acted), !point.restorable);
  }

  const commands = {
    f: () => chosen && actions.fork(run, chosen),
    r: () => chosen && !standing.parent_run && rewind(chosen),
    c: () => {
      const relatives = [branches.parent?.split("@")[0], ...branches.forks.map(([, name]) => name), run];
      if (chosen) actions.compare(place.at ? `${run}@${chosen}` : run, relatives.filter(Boolean));
    },
  };

  function select(seq, isChosen) {
    list.select(seq, isChosen);
    sizes.select(seq);
  }

  /** A live run must not pull the page away from someone who is reading it. */
  function isBeingRead() {
    if (drawn?.place !== place) return false;
    const isAtEnd = panel.scrollHeight - panel.scrollTop - panel.clientHeight < 4;
    const isScrolled = PANELS[tab()].growsAtEnd ? panel.scrollTop < drawn.top - 4 && !isAtEnd : panel.scrollTop > 0;
    const selection = getSelection();
    const isSelected = !selection.isCollapsed && panel.contains(selection.anchorNode);
    return isScrolled || isSelected || drawn.isTouched || panel.querySelector(":focus") !== null || tab() === "search";
  }

  async function drawCheckpoint() {
    const asked = place;
    const at = String(place.at ?? rows.length);
    if (drawn?.place === place && drawn.at === at) return;
    if (isBeingRead()) return void (update.hidden = false);
    const isHit = place.message && !place.at;
    const point = await (isHit ? get("locate", { run, message: place.message }) : get("checkpoint", { run, at })).catch((error) => error);
    if (asked !== place || signal.aborted) return;
    const [owner, seq] = point instanceof Error ? [] : point.name.split("@");
    if (point instanceof Error || owner === "(deleted)") {
      chosen = null;
      show(facts, owner ? note("That turn belongs to a deleted run.") : problem(point));
      return void show(panel);
    }
    if (isHit || owner !== run) return location.replace(here({ run: owner, at: seq })); // perhaps from before the fork
    if (!rows[seq - 1]) return; // the timeline has yet to hear of it, and then draws it
    if (drawn?.place !== place) drawFacts(point);
    if (place.at) select(point.seq, true);
    await drawPanel(point, at);
  }

  function drawFacts(point) {
    chosen = point.seq;
    const parts = [when(point.time), `turn ${number(point.turn)}`, `${point.tokens.map(number).join(" tokens in, ")} out`, dollars(point.cost), point.model];
    const focused = [...facts.querySelectorAll("a, button")].indexOf(document.activeElement);
    show(
      facts,
      h(
        "div",
        { class: "row" },
        h("h2", {}, h("a", { href: here({ at: point.seq }), title: "A link to this checkpoint" }, point.name)),
        badge(point.kind),
        list.isAbandoned(point) && badge("left by a rewind", "rewind"),
        !point.restorable && badge("pruned"),
        h("span", { class: "grow" }),
        place.at ? button("Follow latest", () => choose(null)) : h("span", { class: "muted" }, "Following the latest"),
        button("Compare…", commands.c),
        button("Fork…", commands.f, !point.restorable),
        takingBack(point),
        !standing.parent_run && button("Rewind…", commands.r, !point.restorable), // a child goes back with its parent
      ),
      h("p", { class: "muted", title: `Owner: ${point.owner}` }, parts.filter(Boolean).join(" · ")),
      point.reason && h("p", { class: "goal" }, point.reason),
    );
    facts.querySelectorAll("a, button")[focused]?.focus();
  }

  async function drawPanel(point, at) {
    const asked = place;
    const context = {
      query: place.q?.trim(),
      message: Number(place.message) || null,
      isFollowing: !place.at,
      isFork: Boolean(branches.parent),
      restore: standing.has_files && ((seq, paths) => actions.restore(run, seq, paths, acted)),
      remembered,
    };
    // A person may start to read while it loads.
    const isWanted = () => asked === place && !isBeingRead();
    if (!(await load(panel, () => PANELS[tab()].make({ run, at: point.seq }, context), isWanted))) {
      update.hidden = !isBeingRead() || drawn.at === at;
      return;
    }
    if (chosen !== point.seq) drawFacts(point);
    const found = panel.querySelector("[aria-current] mark") ?? panel.querySelector("[aria-current]");
    panel.scrollTop = PANELS[tab()].growsAtEnd ? panel.scrollHeight : 0;
    found?.scrollIntoView({ block: "center" });
    drawn = { place, at, top: panel.scrollTop, isTouched: false };
    update.hidden = true;
  }

  function drawTabs() {
    const hadFocus = tabs.contains(document.activeElement);
    const tabLink = ([name, { title }]) => h("a", { href: here({ tab: name }), "aria-current": name === tab() && "page" }, title);
    show(tabs, Object.entries(PANELS).map(tabLink));
    if (hadFocus) tabs.querySelector("[aria-current]").focus();
  }

  /** A person has chosen what to see, so it is drawn whatever they were reading. */
  function go(next) {
    if (next.q !== place.q) box.value = next.q ?? "";
    if (rows.length && (next.tab !== place.tab || next.q !== place.q)) clear(panel);
    place = { ...next };
    update.hidden = true;
    list.setMode(place.rows);
    drawTabs();
    if (!rows.length) return;
    const seq = place.at ?? (place.message ? 0 : rows.length);
    if (rows[seq - 1]) select((chosen = Number(seq)), true);
    clearTimeout(timer);
    timer = setTimeout(drawCheckpoint, SETTLE_MILLISECONDS);
  }

  function onsubmit(event) {
    event.preventDefault();
    location.hash = here({ tab: "search", q: box.value, message: null });
  }

  // What a person has unfolded or enlarged would be lost in a redraw.
  panel.addEventListener("click", (event) => {
    if (drawn && event.target.closest("summary, button, img")) drawn.isTouched = true;
  });
  poll(signal, refresh);
  const tabKeys = Object.keys(PANELS).map((name, index) => [index + 1, () => (location.hash = here({ tab: name }))]);
  const bar = h("div", { class: "row bar" }, tabs, h("form", { role: "search", onsubmit }, box));
  return {
    title: run,
    go,
    keys: { ...commands, ...Object.fromEntries(tabKeys), j: () => list.move(1), k: () => list.move(-1), l: () => choose(null), "/": () => box.focus() },
    element: h("div", { class: "run" }, h("aside", {}, title, sizes.element, list.elements), h("section", {}, outcome, holds.elements, waits, facts, bar, panel, update)),
  };
}
