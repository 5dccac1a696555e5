// The calls that wait for a person, and the waits that need nobody.

import { badge, deadline, dismissible, get, h, link, note, once, PAUSE_MILLISECONDS, post, problem, show } from "./dom.js";

const APPROVE = { field: "A reason, if you deny it", verdicts: { approve: "Approve", deny: "Deny" } };
const HOLDS = {
  in_doubt: {
    help: "Check whether it took effect. If not, run it again, or have the model told that it did not happen.",
    field: "Its result, or why it failed",
    verdicts: { done: "It happened", retry: "Run it again", failed: "It did not happen" },
  },
  repeat: {
    help: "This call has not run. The tool was called before a rewind or in a fork, so running it may do the same thing twice.",
    field: "The earlier result, or why not",
    verdicts: { done: "Already done", retry: "Run it", deny: "Do not run it" },
  },
  needs_approval: APPROVE,
  stale: { ...APPROVE, help: "Something that the run relies on has changed. Approve to go on as things are now." },
  question: { field: "Your answer", verdicts: { answer: "Answer" } },
};

const inChild = (call) => call.child && note("In the child ", link(call.child));

const earlierCall = (effect) =>
  h("div", { class: "call" }, "Earlier, at ", link(effect.at), " ", badge(effect.status), h("pre", {}, effect.args), effect.result && h("pre", {}, `→ ${effect.result}`));

function card(hold, decide) {
  const { help, field, verdicts } = HOLDS[hold.status] ?? { help: `Next: ${hold.next_step}` };
  const text = h("textarea", { rows: 1, placeholder: field, "aria-label": field });
  const button = ([verdict, label]) => h("button", { onclick: once(() => decide(hold, verdict, text.value)) }, label);
  return h(
    "section",
    { class: "hold", "aria-label": `${hold.tool} waits for you` },
    h("p", {}, badge(hold.status.replace("_", " "), "waiting"), " ", h("b", {}, hold.tool), ": ", hold.reason),
    inChild(hold),
    hold.status !== "question" && hold.args && h("pre", { tabindex: 0 }, hold.args),
    help && note(help),
    hold.earlier.map(earlierCall),
    hold.wake_at && note("It is denied unless it is approved by ", deadline(hold.wake_at), "."),
    hold.is_decided
      ? note("It has been decided. The run is running, and takes that in at its next safe point.")
      : verdicts && h("div", { class: "row" }, text, Object.entries(verdicts).map(button)),
  );
}

export const waitCard = (wait) =>
  h(
    "section",
    { class: "hold wait", "aria-label": `Waits for a ${wait.status}` },
    h("p", {}, badge(wait.status, "sleeping"), " ", h("b", {}, wait.tool), ": ", wait.reason),
    inChild(wait),
    note("It needs nobody. ", wait.wake_at && [wait.status === "timer" ? "It is due at " : "It times out at ", deadline(wait.wake_at), "."]),
    wait.status === "signal" && note("To send the signal: ", h("code", {}, wait.next_step)),
  );

/** A verdict is refused if the run has moved on since the person last looked, even if the cards have kept up. */
export function holdList(run, onRecorded) {
  const cards = new Map(); // by the hold as JSON, so that a card and what is typed in it stay while the hold does
  const list = h("div", { class: "holds" });
  const message = h("div");
  let seen = null; // the SEQ at which a card was first on show, since the person last acted here
  let drawn = 0;
  let isDeciding = false;
  let timer = 0;

  function disable(isDisabled) {
    clearTimeout(timer);
    for (const button of list.querySelectorAll("button")) button.disabled = isDisabled;
  }

  /** A click that was meant for one card must not land on the card that takes its place. */
  function pause() {
    disable(true);
    timer = setTimeout(() => disable(false), PAUSE_MILLISECONDS);
  }

  /** Returns the cards that have gone. */
  function draw({ holds, seq }) {
    const wanted = new Map(holds.map((hold) => [JSON.stringify(hold), hold]));
    const gone = [...cards].filter(([key]) => !wanted.has(key));
    const added = [...wanted].filter(([key]) => !cards.has(key));
    for (const [key, { element }] of gone) {
      element.remove();
      cards.delete(key);
    }
    for (const [key, hold] of added) cards.set(key, { hold, element: list.appendChild(card(hold, decide)) });
    if (gone.length || added.length) pause();
    if (holds.length) seen ??= seq;
    drawn = seq;
    return gone.map(([, each]) => each);
  }

  async function decide(hold, verdict, text) {
    isDeciding = true;
    disable(true);
    show(message);
    const refusal = await post("decide", { run, call: hold.id, verdict, text, seen }).then(() => null, (error) => error);
    const now = await get("standing", { run }).catch(() => null);
    if (now && (!refusal || refusal.hasMoved)) seen = null;
    if (now) draw(now);
    isDeciding = false;
    pause();
    if (refusal) show(message, dismissible(problem(refusal)));
    else await onRecorded();
  }

  return {
    elements: [list, message],
    /** The person has moved the run on themselves. */
    lookAgain() {
      seen = cards.size ? drawn : null;
      show(message);
    },
    /** False if it is to be called again. While a verdict is being recorded, the run may seem to wait for nobody. */
    update(standing) {
      if (isDeciding || standing.seq < drawn) return false;
      const [gone] = draw(standing);
      if (gone && !gone.hold.is_decided && !message.hasChildNodes()) {
        const typed = gone.element.querySelector("textarea")?.value;
        const said = note(`The hold on ${gone.hold.tool} has ended or changed since it appeared here.`, typed && ` You had typed: ${typed}`);
        show(message, dismissible(said));
      }
      return true;
    },
  };
}
