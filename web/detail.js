// One conversation, and one run.

import { explain, Mirror, stream } from "./api.js";
import { h, liveView } from "./dom.js";
import { bytes, duration } from "./format.js";
import {
  accessFacts,
  advice,
  ago,
  badge,
  card,
  chips,
  conversationLink,
  countdown,
  empty,
  eventList,
  facts,
  notice,
  problems,
  quiet,
  table,
  usageTable,
} from "./parts.js";
import { changed, conversations, events, host, phaseOf, whileVisible } from "./state.js";

const RECENT = 25;
/** How much of the end of a run's output is shown. */
const TAIL = 128 << 10;

/** Newest first. @param {string} selector @param {AbortSignal} until */
function followRuns(selector, until) {
  /** @type {Mirror<Run>} */
  const runs = new Mirror(
    `runs?fieldSelector=${selector}`,
    changed,
    (a, b) => Date.parse(b.metadata.creationTimestamp) - Date.parse(a.metadata.creationTimestamp),
  );
  whileVisible((signal) => runs.follow(signal), until);
  return runs;
}

/** @param {Run} run */
const outcome = ({ status: { phase, exitCode } }) =>
  badge(phase === "Exited" ? `Exited ${exitCode}` : phase, exitCode ? "Warning" : phase);

/** @param {Run} run */
const took = ({ status: { startedAt, finishedAt } }) =>
  startedAt && duration((finishedAt ? Date.parse(finishedAt) : Date.now()) - Date.parse(startedAt));

/** @param {Run} run */
const command = (run) => h("code", {}, run.spec.command.join(" "));

/** @param {Run} run */
const runRow = (run) => [
  h("a", { href: `#/runs/${run.metadata.name}` }, run.metadata.name),
  outcome(run),
  h("div", { class: "clamped" }, command(run)),
  ago(run.metadata.creationTimestamp),
  took(run),
];

/** @param {unknown[]} all */
const recent = (all) => all.length > RECENT && `the last ${RECENT} of ${all.length}`;

/** @param {string} name @param {AbortSignal} until */
export function conversation(name, until) {
  const runs = followRuns(`spec.conversation=${name}`, until);
  return liveView(name, () => {
    const it = conversations.items.get(name);
    if (!it) return empty(conversations.isLoaded ? "There is no such conversation." : "Loading…");
    const { platform, id = name, profile, state = "OnDemand", workspace } = it.spec;
    const own = events.sorted.filter((event) => event.object === `conversation/${name}`);
    const containers = host.samples.at(-1)?.containers.filter((usage) => usage.conversation === name) ?? [];
    const about = facts({
      Phase: [badge(phaseOf(it)), " ", quiet(countdown(it))],
      Platform: platform,
      Id: h("code", {}, id),
      State: state,
      Profile: profile,
      Workspace: workspace,
      Manager: it.metadata.manager,
      Labels: it.metadata.labels && chips(it.metadata),
    });
    const access = runs.sorted.find((run) => run.status.access)?.status.access;
    return [
      problems(it.status?.conditions),
      h(
        "div",
        { class: "row" },
        card("About", "", about),
        card("Access", "of the last run", accessFacts(access)),
      ),
      card("Containers", "use against limits", usageTable(containers)),
      card(
        "Runs",
        recent(runs.sorted),
        table(
          ["Run", "Outcome", "Command", "Asked", "Took"],
          runs.sorted.slice(0, RECENT).map(runRow),
          "No run is kept.",
        ),
      ),
      card("Events", recent(own), eventList(own.slice(0, RECENT))),
    ];
  });
}

/** Follows the end of a run's log. @param {Run} run @param {{text: string, error: string}} log @param {AbortSignal} signal */
async function tail({ metadata, status: { outputBytes = 0 } }, log, signal) {
  const from = outputBytes > TAIL ? `&offset=${outputBytes - TAIL}` : "";
  Object.assign(log, { text: "", error: "" });
  try {
    for await (const text of stream(`runs/${metadata.name}/logs?follow=true${from}`, signal)) {
      log.text = (log.text + text).slice(-TAIL);
      changed();
    }
  } catch (error) {
    if (!signal.aborted) log.error = explain(error);
  }
}

/** @param {string} name @param {AbortSignal} until */
export function run(name, until) {
  const runs = followRuns(`metadata.name=${name}`, until);
  const log = { text: "", error: "" };
  let isTailed = false;
  return liveView(name, () => {
    const it = runs.items.get(name);
    if (!it) return empty(runs.isLoaded ? "There is no such run." : "Loading…");
    const { spec, status } = it;
    if (spec.detached && !isTailed) {
      isTailed = true;
      whileVisible((signal) => tail(it, log, signal), until);
    }
    const about = facts({
      Outcome: outcome(it),
      Conversation: conversationLink(spec.conversation),
      Command: command(it),
      Owner: spec.owner,
      Sender: spec.sender,
      Asked: ago(it.metadata.creationTimestamp),
      Took: took(it),
    });
    const none = spec.detached ? "No output." : "Only a detached run's output is kept.";
    return [
      status.message && notice("Warning", advice(status)),
      h("div", { class: "row" }, card("About", "", about), card("Access", "", accessFacts(status.access))),
      card(
        "Output",
        `up to the last ${bytes(TAIL)}`,
        log.text ? h("pre", { tabindex: 0 }, log.text) : empty(none),
        log.error && notice("Warning", log.error),
      ),
    ];
  });
}
