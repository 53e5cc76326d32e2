// Hold, release and silence for one node. Each asks for a reason first.

import { ask, Refusal } from "./api.js";
import { fill, h } from "./dom.js";

const COMMANDS = {
  hold: ["Hold", "Keeps new work off the node until someone releases it. A hold ends no running work."],
  release: ["Release", "Closes the node's findings and returns it to service, repaired or not."],
  silence: ["Silence", "Nobody is told of this node for a while. healthguard still acts on it."],
};
const LENGTHS = [[7200, "2 hours"], [1800, "30 minutes"], [28800, "8 hours"], [86400, "1 day"], [604800, "7 days"]];

export function commands(session, refresh) {
  const root = h("div.commands"), dialog = h("dialog.card", { "aria-labelledby": "command" }), outcome = h("p.outcome", { role: "status" });
  let node;

  function confirm(verb) {
    const [title, effect] = COMMANDS[verb], problem = h("p.problem", { role: "alert" }), send = h("button.primary", `${title} ${node.node}`);
    const reason = h("input", { id: "reason", required: true, maxlength: 300, autocomplete: "off" });
    const lengths = node.silence ? [...LENGTHS, [0, "no longer: end the silence"]] : LENGTHS;
    const length = verb === "silence" && h("select", { id: "length" }, lengths.map(([value, text]) => h("option", { value }, text)));
    async function onsubmit(event) {
      event.preventDefault();
      send.disabled = true;
      try {
        const answer = await ask(`v1/${verb}`, { nodes: node.node, reason: reason.value, user: "the web page", ...(length && { seconds: Number(length.value) }) });
        fill(outcome, `${node.node}: ${answer.nodes[0].outcome}`);
        dialog.close();
      } catch (error) {
        fill(problem, error instanceof Refusal ? error.message : "The controller did not answer. It may still have taken the command.");
      }
      send.disabled = false;
      refresh();
    }
    dialog.replaceChildren(h("form", { onsubmit },
      h("h1", { id: "command" }, `${title} ${node.node}?`), h("p.muted", effect),
      h("label", { for: "reason" }, "Reason"), reason, length && [h("label", { for: "length" }, "Lasts"), length], problem,
      h("div.commands", h("button", { type: "button", onclick: () => dialog.close() }, "Cancel"), send)));
    dialog.showModal();
  }

  function show(next) {
    node = next;
    if (session.role !== "operator") return fill(root, h("span.muted", "Hold, release and silence need an operator's token."));
    // Commands take a hostlist, in which a name such as "gpu[1-8]" or "a,b" would mean other nodes.
    if (!/^[\p{L}\p{N}_.-]+$/u.test(node.node)) return fill(root, h("span.muted", "No command can name this node."));
    fill(root, Object.entries(COMMANDS).map(([verb, [title]]) => h("button", { onclick: () => confirm(verb) }, title)));
  }

  return { root, outcome: [outcome, dialog], show };
}
