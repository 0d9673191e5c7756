// Takes each chat message to a streamed reply.

import { isUtf8 } from "node:buffer";
import { randomUUID } from "node:crypto";
import { type Berth, Refusal, type RunStatus, type Thread } from "./berth.js";
import { type Chat, type Incoming, type Message, type Reply, threadOf } from "./chat.js";
import type { Journal, Turn } from "./journal.js";

export type Settings = {
  platform: string;
  /** A shell command. It finds the message in $PROMPT, and writes the reply to stdout. */
  agent: string;
  /** Variables for the agent. Berth stores none of them. */
  secrets: Record<string, string | undefined>;
  /** Whether to use the thread routes, which need a Slack Connector with `speaksForAdmins`. */
  sudo: boolean;
};

export class Connector {
  /** The lease that keeps each channel warm. */
  private readonly leases = new Map<string, string>();
  private readonly lanes = new Map<string, Promise<void>>();

  constructor(
    private readonly berth: Berth,
    private readonly chat: Chat,
    private readonly journal: Journal,
    private readonly settings: Settings,
  ) {}

  async serve(): Promise<void> {
    for (const turn of this.journal.turns.values()) this.enqueue(turn);
    for await (const event of this.chat.events()) this.handle(event).catch(console.error);
  }

  private async handle(event: Incoming): Promise<void> {
    if (event.type === "typing")
      return this.inOrder(event.channel, () => this.warm(event.channel, event.user));
    if (event.type === "stop") return this.stop(event.id);
    if (/^\/sudo\b/.test(event.text)) return this.chat.reply(event, await this.sudo(event).catch(failure));
    // Chat services deliver a message again when in doubt.
    if (this.journal.turns.has(event.id)) return;
    const turn = { message: event, attempt: 1, offset: 0, partial: [] };
    this.journal.turns.set(event.id, turn);
    this.journal.save();
    this.enqueue(turn);
  }

  /** Runs tasks that share a lane one after another. */
  private inOrder(lane: string, task: () => Promise<void>): void {
    const last = (this.lanes.get(lane) ?? Promise.resolve()).then(task).catch(console.error);
    this.lanes.set(lane, last);
    last.then(() => this.lanes.get(lane) === last && this.lanes.delete(lane));
  }

  private async ensure(channel: string): Promise<string> {
    const identity = { platform: this.settings.platform, id: channel };
    return (await this.berth.call("POST", "ensure", identity)).metadata.name;
  }

  private sender(user: string): string {
    return `${this.settings.platform}:${user}`;
  }

  /** Starts the container while the user types. If no message follows, the lease expires. */
  private async warm(channel: string, user: string): Promise<void> {
    const held = this.leases.get(channel);
    if (held && (await this.berth.call("POST", `leases/${held}/renew`).catch(() => false))) return;
    const conversation = await this.ensure(channel);
    const spec = { conversation, holder: "typing", ttl: "2m", sender: this.sender(user) };
    this.leases.set(channel, (await this.berth.call("POST", "leases", { spec })).metadata.name);
  }

  private async release(channel: string): Promise<void> {
    const held = this.leases.get(channel);
    this.leases.delete(channel);
    // It may have expired.
    if (held) await this.berth.call("DELETE", `leases/${held}`).catch(() => {});
  }

  /** A thread's turns share the agent's history, so they go one at a time. */
  private enqueue(turn: Turn): void {
    this.inOrder(threadOf(turn.message), async () => {
      this.chat.reply(turn.message, await this.answer(turn).catch(failure));
      this.journal.turns.delete(turn.message.id);
      this.journal.save();
    });
  }

  private async answer(turn: Turn): Promise<Reply> {
    if (turn.stopped && !turn.run) return { type: "stopped" };
    turn.run ??= await this.start(turn);
    this.journal.save();
    // The run holds a lease of its own.
    this.inOrder(turn.message.channel, () => this.release(turn.message.channel));
    if (turn.stopped) await this.stop(turn.message.id);

    const { phase, reason, message, exitCode } = await this.stream(turn, turn.run);
    if (phase === "Refused" && reason === "Restarted") {
      // The daemon restarted while the run was queued, so it never started.
      turn.attempt += 1;
      turn.run = undefined;
      return this.answer(turn);
    }
    if (phase === "Exited") return { type: "done", exitCode };
    return turn.stopped ? { type: "stopped" } : { type: "failed", reason: reason ?? phase, message };
  }

