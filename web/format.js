// Amounts and times, for people.

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

/** @param {number} count */
export function bytes(count) {
  const power = Math.min(Math.floor(Math.log2(count || 1) / 10), UNITS.length - 1);
  const amount = count / 1024 ** power;
  return `${Number(amount.toFixed(amount < 100 ? 1 : 0))} ${UNITS[power]}`;
}

/** Reads a size as the daemon writes one, such as `512m`. @param {string} size */
export const parseSize = (size) => Number.parseInt(size, 10) * 1024 ** "bkmgt".indexOf(size.slice(-1));

/** @param {number} milliseconds */
export function duration(milliseconds) {
  const seconds = Math.max(0, Math.round(milliseconds / 1000));
  const [minutes, hours] = [Math.floor(seconds / 60), Math.floor(seconds / 3600)];
  if (hours >= 48) return `${Math.floor(hours / 24)}d`;
  if (hours) return `${hours}h ${minutes % 60}m`;
  if (!minutes) return `${seconds}s`;
  return seconds % 60 ? `${minutes}m ${seconds % 60}s` : `${minutes}m`;
}

/** @param {number} count @param {string} noun */
export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
