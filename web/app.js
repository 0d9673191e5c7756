// The frame around the views: signing in, routing, and when to draw.

import { isSignedIn, takeToken } from "./api.js";
import { conversation, run } from "./detail.js";
import { h, keepingFocus, liveView, show, svg } from "./dom.js";
import { focusSearch, list } from "./list.js";
import { overview } from "./overview.js";
import { badge, card, notice, quiet } from "./parts.js";
import { settings } from "./settings.js";
import { changed, changes, follow, host, runtime, whileVisible } from "./state.js";

const TABS = { "": "Overview", conversations: "Conversations", settings: "Settings" };
/** Changes that come closer together than this are drawn as one. */
const BATCH = 100;

const logo = svg(
  "svg",
  { viewBox: "0 0 24 24", "aria-hidden": "true" },
  svg("path", { d: "M2 4h3v14h14V4h3v17H2zM8 7h8v8H8z" }),
);
const [nav, connection, away] = [h("nav"), h("div", { class: "connection" }), h("div", { role: "alert" })];
const [heading, main] = [h("h1", { tabindex: -1 }), h("main", { class: "stack" })];
let visit = new AbortController();
/** @type {View} */
let view;

const signIn = () =>
  liveView("Sign in", () =>
    card(
      "You need a link",
      "",
      h(
        "p",
        {},
        "Run this on the host, and open the link that it prints. A link works for 12 hours, or until the daemon stops.",
      ),
      h("code", { class: "remedy" }, "berth dashboard"),
    ),
  );

/** @param {string} section @param {string | undefined} name @param {AbortSignal} until */
function viewOf(section, name, until) {
  if (!isSignedIn()) return signIn();
  if (section === "conversations") return name ? conversation(name, until) : list();
  if (section === "runs" && name) return run(name, until);
  return section === "settings" ? settings() : overview();
}

function route() {
  const [, section = "", name] = location.hash.match(/^#\/(\w+)(?:\/([a-z0-9-]+))?$/) ?? [];
  visit.abort();
  visit = new AbortController();
  view = viewOf(section, name, visit.signal);
  document.title = `${view.title} · Berth`;
  show(heading, view.title);
  const tabs = Object.entries(TABS).map(([path, label]) =>
    h("a", { href: `#/${path}`, "aria-current": path === section && "page" }, label),
  );
  show(nav, isSignedIn() && tabs);
  main.replaceChildren(heading, away, view.element);
  draw();
}

function draw() {
  const engine = runtime()?.status?.engine;
  show(
    connection,
    engine && quiet(`${engine.name} ${engine.version}`, engine.rootless && ", rootless"),
    host.isAway ? badge("Away", "Warning") : host.samples.length > 0 && badge("Live", "Ready"),
  );
  show(
    away,
    host.isAway &&
      notice(
        "Warning",
        "The daemon does not answer, so this is out of date. If it has restarted, get a new link with ",
        h("code", {}, "berth dashboard"),
        ".",
      ),
  );
  keepingFocus(view.draw);
}

/** @param {string} hash */
function go(hash) {
  if (location.hash === hash) return;
  history.pushState(null, "", hash);
  route();
}

let isDrawDue = false;
changes.addEventListener("change", () => {
  if (isDrawDue) return;
  isDrawDue = true;
  setTimeout(() => {
    isDrawDue = false;
    if (!document.hidden) draw();
  }, BATCH);
});

addEventListener("hashchange", () => {
  if (takeToken()) return location.reload();
  route();
  heading.focus();
});

addEventListener("keydown", (event) => {
  if (
    event.key !== "/" ||
    event.ctrlKey ||
    event.metaKey ||
    document.activeElement?.matches("input, textarea, select")
  )
    return;
  event.preventDefault();
  go("#/conversations");
  focusSearch();
});

takeToken();
document.body.append(
  h("header", { class: "top" }, h("span", { class: "brand" }, logo, "Berth"), nav, connection),
  main,
);
route();
if (isSignedIn()) {
  whileVisible(follow);
  // Countdowns move without any news from the daemon.
  setInterval(changed, 1000);
}
