// The dialogs that fork, compare, rewind, restore, revert and apply.

import { fileChanges } from "./changes.js";
import { dialog, h, href, load, note, post, show } from "./dom.js";

const listing = (title, lines) => lines.length > 0 && [note(title), h("pre", { tabindex: 0 }, lines.join("\n"))];
const withReasons = (byPath) => byPath.map(([path, why]) => `${path}: ${why}`);

export function fork(run, at) {
  const content = [
    note("A new run starts from this checkpoint's messages, state and files. It gets a folder of its own when you resume it."),
    h("label", {}, "Id of the new run ", h("input", { name: "id", placeholder: "made up if empty", autocomplete: "off" })),
  ];
  dialog(`Fork ${run}@${at}`, content, "Fork", async ({ id }) => {
    location.hash = href({ run: (await post("fork", { run, at, id })).run });
  });
}

export function compare(name, relatives) {
  const content = [
    h("label", {}, "With ", h("input", { name: "other", list: "relatives", value: relatives[0], placeholder: "RUN or RUN@SEQ", required: true })),
    h("datalist", { id: "relatives" }, relatives.map((value) => h("option", { value }))),
  ];
  dialog(`Compare ${name}`, content, "Compare", async ({ other }) => {
    location.hash = href({ compare: name, with: other.trim() });
  });
}

/**
 * A dialog that can be confirmed only while a preview of what `field` says is on show, and is tied to that preview.
 * `preview()` fetches one, or gives null if the field is empty. `confirm(found, form)` carries it out.
 * `describe(found, redraw)` gives its nodes.
 */
function previewed({ title, verb, intro, label, field, footer, preview, describe, isPossible = () => true, confirm }) {
  const shown = h("div", { class: "preview" });
  let found = null;
  const content = [note(intro), field && h("label", {}, label, field), shown, footer];
  const box = dialog(title, content, verb, async (form) => {
    try {
      await confirm(found, form);
    } catch (error) {
      draw(); // the next try is tied to what there is to see now
      throw error;
    }
  });

  function forget() {
    shown.latestLoad = null;
    box.setReady(false);
    show(shown, h("button", { type: "button", onclick: draw }, "Preview"));
  }

  async function draw() {
    let answer = null;
    box.setReady(false);
    show(shown, note("Loading…"));
    const isLatest = await load(shown, async () => {
      answer = await preview();
      return answer && describe(answer, draw);
    });
    if (!isLatest) return;
    found = answer;
    if (answer) box.setReady(isPossible(answer));
    else if (!shown.hasChildNodes()) forget();
  }

  field?.addEventListener("input", forget);
  field?.addEventListener("change", draw);
  draw();
}

/** `done(words, undo)` gets what has happened, and the command and the dialog that take it back. */
export function rewind(run, to, workspace, done) {
  const choices = { "": "messages, state and files", files: "only the files", conversation: "only the conversation" };
  const scope = h("select", {}, Object.entries(choices).map(([value, words]) => h("option", { value }, words)));
  function describe(found) {
    const paths = found.files.map((file) => `${file.change} ${file.path}`);
    if (found.more_files) paths.push(`and ${found.more_files} more`);
    if (found.git_files) paths.push(`and ${found.git_files} paths under .git`);
    return [
      listing(`These change in ${workspace ?? "its folder"}:`, paths) || note("No file changes."),
      listing("These git refs move:", found.refs),
      listing("No checkpoint holds the changes to:", found.unsaved),
      listing("This also takes back:", found.others),
      listing("These outside effects stay:", found.effects),
    ];
  }
  async function confirm({ seen }, { force }) {
    const { undo, warnings } = await post("rewind", { run, to, only: scope.value || null, force: Boolean(force), seen });
    const back = { command: `waypost rewind ${run}@${undo}`, open: () => rewind(run, undo, workspace, done) };
    await done([`Rewound to ${run}@${to}.`, ...warnings].join(" "), back);
  }
  previewed({
    title: `Rewind to ${run}@${to}`,
    verb: "Rewind",
    intro: "Outside effects are not undone. The rewind is itself a checkpoint, so it can be rewound.",
    label: "Take back ",
    field: scope,
    footer: h("label", {}, h("input", { type: "checkbox", name: "force" }), " Force: first checkpoint any unsaved changes in the folder"),
    preview: () => post("preview", { run, to, only: scope.value || null }),
    describe,
    confirm,
  });
}

