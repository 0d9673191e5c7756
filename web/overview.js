// The host at a glance.

import { plot, timeline } from "./charts.js";
import { h, liveView } from "./dom.js";
import { bytes, counted } from "./format.js";
import {
  advice,
  badge,
  card,
  conversationLink,
  countdown,
  empty,
  eventList,
  notice,
  problems,
  quiet,
  usageTable,
} from "./parts.js";
import { conversations, events, host, phaseOf, runtime } from "./state.js";

const LANES = { Started: "Woken", Evicted: "Evicted", IdleStopped: "Idle stop", Outdated: "Outdated" };
/** The most of each that is drawn. */
const MOST = { slots: 48, waiters: 6, marks: 200, events: 6 };

/** @param {number} count */
const more = (count) => count > 0 && h("p", { class: "quiet" }, `and ${count} more`);

/** @param {Health} health */
function slots({ running, maxRunning, runs, containers }) {
  const up = conversations.sorted.filter(
    (it) =>
      ["Busy", "Starting", "Idle", "Stopping"].includes(phaseOf(it)) ||
      containers.some((container) => container.conversation === it.metadata.name),
  );
  const taken = up
    .slice(0, MOST.slots)
    .map((it) =>
      h(
        "li",
        { "data-tone": phaseOf(it) },
        conversationLink(it.metadata.name),
        h("small", {}, [phaseOf(it), countdown(it)].filter(Boolean).join(" · ")),
      ),
    );
  const free = Math.min(maxRunning - Math.max(running, up.length), MOST.slots - taken.length);
  return card(
    "Slots",
    `${running} of ${maxRunning} in use · ${counted(runs, "run")}`,
    h(
      "ul",
      { class: "slots" },
      taken,
      Array.from({ length: free }, () => h("li", { class: "free" }, "Free")),
    ),
    more(up.length - taken.length),
  );
}

/** @param {Health} health */
function queue({ queue, queued }) {
  const waiters = queue
    .slice(0, MOST.waiters)
    .map((it) => h("li", {}, conversationLink(it.conversation), quiet(" · ", it.name)));
  return card(
    "Queue",
    `${queued} waiting`,
    queued ? h("ol", { class: "queue" }, waiters) : empty("Nothing is waiting."),
    more(queued - waiters.length),
  );
}

/** @param {string} title @param {string} aside @param {string} figure @param {(sample: Health) => number} share */
const resource = (title, aside, figure, share) =>
  card(
    title,
    aside,
    h("p", { class: "figure" }, figure),
    plot(
      title,
      host.samples.map((sample) => ({ time: sample.time, share: share(sample) })),
    ),
  );

/** @param {Health} health */
const resources = ({ cpus, cpuBusy, memory, memoryUsed, disks }) => [
  resource("CPU", counted(cpus, "core"), `${Math.round(100 * cpuBusy)}%`, (it) => it.cpuBusy),
  resource("Memory", `of ${bytes(memory)}`, bytes(memoryUsed), (it) => it.memoryUsed / it.memory),
  disks.map(({ path, holds, free, size }) =>
    resource(
      "Disk",
      holds.join(", "),
      `${bytes(free)} free`,
      (it) => 1 - (it.disks.find((disk) => disk.path === path)?.free ?? free) / size,
    ),
  ),
];

/** @param {Health} health */
const lowDisks = ({ disks, minFreeDisk }) =>
  disks
    .filter((disk) => disk.free < minFreeDisk)
    .map(({ path }) =>
      notice(
        "Warning",
        advice({
          message: `${path} has less than ${bytes(minFreeDisk)} free.`,
          remedy: "berth storage usage",
        }),
      ),
    );

/** Beside the conversation's name, the container's adds nothing. @param {BerthEvent} event */
const briefly = (event) => ({ ...event, message: event.message.replace(/^(starting|stopping) \S+: /, "") });

function activity() {
  const shown = events.sorted.filter((event) => Object.hasOwn(LANES, event.reason)).slice(0, MOST.marks);
  return card(
    "Wakes and evictions",
    "",
    shown.length > 0 && timeline(LANES, shown),
    eventList(shown.slice(0, MOST.events).map(briefly), (event) =>
      conversationLink(event.object.split("/")[1]),
    ),
  );
}

/** @param {Health} health */
function images({ images }) {
  const items = Object.entries(images).map(
    ([
      reference,
      {
        conditions: [ready],
      },
    ]) =>
      h(
        "li",
        {},
        h("code", {}, reference),
        ready?.status === "True"
          ? badge("Ready")
          : ready && [badge(ready.reason, "Warning"), h("p", { class: "quiet" }, advice(ready))],
      ),
  );
  return card(
    "Images",
    "",
    items.length ? h("ul", { class: "images" }, items) : empty("No image is in use."),
  );
}

export const overview = () =>
  liveView("Overview", () => {
    const health = host.samples.at(-1);
    if (!health) return empty("Loading…");
    return [
      problems(runtime()?.status?.conditions),
      lowDisks(health),
      h("div", { class: "split" }, slots(health), queue(health)),
      h("div", { class: "row" }, resources(health)),
      h("div", { class: "split" }, activity(), images(health)),
      card("Containers", "use against limits", usageTable(health.containers)),
    ];
  });
