// Changed files, each with its patch.

import { badge, folded, h, note, number, onward, pre } from "./dom.js";

const OPEN_AT_FIRST = 5;

function patch(text) {
  const lines = text.trimEnd().split("\n");
  const start = lines.findIndex((line) => line.startsWith("@@"));
  const kinds = { "+": "added", "-": "removed", "@": "muted" };
  return h("pre", { class: "patch" }, lines.slice(start < 0 ? 1 : start).map((line) => h("span", { class: kinds[line[0]] }, line)));
}

/** `more(skip)` fetches a later page. `control(file)` gives something to stand above that file's patch. */
export function fileChanges(diff, { more, control } = {}) {
  if (diff.dropped) return note("One of these checkpoints has been pruned, so its files are gone.");
  function file(change, index, skip) {
    const [added, removed] = change.lines;
    const summary = [badge(change.change), " ", change.path, added + removed > 0 && h("span", { class: "muted" }, ` +${added} −${removed}`)];
    return folded(summary, () => [control?.(change), patch(change.patch)], { open: skip + index < OPEN_AT_FIRST });
  }
  const draw = (page, skip) => page.files.map((change, index) => file(change, index, skip));
  return [
    more ? onward(diff, more, draw, (page) => page.more_files) : [draw(diff, 0), diff.more_files > 0 && note(`${number(diff.more_files)} more change too.`)],
    !diff.files.length && note("No file differs."),
    diff.hidden > 0 && note(`${number(diff.hidden)} more, under .git or ignored by git, differ too.`),
    diff.git_files > 0 && note(`${number(diff.git_files)} paths under .git differ too.`),
    diff.refs.length > 0 && [note("These git refs moved:"), pre(diff.refs.join("\n"))],
  ];
}
