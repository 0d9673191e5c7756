// A stand-in for a chat service: JSON lines in on stdin, and out on stdout. Replace it with your platform's.

import { createInterface } from "node:readline";

export type Message = { id: string; channel: string; thread: string; user: string; text: string };

export type Incoming =
  | { type: "typing"; channel: string; user: string }
  | ({ type: "message" } & Message)
  | { type: "stop"; id: string };

export type Reply =
  | { type: "queued"; position: number }
  | { type: "text" | "notice"; text: string }
  | { type: "done"; exitCode?: number }
  | { type: "stopped" }
  | { type: "failed"; reason?: string; message?: string };

export const threadOf = (message: Message) => `${message.channel}/${message.thread}`;

export class Chat {
  private readonly transcripts = new Map<string, string>();

  async *events(): AsyncGenerator<Incoming> {
    for await (const line of createInterface({ input: process.stdin })) {
      let event: Incoming;
      try {
        event = JSON.parse(line);
        if (event.type === "message") this.note(event, `\n${event.user}: ${event.text}\n`);
      } catch {
        console.error(`not an event: ${line}`);
        continue;
      }
      yield event;
    }
  }

  reply(to: Message, reply: Reply): void {
    if (reply.type === "text") this.note(to, reply.text);
    console.log(JSON.stringify({ to: to.id, ...reply }));
  }

  /** The end of what people can read in the message's thread. */
  visible(message: Message): string {
    return this.transcripts.get(threadOf(message)) ?? "";
  }

  private note(message: Message, text: string): void {
    const characters = [...(this.visible(message) + text)];
    this.transcripts.set(threadOf(message), characters.slice(-20_000).join(""));
  }
}
