// Acks, notes, silences and resolves. The form is outside the page, so that a refresh keeps what is being typed.
"use strict";

const OPERATIONS = { ack: "Acknowledge", note: "Add a note", silence: "Silence", resolve: "Resolve" };

function operationButtons(alert) {
  const actions = alert.state === "firing" ? Object.keys(OPERATIONS) : ["note"];
  const button = (action) => Object.assign(h("button", OPERATIONS[action]), { onclick: () => askAndSend(action, alert.id) });
  return h("p.tally", actions.map(button));
}

function askAndSend(action, id) {
  const [dialog, form, problem] = ["operation", "operation-form", "operation-problem"].map((name) => document.getElementById(name));
  const { by, reason, seconds, token, send, cancel } = form.elements;
  send.textContent = OPERATIONS[action];
  seconds.parentElement.hidden = action !== "silence";
  reason.required = action === "silence" || action === "note";
  reason.value = problem.textContent = "";
  cancel.onclick = () => dialog.close();
  form.onsubmit = async (event) => {
    event.preventDefault();
    const body = JSON.stringify({ action, id, by: by.value, reason: reason.value, seconds: Number(seconds.value) });
    const headers = { "Content-Type": "application/json", Authorization: `Bearer ${token.value}` };
    try {
      const response = await fetch("api/v1/operations", { method: "POST", headers, body });
      if (response.ok) dialog.close();
      else problem.textContent = (await response.json()).error;
    } catch {
      problem.textContent = "The server does not answer.";
    }
  };
  dialog.showModal();
}
