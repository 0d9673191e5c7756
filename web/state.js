// What the page knows of the daemon.

import { get, Mirror, sleep } from "./api.js";

const POLL = 3000;
const REQUEST_TIMEOUT = 10_000;
/** How far back the plots go. */
const PLOTTED = 5 * 60_000;
/** From the most to the least in need of a look. */
export const PHASES = ["Blocked", "Busy", "Starting", "Waiting", "Idle", "Stopping", "Stopped"];

export const changes = new EventTarget();
export const changed = () => void changes.dispatchEvent(new Event("change"));

/** @param {Conversation} conversation */
export const phaseOf = (conversation) => conversation.status?.phase ?? "Stopped";

/** @param {Conversation} conversation */
const rank = (conversation) => PHASES.indexOf(phaseOf(conversation));

/** @type {Mirror<Conversation>} */
export const conversations = new Mirror(
  "conversations",
  changed,
  (a, b) => rank(a) - rank(b) || (a.metadata.name < b.metadata.name ? -1 : 1),
);
/** @type {Mirror<BerthEvent>} */
export const events = new Mirror("events", changed, (a, b) => Date.parse(b.time) - Date.parse(a.time));
/** @type {Mirror<Runtime>} */
const runtimes = new Mirror("runtimes", changed);

export const runtime = () => runtimes.items.get("default");

export const host = {
  /** Oldest first. @type {(Health & {time: number})[]} */
  samples: [],
  isAway: false,
};

/** Keeps all of the above current. @param {AbortSignal} signal */
export async function follow(signal) {
  for (const mirror of [conversations, events, runtimes]) mirror.follow(signal);
  while (!signal.aborted) {
    try {
      const health = await get("health", AbortSignal.timeout(REQUEST_TIMEOUT));
      const time = Date.now();
      host.samples = [...host.samples.filter((it) => it.time > time - PLOTTED), { ...health, time }];
      host.isAway = false;
    } catch {
      host.isAway = true;
    }
    changed();
    await sleep(POLL);
  }
}

/**
 * Runs `work` whenever the tab shows, so that a hidden one leaves the browser's connections to the others.
 * @param {(signal: AbortSignal) => void} work @param {AbortSignal} [until]
 */
export function whileVisible(work, until) {
  let shown = new AbortController();
  const restart = () => {
    shown.abort();
    shown = new AbortController();
    if (!document.hidden && !until?.aborted) work(shown.signal);
  };
  document.addEventListener("visibilitychange", restart, { signal: until });
  until?.addEventListener("abort", restart);
  restart();
}
