// Brings the page up to date in place. Nodes that stay are never replaced, so the reader keeps their place.

const expanded = new Set(); // the processes whose every frame the reader has asked for

function merge(shown, fresh) {
  const selection = getSelection();
  const {anchorNode, anchorOffset, focusNode, focusOffset} = selection;
  const focused = document.activeElement;
  const marks = landmarks(shown);
  noteExpanded(shown);
  const work = {
    byId: new Map([...shown.querySelectorAll("[id]")].map((each) => [each.id, each])),
    held: sectionToHold(fresh),
    rewordings: [],
  };
  for (const each of fresh.querySelectorAll("details[data-processes]")) {
    each.open = processesOf(each).some((process) => expanded.has(process));
  }
  mergeElement(shown, fresh, work);

  // A node that is moved loses the focus and the selection.
  if (focused !== document.activeElement) focused?.focus({preventScroll: true});
  const hasMoved = selection.anchorNode !== anchorNode || selection.focusNode !== focusNode;
  if (hasMoved && anchorNode?.isConnected && focusNode?.isConnected) {
    const within = (node, offset) => Math.min(offset, node.length ?? node.childNodes.length);
    selection.setBaseAndExtent(anchorNode, within(anchorNode, anchorOffset), focusNode, within(focusNode, focusOffset));
  }
  for (const [node, text] of work.rewordings) reword(node, text);
  const mark = marks.find(([element]) => element.isConnected && element.getClientRects().length);
  if (mark) scrollBy(0, topOf(mark[0]) - mark[1]);
}

function mergeElement(shown, fresh, work) {
  if (shown === work.held) return shown.classList.add("held");
  if (fresh.hasAttribute("data-urgent") && !shown.hasAttribute("data-urgent")) shown.open = true;
  for (const name of new Set([...shown.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === shown.getAttribute(name)) continue;
    if (value === null) shown.removeAttribute(name);
    else shown.setAttribute(name, value);
  }
  const wanted = [...fresh.childNodes];
  const nodes = counterparts(wanted, [...shown.childNodes], work.byId);
  const staying = new Set(nodes);
  for (const node of [...shown.childNodes]) if (!staying.has(node)) node.remove();
  let next = shown.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else shown.insertBefore(node, next);
  }
  nodes.forEach((node, index) => {
    if (node.nodeType === Node.ELEMENT_NODE) mergeElement(node, wanted[index], work);
    else if (node.data !== wanted[index].data) work.rewordings.push([node, wanted[index].data]);
  });
}

// For each wanted node: the one with its id, or else with its text, or else of its kind, or else a new one.
function counterparts(wanted, present, byId) {
  const found = wanted.map((node) => (node.id && byId.get(node.id)) || null);
  for (const keyOf of [(node) => `${node.nodeName} ${node.textContent}`, (node) => node.nodeName]) {
    const taken = new Set(found);
    const free = new Map();
    for (const node of present.filter((each) => !each.id && !taken.has(each))) {
      const key = keyOf(node);
      if (!free.has(key)) free.set(key, []);
      free.get(key).push(node);
    }
    wanted.forEach((node, index) => {
      if (!node.id) found[index] ??= free.get(keyOf(node))?.shift();
    });
  }
  return found.map((node, index) => node ?? document.importNode(wanted[index], false));
}

// Changes only the words that differ, so that a selection outlasts the count of seconds in its sentence.
function reword(node, text) {
  const [before, after] = [node.data, text].map((each) => each.match(/[\p{L}\p{N}_]+|./gsu) ?? []);
  let offset = 0;
  while (before.length && before.at(-1) === after.at(-1)) before.pop(), after.pop();
  for (let index = 0; index < Math.max(before.length, after.length); index++) {
    const [was, is] = [before[index] ?? "", after[index] ?? ""];
    if (was !== is) {
      node.insertData(offset, is); // in this order, a selection that ends with the word ends with its successor
      node.deleteData(offset + is.length, was.length);
    }
    offset += is.length;
  }
}

// Lines and frames go for good, so their section waits for a reader who has selected some. An old culprit never does.
function sectionToHold(fresh) {
  if (getSelection().isCollapsed) return null;
  const range = getSelection().getRangeAt(0).cloneRange();
  const section = elementOf(range.startContainer).closest("section[data-culprit]");
  const successor = section && fresh.querySelector(`#${section.id}`);
  if (!successor || !["", successor.dataset.culprit].includes(section.dataset.culprit)) return null;
  if (!section.contains(range.endContainer)) range.setEnd(section, section.childNodes.length);
  const owner = elementOf(range.commonAncestorContainer).closest("[id]");
  const ends = [range.startContainer, range.endContainer].map((end) => elementOf(end).closest(".line"));
  const texts = [range.toString(), ...ends.map((line) => line?.textContent ?? "")];
  const remaining = fresh.querySelector(`#${owner.id}`)?.textContent ?? "";
  return texts.every((text) => remaining.includes(text)) ? null : section;
}

// Branches split and join as their processes move, so the choice belongs to the process.
function noteExpanded(shown) {
  const all = [...shown.querySelectorAll("details[data-processes]")];
  for (const process of all.flatMap(processesOf)) expanded.delete(process);
  for (const process of all.filter((each) => each.open).flatMap(processesOf)) expanded.add(process);
}

// What should stay where it is in the window, the likeliest object of the reader's attention first.
function landmarks(shown) {
  if (scrollY === 0) return [];
  const named = [...shown.querySelectorAll("[id]")].filter((each) => each.getClientRects().length);
  const selected = getSelection().isCollapsed ? null : elementOf(getSelection().anchorNode);
  const chosen = [selected, document.activeElement].filter((each) => shown.contains(each));
  const places = [...chosen, ...named].map((element) => [element, topOf(element)]);
  const inSight = places.filter(([, top]) => top > -1 && top < innerHeight);
  return [...inSight, ...places.filter(([, top]) => top <= -1).reverse()];
}

function elementOf(node) {
  return node.nodeType === Node.ELEMENT_NODE ? node : node.parentElement;
}

function topOf(element) {
  return element.getBoundingClientRect().top;
}

function processesOf(details) {
  return details.dataset.processes.split(" ");
}
