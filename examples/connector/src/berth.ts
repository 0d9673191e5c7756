// The part of Berth's API that a connector needs.

import { on, once } from "node:events";
import type { IncomingMessage } from "node:http";
import { request } from "node:https";
import { json } from "node:stream/consumers";
import { setTimeout as sleep } from "node:timers/promises";
import WebSocket from "ws";

export type Named = { metadata: { name: string } };
export type Thread = { status: { sudo: boolean; history: "None" | "Carried" | "Fresh"; reason?: string } };
export type RunStatus = {
  phase: "Queued" | "Running" | "Exited" | "Killed" | "TimedOut" | "Refused" | "Lost";
  queuePosition?: number;
  startedAt?: string;
  exitCode?: number;
  reason?: string;
  message?: string;
};
export type RunEvent =
  | { type: "stdout" | "stderr"; data: Buffer; offset: number }
  | { type: "status" | "end"; run: { status: RunStatus } };

type Status = { code: number; reason: string; message: string };

/** Berth answered, and said no. */
export class Refusal extends Error {
  constructor(readonly status: Status) {
    super(status.message);
  }
}

/** Pauses if the daemon is merely away, and throws any other error, such as a bad certificate. */
async function awaitDaemon(error: unknown): Promise<void> {
  const { code = "" } = error as NodeJS.ErrnoException;
  if (!["ECONNREFUSED", "ECONNRESET", "EPIPE", "ETIMEDOUT"].includes(code)) throw error;
  await sleep(250);
}

async function read<T>(response: IncomingMessage): Promise<T> {
  const body = await json(response);
  if ((response.statusCode ?? 500) >= 400) throw new Refusal(body as Status);
  return body as T;
}

export class Berth {
  private readonly root: string;
  private readonly options;

  constructor(url: string, token: string, ca?: Buffer) {
    this.root = `${url}/apis/berth/v1/`;
    this.options = { ca, headers: { authorization: `Bearer ${token}` } };
  }

  /** Repeats the call until the daemon answers, so it has to be one that is safe to repeat. */
  async call<T = Named>(method: string, path: string, body?: object): Promise<T> {
    for (;;) {
      try {
        const sent = request(this.root + path, { method, ...this.options }).end(JSON.stringify(body));
        const [response] = await once(sent, "response");
        return await read<T>(response);
      } catch (error) {
        await awaitDaemon(error);
      }
    }
  }

  /** A run's events from `offset` to its end. A broken connection loses no byte and repeats none. */
  async *follow(run: string, offset: number): AsyncGenerator<RunEvent> {
    for (;;) {
      const socket = new WebSocket(`${this.root}runs/${run}/attach?offset=${offset}`, this.options);
      socket.on("unexpected-response", (_, response) => {
        read(response).catch((error) => socket.emit("error", error));
      });
      try {
        for await (const [data, isBinary] of on(socket, "message", { close: ["close"] })) {
          if (isBinary) {
            offset += data.length - 1;
            yield { type: data[0] === 1 ? "stdout" : "stderr", data: data.subarray(1), offset };
            continue;
          }
          const event = JSON.parse(data);
          if (event.type === "error") throw new Refusal(event.status);
          if (event.type === "status" || event.type === "end") yield event;
          if (event.type === "end") return;
        }
      } catch (error) {
        await awaitDaemon(error);
      } finally {
        // Ending a socket that never opened reports one more error.
        socket.on("error", () => {}).terminate();
      }
    }
  }
}
