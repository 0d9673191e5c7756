// The parts of the API's bodies that the page reads. /openapi/v3/apis/berth/v1 describes them in full.

type Metadata = {
  name: string;
  resourceVersion?: string;
  generation?: number;
  manager?: string;
  labels?: Record<string, string>;
};
type Condition = { type: string; status: string; reason: string; message: string; remedy?: string };
type Limits = { memory?: string; cpus?: string | number; pids?: number };
type Cause = { field: string; message: string };
type Tally = { containers: number; afterDraining: number };
type Spec = { [field: string]: unknown };

type Conversation = {
  metadata: Metadata;
  spec: { platform: string; id?: string; profile?: string; state?: string; workspace?: string };
  status?: { phase: string; idleDeadline?: string; conditions: Condition[] };
};

type Runtime = {
  metadata: Metadata;
  spec: Spec;
  status?: { conditions: Condition[]; engine?: { name: string; version: string; rootless: boolean } };
};

type BerthEvent = {
  metadata: Metadata;
  time: string;
  type: string;
  object: string;
  reason: string;
  message: string;
};

type Access = {
  runtime: string;
  user: string;
  uid: number;
  rootless: boolean;
  hostHome: string;
  mounts: { source: string; target: string; mode: string }[];
  limits: Limits;
  network?: { mode: string; allow?: string[]; allowPrivate: string[] };
};

type Run = {
  metadata: Metadata & { creationTimestamp: string };
  spec: { conversation: string; owner: string; command: string[]; detached: boolean; sender?: string };
  status: {
    phase: string;
    access?: Access;
    exitCode?: number;
    outputBytes?: number;
    startedAt?: string;
    finishedAt?: string;
    message?: string;
    remedy?: string;
  };
};

type Usage = {
  conversation: string;
  container: string;
  cpus: number;
  memory: number;
  pids: number;
  limits: Limits;
};

type Health = {
  cpus: number;
  cpuBusy: number;
  memory: number;
  memoryUsed: number;
  disks: { path: string; holds: string[]; size: number; free: number }[];
  minFreeDisk: number;
  running: number;
  maxRunning: number;
  runs: number;
  queued: number;
  queue: { conversation: string; name: string }[];
  containers: Usage[];
  images: Record<string, { conditions: Condition[] }>;
};

type Diff = {
  changes: {
    fields: { field: string; before?: string; after?: string }[];
    widens: string[];
    notes: string[];
  }[];
  effects: { recreated: Tally; stopped: Tally; removed: Tally; recreatedLater: number; started: number };
};

/** What an element can hold. Text is never read as markup, and what is false or absent is left out. */
type Child = Node | string | false | undefined | Child[];

/** One screen. `draw` is called whenever something may have changed. */
type View = { title: string; element: Element; draw: () => void };
