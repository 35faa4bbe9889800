// Screens describe what they show with `h`, and `patch` makes the document so. A user's text only ever becomes a text
// node or an attribute's value. An element that is still wanted is kept, with its focus and its scroll position.

const SVG = "http://www.w3.org/2000/svg";
const PROPERTIES = new Set(["value", "checked", "spec"]);

/** @type {WeakMap<Node, Tag>} */
const described = new WeakMap();

/**
 * Describe an element, as in `h("a.button", { href }, "Open")`. A `key` identifies it among siblings that may move.
 * @param {string} selector
 * @param {Props} [props]
 * @param {...View} children
 * @returns {Tag}
 */
export function h(selector, props = {}, ...children) {
  const [name, ...classes] = selector.split(".");
  const all = [...classes, props.class].filter(Boolean).join(" ");
  return { name, props: { ...props, class: all || undefined }, children: flatten(children) };
}

/** @param {View} view @returns {(Tag | string)[]} */
function flatten(view) {
  if (Array.isArray(view)) return view.flatMap(flatten);
  if (view === false || view === null || view === undefined || view === "") return [];
  return [typeof view === "number" ? String(view) : view];
}

/** @param {Tag | string | undefined} wanted */
function identityOf(wanted) {
  return typeof wanted === "object" ? `${wanted.name} ${wanted.props.key ?? wanted.props.class}` : "text";
}

/** @param {Element} parent @param {View} view */
export function patch(parent, view) {
  const focused = /** @type {HTMLElement | null} */ (document.activeElement);
  patchChildren(parent, view);
  // An element that has been moved loses the focus.
  if (focused?.isConnected && document.activeElement === document.body) focused.focus({ preventScroll: true });
}

/** @param {Element} parent @param {View} view */
function patchChildren(parent, view) {
  const wanted = flatten(view);
  const spare = Map.groupBy(parent.childNodes, (node) => identityOf(described.get(node)));
  const nodes = wanted.map((each) => spare.get(identityOf(each))?.shift() ?? create(parent, each));
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  nodes.forEach((node, index) => {
    update(node, wanted[index]);
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  });
}

/** @param {Element} parent @param {Tag | string} wanted @returns {ChildNode} */
function create(parent, wanted) {
  if (typeof wanted === "string") return document.createTextNode(wanted);
  const isSvg = wanted.name === "svg" || parent.namespaceURI === SVG;
  return isSvg ? document.createElementNS(SVG, wanted.name) : document.createElement(wanted.name);
}

/** @param {ChildNode} node @param {Tag | string} wanted */
function update(node, wanted) {
  if (typeof wanted === "string") {
    if (node.nodeValue !== wanted) node.nodeValue = wanted;
    return;
  }
  const element = /** @type {HTMLElement} */ (node);
  const before = described.get(node)?.props ?? {};
  described.set(node, wanted);
  if (!wanted.name.includes("-")) patchChildren(element, wanted.children); // A custom element fills itself.
  for (const name of Object.keys({ ...before, ...wanted.props })) {
    // A value that has not changed is left alone, since the user may be typing over it.
    if (name !== "key" && (wanted.props[name] !== before[name] || name === "checked")) {
      setProp(element, name, wanted.props[name]);
    }
  }
}

/** @param {HTMLElement} element @param {string} name @param {Props[string]} value */
function setProp(element, name, value) {
  if (name === "style") Object.assign(element.style, value);
  else if (name.startsWith("on") || PROPERTIES.has(name)) Object.assign(element, { [name]: value ?? null });
  else if (value === undefined || value === null || (value === false && !name.startsWith("aria-"))) {
    element.removeAttribute(name);
  } else element.setAttribute(name, value === true && !name.startsWith("aria-") ? "" : value);
}

/** Ask for the screen to be drawn again. */
export function redraw() {
  window.dispatchEvent(new Event("redraw"));
}

/** @param {Event} event */
export function inputOf(event) {
  return /** @type {HTMLInputElement} */ (event.target);
}