/** A restore, a revert or an apply. `request()` gives its arguments, or null while there are none. */
function editFolder(name, request, past, done, parts) {
  let keep = []; // as the command's --keep
  parts.field?.addEventListener("input", () => (keep = []));
  const withKeep = () => (keep.length ? { ...request(), keep } : request());
  function keepButton(found, redraw) {
    function onclick() {
      keep = [...keep, ...found.conflicts.map(([path]) => path)];
      redraw();
    }
    return name !== "restore" && h("button", { type: "button", onclick }, "Keep these as they are");
  }
  const describe = (found, redraw) => [
    found.warnings.map((warning) => h("p", { class: "warning" }, warning)),
    found.conflicts.length > 0 && h("div", { class: "problem", role: "alert" }, listing("It cannot be done, because these conflict:", withReasons(found.conflicts))),
    found.conflicts.length > 0 && keepButton(found, redraw),
    !found.conflicts.length && [note(`In ${found.folder}:`), fileChanges(found)],
    listing("These are left alone:", withReasons(found.skipped)),
  ];
  async function confirm({ seen, digest }) {
    const edit = await post(name, { ...withKeep(), seen, digest });
    const [run, at] = edit.checkpoint?.split("@") ?? [];
    const back = run && { command: `waypost revert ${edit.checkpoint}`, open: () => revert(run, at, done) };
    const skipped = edit.skipped.length ? ` Left alone: ${withReasons(edit.skipped).join("; ")}.` : "";
    await done(run ? `${past} in ${edit.folder}.${skipped}` : `There was nothing to change in ${edit.folder}.`, back);
  }
  const isPossible = (found) => !found.conflicts.length && found.files.length + found.hidden > 0;
  previewed({ ...parts, preview: async () => request() && post(name, { ...withKeep(), dry_run: true }), describe, isPossible, confirm });
}

export function restore(run, at, paths, done) {
  const field = h("textarea", { rows: 2, placeholder: "One to a line, from the workspace's root. A dot is all of them" }, paths.join("\n"));
  const asGiven = field.value;
  function request() {
    const wanted = field.value === asGiven ? paths : field.value.split("\n").filter(Boolean); // a name may have a line break
    return wanted.length ? { run, at, paths: wanted } : null;
  }
  const intro = "These go back as they were at that checkpoint, and the model is told. What is overwritten is checkpointed first.";
  editFolder("restore", request, `Restored from ${run}@${at}`, done, { title: `Restore from ${run}@${at}`, verb: "Restore", intro, label: "Files or folders ", field });
}

/** `at` is `turn:N` or a SEQ. */
export function revert(run, at, done) {
  const intro = "Its changes to files are taken back, later ones stay, and the model is told. Outside effects are not undone.";
  editFolder("revert", () => ({ run, at: String(at) }), `Reverted ${run}@${at}`, done, { title: `Revert ${run}@${at}`, verb: "Revert", intro });
}

export function apply(run, folder, done) {
  const field = h("input", { value: folder, placeholder: "A path on the viewer's machine", autocomplete: "off" });
  const request = () => (field.value ? { run, to: field.value } : null);
  const intro = "This run's changes are merged into a folder; for a fork, those since it parted. What is overwritten is checkpointed first.";
  editFolder("apply", request, `Applied ${run}`, done, { title: `Apply ${run}`, verb: "Apply", intro, label: "To the folder ", field });
}
