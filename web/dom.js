// Makes and updates elements. Strings only ever become text nodes or attribute values.

/** @typedef {Record<string, string | number | boolean | undefined>} Attributes */

/** @param {Child} child @returns {Node[]} */
function nodes(child) {
  if (Array.isArray(child)) return child.flatMap(nodes);
  if (!child) return [];
  return [typeof child === "string" ? new Text(child) : child];
}

/** @template {Element} E @param {E} element @param {Attributes} attributes @param {Child} children */
function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined && value !== false) element.setAttribute(name, value === true ? "" : `${value}`);
  }
  element.append(...nodes(children));
  return element;
}

/** @template {keyof HTMLElementTagNameMap} K @param {K} tag @param {Attributes} attributes @param {Child[]} children */
export function h(tag, attributes = {}, ...children) {
  return build(document.createElement(tag), attributes, children);
}

/** @param {string} tag @param {Attributes} attributes @param {Child[]} children */
export function svg(tag, attributes, ...children) {
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * Makes `parent` show `children`, touching only what differs, so that focus, selection and scrolling last.
 * An element may be reused for another of its tag, so those that have listeners belong outside.
 * @param {Element} parent @param {Child[]} children
 */
export function show(parent, ...children) {
  const wanted = nodes(children);
  while (parent.childNodes.length > wanted.length) parent.lastChild?.remove();
  for (const [index, node] of wanted.entries()) {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (old.isEqualNode(node)) continue;
    else if (old instanceof Element && node instanceof Element && old.tagName === node.tagName) {
      for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of node.attributes) old.setAttribute(name, value);
      show(old, ...node.childNodes);
    } else old.replaceWith(node);
  }
}

/** Keeps the focus on the same link when `draw` puts rows in another order. @param {() => void} draw */
export function keepingFocus(draw) {
  const focused = document.activeElement;
  if (!(focused instanceof HTMLAnchorElement)) return draw();
  const { href } = focused;
  draw();
  if (focused.isConnected && focused.href === href) return;
  [...document.links].find((link) => link.href === href)?.focus({ preventScroll: true });
}

/** A view that is drawn whole from the state. @param {string} title @param {() => Child} content @returns {View} */
export function liveView(title, content) {
  const element = h("div", { class: "stack" });
  return { title, element, draw: () => show(element, content()) };
}
