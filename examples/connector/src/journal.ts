// What the connector has to remember across its own restart.

import { existsSync, readFileSync, renameSync, writeFileSync } from "node:fs";
import type { Message } from "./chat.js";

/** A message whose reply is not finished. */
export type Turn = {
  message: Message;
  /** Part of the idempotency key: a run that never started is tried again under the next number. */
  attempt: number;
  run?: string;
  /** How many bytes of the run's output have been dealt with. */
  offset: number;
  /** The bytes of a character whose rest is still to come. */
  partial: number[];
  stopped?: boolean;
};

/** The agent's history for one thread. */
export type Session = { id: string; begun: boolean };

export class Journal {
  readonly turns: Map<string, Turn>;
  readonly sessions: Map<string, Session>;

  constructor(private readonly path: string) {
    const saved = existsSync(path) ? JSON.parse(readFileSync(path, "utf8")) : {};
    this.turns = new Map(saved.turns);
    this.sessions = new Map(saved.sessions);
  }

  /** Replaces the file in one step, so a crash leaves the old state or the new. */
  save(): void {
    const state = JSON.stringify({ turns: [...this.turns], sessions: [...this.sessions] });
    writeFileSync(`${this.path}.new`, state, { mode: 0o600 });
    renameSync(`${this.path}.new`, this.path);
  }
}