  /** Safe to repeat: the same key gives the same run. */
  private async start({ message, attempt }: Turn): Promise<string> {
    const { agent, secrets, sudo } = this.settings;
    const conversation = await this.ensure(message.channel);
    const isFresh = sudo && (await this.thread(conversation, message)).status.history === "Fresh";
    const known = isFresh ? undefined : this.journal.sessions.get(threadOf(message));
    const session = known ?? { id: randomUUID(), begun: false };
    this.journal.sessions.set(threadOf(message), session);
    this.journal.save();

    const run = await this.berth.call("POST", `conversations/${conversation}/${sudo ? "thread/" : ""}runs`, {
      command: ["sh", "-c", agent],
      env: { ...secrets, PROMPT: message.text, SESSION: session.id, RESUME: session.begun ? "1" : "" },
      sender: this.sender(message.user),
      thread: message.thread,
      idempotencyKey: `${message.id}/${attempt}`,
      sessions: sudo ? { claude: session.id } : undefined,
      context: isFresh ? this.chat.visible(message) : undefined,
    });
    return run.metadata.name;
  }

  /** Passes the run's output on, and gives its last status. */
  private async stream(turn: Turn, run: string): Promise<RunStatus> {
    for await (const event of this.berth.follow(run, turn.offset)) {
      if ("data" in event) {
        if (event.type === "stdout") this.say(turn, event.data);
        else process.stderr.write(event.data);
        turn.offset = event.offset;
      } else {
        const { queuePosition: position, startedAt } = event.run.status;
        const session = this.journal.sessions.get(threadOf(turn.message));
        if (session && startedAt) session.begun = true;
        if (event.type === "end") return event.run.status;
        if (position) this.chat.reply(turn.message, { type: "queued", position });
      }
      this.journal.save();
    }
    throw new Error(`run/${run} gave no last status`);
  }

  /** Output is cut anywhere, so up to three bytes wait for the rest of their character. */
  private say(turn: Turn, data: Buffer): void {
    const bytes = Buffer.concat([Buffer.from(turn.partial), data]);
    const end =
      bytes.length - ([0, 1, 2, 3].find((cut) => isUtf8(bytes.subarray(0, bytes.length - cut))) ?? 0);
    turn.partial = [...bytes.subarray(end)];
    if (end > 0) this.chat.reply(turn.message, { type: "text", text: bytes.toString("utf8", 0, end) });
  }

  /** The Stop button. A kill cancels a queued run, and ends all processes of a running one. */
  private async stop(id: string): Promise<void> {
    const turn = this.journal.turns.get(id);
    if (!turn) return;
    turn.stopped = true;
    this.journal.save();
    if (turn.run) await this.berth.call("POST", `runs/${turn.run}/kill`);
  }

  private thread(conversation: string, { thread }: Message): Promise<Thread> {
    return this.berth.call("GET", `conversations/${conversation}/thread?${new URLSearchParams({ thread })}`);
  }

  /** `/sudo on|off|status`. Berth decides who is an admin; the connector only says who is asking. */
  private async sudo(message: Message): Promise<Reply> {
    const verb = message.text.match(/^\/sudo\s+(on|off|status)\s*$/)?.[1];
    if (!this.settings.sudo) return { type: "notice", text: "This bot has no sudo threads." };
    if (!verb) return { type: "notice", text: "Usage: /sudo on|off|status" };
    const conversation = await this.ensure(message.channel);
    const change = { thread: message.thread, sender: this.sender(message.user), sudo: verb === "on" };
    const { status } = await (verb === "status"
      ? this.thread(conversation, message)
      : this.berth.call<Thread>("POST", `conversations/${conversation}/thread/sudo`, change));
    const place = status.sudo
      ? "Sudo is on: turns run on the host."
      : "Sudo is off: turns run in the container.";
    const fresh = status.history === "Fresh" ? ` The agent starts afresh: ${status.reason}` : "";
    return { type: "notice", text: place + fresh };
  }
}

function failure(error: Error): Reply {
  return {
    type: "failed",
    reason: error instanceof Refusal ? error.status.reason : "Error",
    message: error.message,
  };
}
