// The controls of the time range. They are outside the page, so that a refresh leaves them alone.
"use strict";

const rangeForm = document.getElementById("range");
let isEditingRange = false;

function showRange(range) {
  const { span, since, until, latest } = rangeForm.elements;
  const { query } = place();
  const isFixed = Boolean(query.since || query.until);
  rangeForm.hidden = !range && !isFixed;
  span.value = isFixed ? "fixed" : (query.span ?? "");
  rangeForm.classList.toggle("fixed", isFixed);
  latest.hidden = !isFixed;
  if (!range) return;
  recordRange(range);
  if (!isEditingRange) [since.value, until.value] = range.map((seconds) => isoTime(seconds).slice(0, -1));
}

function setRange(parameters) {
  isEditingRange = false;
  change({ since: null, until: null, ...parameters });
}

rangeForm.elements.span.onchange = ({ target }) => (target.value === "fixed" ? rangeForm.requestSubmit() : setRange({ span: target.value }));
rangeForm.elements.latest.onclick = () => setRange({});
for (const name of ["since", "until"]) rangeForm.elements[name].onfocus = rangeForm.elements[name].oninput = () => (isEditingRange = true);
rangeForm.onsubmit = (event) => {
  event.preventDefault();
  const [since, until] = ["since", "until"].map((name) => isoTime(Date.parse(`${rangeForm.elements[name].value}Z`) / 1000));
  setRange({ since, until });
};
addEventListener("hashchange", () => (isEditingRange = false));
