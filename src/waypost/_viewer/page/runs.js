// The list of runs.

import { badge, changes, dollars, get, h, link, note, number, poll, show, table, when } from "./dom.js";

const AT_ONCE = 200;

export function runsPage(_, signal) {
  let runs = [];
  let shown = AT_ONCE;
  const [list, where, changed] = [h("div"), note(), changes()];
  const filter = h("input", { type: "search", placeholder: "Filter by id, status or goal", "aria-label": "Filter runs", oninput: draw });
  const links = () => [...list.querySelectorAll("a")];

  function draw() {
    const words = filter.value.toLowerCase().split(/\s+/);
    const found = runs.filter((run) => words.every((word) => `${run.id} ${run.status} ${run.goal} ${run.needs ?? ""}`.toLowerCase().includes(word)));
    const focused = list.contains(document.activeElement) && document.activeElement.href;
    const rows = found.slice(0, shown).map((run) => [
      link(run.id),
      badge(run.status),
      run.needs?.map((need) => badge(need, "waiting")),
      number(run.turn),
      dollars(run.cost),
      h("span", { class: "nowrap" }, when(run.time)),
      [h("p", { class: "line", title: run.goal }, run.goal), run.failure && h("p", { class: "line failure", title: run.failure }, run.failure)],
    ]);
    show(
      list,
      rows.length > 0 && table(["Run", "Status", "Waits for you", "Turns", "Cost", "Changed", "Goal"], rows),
      !rows.length && note(runs.length ? "No run matches." : "This store has no runs yet. They appear here as they start."),
      found.length > shown && h("button", { onclick: () => draw((shown += AT_ONCE)) }, `Show more (${number(found.length - shown)} left)`),
    );
    links().find((a) => a.href === focused)?.focus({ preventScroll: true });
  }

  poll(signal, async () => {
    const answer = await get("runs");
    show(where, answer.store);
    if (changed((runs = answer.runs))) draw();
  });
  const move = (by) => links()[Math.max(0, links().indexOf(document.activeElement) + by)]?.focus();
  return {
    title: "Runs",
    element: h("div", { class: "page" }, h("div", { class: "row" }, h("h1", {}, "Runs"), filter), where, list),
    keys: { "/": () => filter.focus(), j: () => move(1), k: () => move(-1) },
  };
}
