// The Runtime's fields that the form shows. The daemon alone judges their values.

import { h } from "./dom.js";

/**
 * @typedef {object} Field
 * @property {string} path Within `spec`.
 * @property {string} label
 * @property {string} hint
 * @property {string} [fallback] What holds if it is left blank.
 * @property {string[]} [choices]
 * @property {boolean} [isList]
 */

/** @type {Record<string, Field[]>} */
export const GROUPS = {
  Capacity: [
    { path: "maxRunning", label: "Slots", hint: "Containers that may be up at once.", fallback: "8" },
    {
      path: "maxConcurrentRuns",
      label: "Concurrent runs",
      hint: "Over all conversations.",
      fallback: "unlimited",
    },
    { path: "waitTimeout", label: "Wait timeout", hint: "How long work may queue.", fallback: "5m" },
    {
      path: "minFreeDisk",
      label: "Least free disk",
      hint: "Below it, only your work is admitted.",
      fallback: "1g",
    },
  ],
  "Defaults for conversations": [
    {
      path: "defaults.image",
      label: "Image",
      hint: "Never pulled or built during a turn.",
      fallback: "the built-in image",
    },
    { path: "defaults.idleTimeout", label: "Idle timeout", hint: "A duration, or never.", fallback: "10m" },
    {
      path: "defaults.network.mode",
      label: "Network",
      hint: "What a container may reach.",
      fallback: "Proxy",
      choices: ["Proxy", "None", "Bridge"],
    },
    { path: "defaults.limits.memory", label: "Memory", hint: "Such as 512m or 2g.", fallback: "unlimited" },
    { path: "defaults.limits.cpus", label: "CPUs", hint: "Such as 1.5.", fallback: "unlimited" },
    { path: "defaults.limits.pids", label: "Processes", hint: "Threads count too.", fallback: "1024" },
  ],
  "Host and access": [
    {
      path: "engine",
      label: "Engine",
      hint: "Images do not follow a change. HOMEs do, except to or from Kubernetes.",
      fallback: "auto",
      choices: ["auto", "podman", "docker", "kubernetes"],
    },
    {
      path: "adminHostHome",
      label: "Host home",
      hint: "Whether Admin conversations get it.",
      fallback: "false",
      choices: ["true", "false"],
    },
    { path: "admins", label: "Admins", hint: "One PLATFORM:USER a line.", isList: true },
    {
      path: "sharedFolders",
      label: "Shared folders",
      hint: "One a line. Mounts may point under them.",
      isList: true,
    },
  ],
};

/** @param {Spec} spec @param {string[]} path @returns {unknown} */
const valueAt = (spec, [name, ...rest]) =>
  rest.length ? valueAt(/** @type {Spec} */ (spec[name] ?? {}), rest) : spec[name];

/** @param {Spec} spec @param {string[]} path @param {unknown} value @returns {Spec} */
const withValue = (spec, [name, ...rest], value) => ({
  ...spec,
  [name]: rest.length ? withValue(/** @type {Spec} */ (spec[name] ?? {}), rest, value) : value,
});

/** One field's input, with its label, its hint and its error. @param {Field} field */
export function control({ path, label, hint, fallback, choices, isList }) {
  const attributes = { id: path, "aria-describedby": `${path}-hint ${path}-error`, spellcheck: "false" };
  const input = choices
    ? h(
        "select",
        attributes,
        h("option", { value: "" }, `Default (${fallback})`),
        choices.map((choice) => h("option", {}, choice)),
      )
    : h(isList ? "textarea" : "input", { ...attributes, placeholder: fallback, autocapitalize: "off" });
  const error = h("small", { id: `${path}-error`, class: "error" });
  const steps = path.split(".");
  let loaded = "";
  return {
    input,
    element: h(
      "div",
      { class: "field" },
      h("label", { for: path }, label),
      input,
      h("small", { id: `${path}-hint`, class: "quiet" }, hint),
      error,
    ),
    /** Shows the value in `spec`, unless it has been edited. @param {Spec} spec */
    load(spec) {
      const text = [valueAt(spec, steps) ?? []].flat().join("\n");
      if (input.value === loaded) input.value = text;
      loaded = text;
    },
    revert() {
      input.value = loaded;
    },
    /** @param {Spec} spec */
    edit(spec) {
      if (input.value === loaded) return spec;
      const lines = input.value
        .split("\n")
        .map((line) => line.trim())
        .filter(Boolean);
      return withValue(spec, steps, isList && lines.length ? lines : lines[0]);
    },
    /** Shows the causes that concern this field, and tells whether there are any. @param {Cause[]} causes */
    blame(causes) {
      const own = causes.filter(({ field }) => `${field}.`.startsWith(`spec.${path}.`));
      error.textContent = own.map(({ message }) => message).join(" ");
      input.ariaInvalid = `${own.length > 0}`;
      return own.length > 0;
    },
  };
}
