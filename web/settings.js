// Edits the Runtime: nothing is saved that was not first previewed.

import { explain, Refusal, send } from "./api.js";
import { h, show } from "./dom.js";
import { control, GROUPS } from "./fields.js";
import { counted } from "./format.js";
import { card, notice, quiet, table } from "./parts.js";
import { runtime } from "./state.js";

/** @param {Diff["effects"]} effects */
function consequences({ recreated, stopped, removed, recreatedLater, started }) {
  /** @param {string} verb @param {Tally} tally */
  const say = (verb, { containers, afterDraining }) =>
    containers > 0 &&
    `${verb} ${counted(containers, "container")}${afterDraining ? `, ${afterDraining} after draining` : ""}.`;
  const sentences = [
    say("Recreates", recreated),
    say("Stops", stopped),
    say("Removes", removed),
    recreatedLater > 0 && `Recreates ${counted(recreatedLater, "stopped container")} at next use.`,
    say("Starts", { containers: started, afterDraining: 0 }),
  ];
  return sentences.filter(Boolean).join(" ") || "No container is affected.";
}

/** @param {Diff} diff */
function describe({ changes: [{ fields, widens, notes }], effects }) {
  const rows = fields.map(({ field, before, after }) =>
    [field, before, after].map((text) => (text ? h("code", {}, text) : quiet("default"))),
  );
  return card(
    "Preview",
    "not saved yet",
    table(["Field", "Now", "After"], rows, "No field changes."),
    notice("Busy", consequences(effects)),
    widens.map((way) => notice("Warning", `Widens access: ${way}`)),
    notes.map((note) => notice("Waiting", `Note: ${note}`)),
  );
}

/** @returns {View} */
export function settings() {
  const groups = Object.entries(GROUPS).map(([title, fields]) => ({ title, controls: fields.map(control) }));
  const controls = groups.flatMap((group) => group.controls);
  const [managed, result] = [h("div"), h("div", { class: "stack", role: "status" })];
  const discard = h("button", { type: "button" }, "Discard");
  const save = h("button", { type: "button", class: "primary" }, "Save");
  const preview = h("button", { type: "submit" }, "Preview");
  const fieldset = h(
    "fieldset",
    { class: "stack", disabled: true },
    groups.map(({ title, controls }) =>
      card(
        title,
        "",
        h(
          "div",
          { class: "fields" },
          controls.map((it) => it.element),
        ),
      ),
    ),
    result,
    h("div", { class: "bar" }, quiet("A blank field takes its default."), discard, preview, save),
  );
  const form = h("form", {}, fieldset);
  /** The record as it was previewed. @type {object | undefined} */
  let previewed;
  /** Counts what has been shown, so that a late answer about earlier input is dropped. */
  let turn = 0;

  /** @param {Child} [message] @param {object} [record] */
  function report(message, record) {
    show(result, message);
    previewed = record;
    save.disabled = !record;
    turn += 1;
  }

  /** @param {Cause[]} causes */
  const blame = (causes) => controls.filter((it) => it.blame(causes));

  /** @param {unknown} error */
  function fail(error) {
    const refusal = error instanceof Refusal ? error : undefined;
    const [faulty] = blame(refusal?.causes ?? []);
    const message = faulty ? "Some fields need another look." : explain(error);
    const retry = "Nothing was saved. Preview again to see your edits on top of the current settings.";
    report([notice("Warning", message), refusal?.code === 409 && notice("Busy", retry)]);
    (faulty?.input ?? preview).focus();
  }

  form.oninput = () => report();
  form.onsubmit = async (event) => {
    event.preventDefault();
    report();
    blame([]);
    const [current, asked] = [runtime(), turn];
    if (!current) return;
    const record = {
      ...current,
      status: undefined,
      spec: controls.reduce((spec, it) => it.edit(spec), current.spec),
    };
    try {
      const { diff } = await send("POST", "apply", { items: [record], dryRun: true });
      if (turn !== asked) return;
      if (!diff.changes.length) return report(notice("Stopped", "Nothing would change."));
      report(describe(diff), record);
      save.focus();
    } catch (error) {
      if (turn === asked) fail(error);
    }
  };
  save.onclick = async () => {
    const record = previewed;
    if (!record) return;
    report();
    try {
      // The PUT is refused if the record has changed since the preview.
      const { spec } = await send("PUT", "runtimes/default", record);
      for (const it of controls) {
        it.load(spec);
        it.revert();
      }
      report(notice("Ready", "Saved."));
      preview.focus();
    } catch (error) {
      fail(error);
    }
  };
  discard.onclick = () => {
    for (const it of controls) it.revert();
    blame([]);
    report();
  };
  report();

  /** @type {Runtime | undefined} */
  let shown;
  function draw() {
    const current = runtime();
    if (!current || current === shown) return;
    shown = current;
    fieldset.disabled = current.metadata.manager === "folder";
    show(
      managed,
      fieldset.disabled &&
        notice("Busy", "A file in the watched folder manages these settings. Edit that file to change them."),
    );
    for (const it of controls) it.load(current.spec);
  }
  return { title: "Settings", element: h("div", { class: "stack" }, managed, form), draw };
}
