// Plots in SVG. Their geometry is in attributes, which the content security policy allows.

import { h, svg } from "./dom.js";
import { duration } from "./format.js";

const NEARLY_FULL = 0.9;

/** @param {number} share */
const percent = (share) => `${(100 * Math.min(share, 1)).toFixed(1)}%`;

/** @param {number} span */
const axis = (span) =>
  h("div", { class: "axis" }, h("span", {}, `${duration(span)} ago`), h("span", {}, "now"));

/** @param {number} share */
export const meter = (share) =>
  svg(
    "svg",
    { class: "meter", "aria-hidden": "true", "data-tone": share > NEARLY_FULL && "Warning" },
    svg("rect", { width: percent(share), height: "100%" }),
  );

/** Shares from 0 to 1 over time, oldest first. @param {string} label @param {{time: number, share: number}[]} points */
export function plot(label, points) {
  const [first, last] = [points[0], points[points.length - 1]];
  const span = last.time - first.time;
  const line = (span ? points : [first, last])
    .map(
      ({ time, share }, index) => `${100 * (span ? (time - first.time) / span : index)},${100 - 100 * share}`,
    )
    .join(" ");
  const frame = { class: "plot", viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img" };
  return [
    svg(
      "svg",
      {
        ...frame,
        "aria-label": `${label}: ${percent(last.share)} in use`,
        "data-tone": last.share > NEARLY_FULL && "Warning",
      },
      svg("path", { d: "M0 0H100M0 50H100M0 100H100" }),
      svg("polygon", { points: `0,100 ${line} 100,100` }),
      svg("polyline", { points: line }),
    ),
    axis(span),
  ];
}

/** One lane for each reason. @param {Record<string, string>} lanes @param {BerthEvent[]} events Newest first. */
export function timeline(lanes, events) {
  const now = Date.now();
  // Whole minutes, so that the marks drift rather than jump.
  const span = Math.ceil((now - Date.parse(events[events.length - 1].time) + 1) / 60_000) * 60_000;
  /** @param {BerthEvent} event */
  const mark = ({ time, object, message }) =>
    svg(
      "circle",
      { cx: percent(1 - (now - Date.parse(time)) / span), cy: "50%", r: 5 },
      svg("title", {}, `${object}: ${message}`),
    );
  const rows = Object.entries(lanes).map(([reason, name]) => {
    const marks = events.filter((event) => event.reason === reason).map(mark);
    return [
      h("span", {}, name),
      svg(
        "svg",
        { "data-tone": reason, role: "img", "aria-label": `${name}: ${marks.length}` },
        svg("line", { x2: "100%", y1: "50%", y2: "50%" }),
        marks,
      ),
    ];
  });
  return h("div", { class: "timeline" }, rows, h("span"), axis(span));
}
