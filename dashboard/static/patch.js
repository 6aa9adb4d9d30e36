// Brings the page up to date in place, so that focus, selection and scrolling stay as they are.
"use strict";

const HANDLERS = ["onclick", "oninput", "onmousemove"];

const identity = (node) => `${node.nodeName} ${node.key ?? ""}`;

// An element that draws itself has an `update` method.
function patch(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const { name } of [...old.attributes]) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    // The security policy allows styles only by this property.
    if (name === "style") old.style.cssText = value;
    else if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  for (const name of HANDLERS) old[name] = fresh[name];
  if (old.nodeName === "INPUT" && old !== document.activeElement) old.value = fresh.value;
  if (old.update) old.update(fresh);
  else patchChildren(old, fresh);
}

function patchChildren(old, fresh) {
  const spare = Map.groupBy(old.childNodes, identity);
  const children = [...fresh.childNodes].map((child) => {
    const match = spare.get(identity(child))?.shift();
    if (match) patch(match, child);
    return match ?? child;
  });
  [...spare.values()].flat().forEach((child) => child.remove());
  children.forEach((child, at) => old.childNodes[at] === child || old.insertBefore(child, old.childNodes[at] ?? null));
}

// A row that moves, or a text that changes, loses them all the same.
function keepingPlace(update) {
  const focused = document.activeElement;
  const { anchorNode: start, anchorOffset: from, focusNode: end, focusOffset: to, isCollapsed } = getSelection();
  update();
  if (focused.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
  const within = (node, offset) => [node, Math.min(offset, node.length ?? node.childNodes.length)];
  if (!isCollapsed && start.isConnected && end.isConnected && !focused.matches("input")) getSelection().setBaseAndExtent(...within(start, from), ...within(end, to));
}
