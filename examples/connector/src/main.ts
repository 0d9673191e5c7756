// Reads the settings from the environment, and joins the chat to Berth.

import { readFileSync } from "node:fs";
import { Berth } from "./berth.js";
import { Chat } from "./chat.js";
import { Connector } from "./connector.js";
import { Journal } from "./journal.js";

const CLAUDE = `
  if [ -n "$RESUME" ]; then how=--resume; else how=--session-id; fi
  { cat "\${BERTH_CONTEXT:-/dev/null}"; printf %s "$PROMPT"; } | claude --print $how "$SESSION"`;

const { env } = process;
if (!env.BERTH_URL || !env.BERTH_TOKEN) {
  console.error("Set BERTH_URL and BERTH_TOKEN, as docs/connectors.md describes.");
  process.exit(2);
}

const berth = new Berth(
  env.BERTH_URL,
  env.BERTH_TOKEN,
  env.BERTH_CA ? readFileSync(env.BERTH_CA) : undefined,
);
const journal = new Journal(env.STATE_FILE ?? "connector-state.json");
await new Connector(berth, new Chat(), journal, {
  platform: env.PLATFORM ?? "slack",
  agent: env.AGENT ?? CLAUDE,
  secrets: Object.fromEntries((env.AGENT_ENV?.split(",") ?? []).map((name) => [name, env[name]])),
  sudo: env.SUDO_THREADS === "1",
}).serve();
