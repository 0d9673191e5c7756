// The searchable list of conversations. Only one page of it is ever in the document.

import { h, show } from "./dom.js";
import { counted } from "./format.js";
import { badge, chips, conversationLink, countdown, labelsOf, quiet, table } from "./parts.js";
import { conversations, PHASES, phaseOf } from "./state.js";

const PAGE = 50;

/** @param {Conversation} conversation @param {string[]} words */
function matches({ metadata, spec }, words) {
  const text = [metadata.name, spec.platform, spec.id, spec.profile, ...labelsOf(metadata)]
    .join(" ")
    .toLowerCase();
  return words.every((word) => text.includes(word));
}

/** @param {Conversation} it */
const row = (it) => [
  conversationLink(it.metadata.name),
  [badge(phaseOf(it)), " ", quiet(countdown(it))],
  it.spec.platform,
  it.spec.id && h("code", {}, it.spec.id),
  chips(it.metadata),
];

// The controls outlive a visit, so that coming back from a conversation finds the list as it was left.
const search = h("input", {
  type: "search",
  "aria-label": "Search",
  placeholder: "Search name, id or label",
  "aria-keyshortcuts": "/",
});
const phase = h(
  "select",
  { "aria-label": "Phase" },
  h("option", { value: "" }, "Any phase"),
  PHASES.map((name) => h("option", {}, name)),
);
const [previous, next] = ["Previous", "Next"].map((name) => h("button", { type: "button" }, name));
const [results, summary] = [h("div", { class: "card" }), h("output", { class: "quiet" })];
let page = 0;

function draw() {
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  const found = conversations.sorted.filter(
    (it) => (!phase.value || phaseOf(it) === phase.value) && (!words.length || matches(it, words)),
  );
  const pages = Math.max(1, Math.ceil(found.length / PAGE));
  page = Math.max(0, Math.min(page, pages - 1));
  const rows = found.slice(page * PAGE, (page + 1) * PAGE).map(row);
  show(
    results,
    table(
      ["Name", "Phase", "Platform", "Id", "Labels"],
      rows,
      conversations.isLoaded ? "No conversation matches." : "Loading…",
    ),
  );
  show(summary, counted(found.length, "conversation"), pages > 1 && ` · page ${page + 1} of ${pages}`);
  // A button that is truly disabled would drop the keyboard's focus.
  previous.ariaDisabled = `${page === 0}`;
  next.ariaDisabled = `${page === pages - 1}`;
}

/** @param {number} wanted */
function turnTo(wanted) {
  page = wanted;
  draw();
}

search.oninput = phase.oninput = () => turnTo(0);
previous.onclick = () => turnTo(page - 1);
next.onclick = () => turnTo(page + 1);

export const focusSearch = () => search.focus();

/** @returns {View} */
export const list = () => ({
  title: "Conversations",
  element: h(
    "div",
    { class: "stack" },
    h("div", { class: "bar" }, search, phase),
    h("div", { class: "bar" }, summary, previous, next),
    results,
  ),
  draw,
});
