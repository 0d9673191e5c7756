// The pieces that several views share.

import { meter } from "./charts.js";
import { h } from "./dom.js";
import { bytes, duration, parseSize } from "./format.js";

/** @param {string} title @param {Child} aside @param {Child[]} content */
export const card = (title, aside, ...content) =>
  h(
    "section",
    { class: "card", "aria-label": title },
    h("header", {}, h("h2", {}, title), quiet(aside)),
    content,
  );

/** @param {Child[]} content */
export const quiet = (...content) => h("span", { class: "quiet" }, content);

/** @param {string} text */
export const empty = (text) => h("p", { class: "empty" }, text);

/** @param {string} word @param {string} tone */
export const badge = (word, tone = word) => h("span", { class: "badge", "data-tone": tone }, word);

/** @param {string} tone @param {Child[]} content */
export const notice = (tone, ...content) => h("p", { class: "notice", "data-tone": tone }, content);

/** @param {string} name */
export const conversationLink = (name) => h("a", { href: `#/conversations/${name}` }, name);

/** @param {string} time */
export const ago = (time) =>
  h("time", { datetime: time, title: time }, `${duration(Date.now() - Date.parse(time))} ago`);

/** @param {Conversation} conversation */
export const countdown = ({ status }) =>
  status?.idleDeadline && `stops in ${duration(Date.parse(status.idleDeadline) - Date.now())}`;

/** @param {Metadata} metadata */
export const labelsOf = ({ labels = {} }) => Object.entries(labels).map((pair) => pair.join("="));

/** @param {Metadata} metadata */
export const chips = (metadata) => labelsOf(metadata).map((label) => h("span", { class: "chip" }, label));

/** @param {{message?: string, remedy?: string}} problem */
export const advice = ({ message, remedy }) => [message, remedy && h("code", { class: "remedy" }, remedy)];

/** @param {Condition[]} conditions */
export const problems = (conditions = []) =>
  conditions
    .filter((it) => it.status === "False")
    .map((it) => notice("Warning", h("strong", {}, it.reason), " ", advice(it)));

/** On a phone, each cell shows its column's name. @param {string[]} columns @param {Child[][]} rows @param {string} none */
export function table(columns, rows, none) {
  if (!rows.length) return empty(none);
  const head = columns.map((name) => h("th", { scope: "col" }, name));
  const body = rows.map((cells) =>
    h(
      "tr",
      {},
      cells.map((cell, at) => h("td", { "data-column": columns[at] }, cell)),
    ),
  );
  return h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body));
}

/** @param {Record<string, Child>} named */
export const facts = (named) =>
  h(
    "dl",
    {},
    Object.entries(named).map(([name, value]) => value && [h("dt", {}, name), h("dd", {}, value)]),
  );

/** @param {BerthEvent[]} events @param {(event: BerthEvent) => Child} [subject] */
export function eventList(events, subject) {
  const items = events.map((event) =>
    h(
      "li",
      {},
      badge(event.reason, event.type === "Warning" ? event.type : event.reason),
      h("span", {}, subject && [subject(event), quiet(" · ")], quiet(event.message)),
      ago(event.time),
    ),
  );
  return items.length ? h("ol", { class: "events" }, items) : empty("Nothing has happened yet.");
}

/** @param {number} used @param {number} limit @param {(amount: number) => string} say */
const gauge = (used, limit, say) =>
  h(
    "div",
    {},
    say(used),
    quiet(limit ? ` of ${say(limit)}` : " · no limit"),
    meter(limit ? used / limit : 0),
  );

/** Each container's use against its limits. @param {Usage[]} containers */
export function usageTable(containers) {
  const rows = containers.map(({ conversation, cpus, memory, pids, limits }) => [
    conversationLink(conversation),
    gauge(cpus, Number(limits.cpus), (amount) => amount.toFixed(2)),
    gauge(memory, limits.memory ? parseSize(limits.memory) : 0, bytes),
    gauge(pids, limits.pids ?? 0, String),
  ]);
  return table(["Conversation", "CPUs", "Memory", "Processes"], rows, "No container is up.");
}

/** @param {Access | undefined} access */
export function accessFacts(access) {
  if (!access) return empty("Access is recorded when a run starts.");
  const { network, limits, mounts } = access;
  const hosts =
    network?.mode === "Proxy" &&
    ` to ${[...(network.allow ?? ["every public host"]), ...network.allowPrivate].join(", ") || "no host"}`;
  return facts({
    "Runs in": access.runtime,
    User: `${access.user} (uid ${access.uid})`,
    Rootless: access.rootless ? "yes" : "no",
    "Host home": access.hostHome,
    Network: network ? [network.mode, hosts] : "unrestricted",
    Limits:
      Object.entries(limits)
        .map((pair) => pair.join(" "))
        .join(", ") || "none",
    Mounts: mounts.map(({ source, target, mode }) =>
      h(
        "p",
        {},
        h("code", {}, target),
        h("small", { class: "quiet" }, mode, source !== target && `, from ${source}`),
      ),
    ),
  });
}
