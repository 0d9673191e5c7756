// Talks to the daemon, with the token of the link that opened this tab.

const RETRY = 1000;
/**
 * How many seconds a watch lasts before it is opened anew. A browser allows six connections to a host over
 * all its windows, so lasting watches would keep the requests of a second window waiting for ever.
 */
const TURN = 2;

/** Moves a link's token out of the address bar, and so out of the history. Tells whether there was one. */
export function takeToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token) {
    sessionStorage.setItem("token", token);
    history.replaceState(null, "", "#/");
  }
  return Boolean(token);
}

export const isSignedIn = () => sessionStorage.getItem("token") !== null;

/** The daemon's answer to a request that failed. */
export class Refusal extends Error {
  /** @param {{code: number, message: string, details?: {causes?: Cause[]}}} status */
  constructor({ code, message, details }) {
    super(message);
    this.code = code;
    this.causes = details?.causes ?? [];
  }
}

/** @param {unknown} error */
export const explain = (error) => (error instanceof Refusal ? error.message : "The daemon does not answer.");

/** @param {string} path @param {RequestInit} options */
async function request(path, options) {
  const headers = {
    Authorization: `Bearer ${sessionStorage.getItem("token")}`,
    "Content-Type": "application/json",
  };
  const response = await fetch(`/apis/berth/v1/${path}`, { ...options, headers });
  if (response.status === 401) {
    sessionStorage.removeItem("token");
    location.reload();
  }
  if (!response.ok) throw new Refusal(await response.json());
  return response;
}

/** @param {string} path @param {AbortSignal} signal */
export const get = async (path, signal) => (await request(path, { signal })).json();

/** @param {string} method @param {string} path @param {object} body */
export const send = async (method, path, body) =>
  (await request(path, { method, body: JSON.stringify(body) })).json();

/** Gives an answer's text as it arrives. @param {string} path @param {AbortSignal} signal */
export async function* stream(path, signal) {
  const { body } = await request(path, { signal });
  const reader = body?.pipeThrough(new TextDecoderStream()).getReader();
  for (let piece = await reader?.read(); piece?.value; piece = await reader?.read()) yield piece.value;
}

/** @param {number} milliseconds */
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/**
 * A copy of one list of the API, which a watch keeps current.
 * @template {{metadata: Metadata}} T
 */
export class Mirror {
  /** @type {Map<string, T>} */
  items = new Map();
  isLoaded = false;
  #version = "";
  /** @type {T[] | undefined} */
  #sorted;

  /** @param {string} path @param {() => void} changed @param {(a: T, b: T) => number} [order] */
  constructor(path, changed, order) {
    this.path = path.includes("?") ? `${path}&` : `${path}?`;
    this.changed = changed;
    this.order = order;
  }

  get sorted() {
    this.#sorted ??= [...this.items.values()].sort(this.order);
    return this.#sorted;
  }

  /** Follows the list until `signal` ends that. A later call resumes. @param {AbortSignal} signal */
  async follow(signal) {
    while (!signal.aborted) {
      const pause = sleep(RETRY);
      try {
        if (!this.#version) await this.#list(signal);
        await this.#watch(signal);
      } catch {
        // The health poll is what tells the operator that the daemon is away.
      }
      await pause;
    }
  }

  /** @param {AbortSignal} signal */
  async #list(signal) {
    /** @type {{items: T[], metadata: {resourceVersion: string}}} */
    const { items, metadata } = await get(this.path, signal);
    this.items = new Map(items.map((item) => [item.metadata.name, item]));
    this.isLoaded = true;
    this.#reach(metadata.resourceVersion);
  }

  /** @param {AbortSignal} signal */
  async #watch(signal) {
    let rest = "";
    const path = `${this.path}watch=true&resourceVersion=${this.#version}&timeoutSeconds=${TURN}`;
    for await (const text of stream(path, signal)) {
      const lines = (rest + text).split("\n");
      rest = lines.pop() ?? "";
      for (const { type, object } of lines.map((line) => JSON.parse(line))) {
        // A 410: the changes since this version are gone, so only a new list will do.
        if (type === "ERROR") return this.#reach("");
        if (type === "DELETED") this.items.delete(object.metadata.name);
        else this.items.set(object.metadata.name, object);
        this.#reach(object.metadata.resourceVersion);
      }
    }
  }

  /** @param {string} version */
  #reach(version) {
    this.#version = version;
    this.#sorted = undefined;
    this.changed();
  }
}
