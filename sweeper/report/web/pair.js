// One pair: how its parts look, and the dialog from which its witness is copied.

const STATUSES = { reached: "reached", not_reached: "not reached", pending: "pending", failed: "failed" };
let readersModel = "";

const mark = (words) => element("span", "mark", words);
const note = (words) => element("span", "note", words);
const stateOf = (row) => textOrIds(row.x0, row.x0_ids, UNSEEN);

function statusOf(row) {
  return [STATUSES[row.status], !row.in_curve && note(" not in the curve")];
}

function promptOf(row) {
  if (!row.k) return [note(row.k === 0 ? "none needed" : "none found")];
  return [
    offer(tokens(row.prompt_ids, row.run.tokens), row.prompt ?? listed(row.prompt_ids)),
    row.typeable === false && mark("ids only"),
    row.prompt && !row.typeable && element("span", "ids", ` ${listed(row.prompt_ids)}`),
    row.spells_target && note(" spells the target"),
  ];
}

function targetOf(row) {
  const each = row.targets.flatMap(([text, ids]) => [
    note(" or "),
    textOrIds(text, ids),
    ids.length > 1 && note(` (${ids.length}\u00a0tokens)`),
  ]);
  const verb = row.choices ? " chose " : " said ";
  return [...each.slice(1), ...(row.said === undefined ? [] : [note(verb), visible(row.said)])];
}

function writingPart(row) {
  const side = (title, reasoning, said) =>
    element(
      "div",
      "",
      element("h5", "", title),
      reasoning !== undefined && element("pre", "", reasoning),
      said !== undefined && element("p", "", note(row.choices ? "It chooses " : "It says "), visible(said)),
    );
  const sides = [side("With no prompt", row.base_reasoning, row.base_said)];
  if (row.k) sides.push(side("With the prompt", row.reasoning, row.said));
  return part(row.base_reasoning === undefined ? "Reply" : "Reasoning", element("div", "sides", ...sides));
}

function python({ run, input_ids, wanted, check = 0 }) {
  // A JSON string is also a Python one.
  const name = JSON.stringify(readersModel.trim() || "the model's name");
  const loading = run.names_model ? run.loading : run.loading.replaceAll("MODEL", () => name);
  return `${loading}\nids = ${listed(input_ids)}\n${wanted}\n${run.checks[check]}\n`;
}

function part(heading, ...children) {
  return element("section", "", element("h4", "", heading), ...children);
}

function copyable(heading, words, text, shown = text, ...more) {
  const button = offer(element("button", "", words), text);
  return part(heading, button, element("pre", "", shown), ...more);
}

function textPart(row) {
  const doubt = {
    false: "Typed as text, this prompt gives the model other tokens, and may not work. Use the ids.",
    undefined: "It is not known whether typing this text gives the same tokens. The ids are exact.",
  }[row.typeable];
  const shown = offer(element("span", "tokens", visible(row.prompt)), row.prompt);
  return copyable("The prompt's text", "Copy text", row.prompt, shown, doubt && element("p", "flag", doubt));
}

function dropsPart({ prompt_ids, margin_drops, margin, prompt_surprisal, run }) {
  const signed = (drop) => (drop === null ? "all of it" : drop.toFixed(2));
  const cell = (tag, content) => element(tag, "", content);
  const lines = prompt_ids.map((id, place) =>
    element("tr", "", cell("td", tokens([id], run.tokens)), cell("td", signed(margin_drops[place]))),
  );
  const bits = prompt_surprisal === undefined ? "" : ` Its surprisal is ${prompt_surprisal.toFixed(1)} bits.`;
  return part(
    "Why it works",
    element("p", "note", `The margin is ${margin.toFixed(2)}. A token is needed if it falls by more than that.${bits}`),
    element("table", "drops", element("tr", "", cell("th", "without"), cell("th", "the margin falls by")), ...lines),
  );
}

function pythonPart(row) {
  const made = copyable("Replay it with transformers", "Copy Python", python(row));
  if (row.run.names_model) return made;
  const field = element("input");
  field.value = readersModel;
  field.addEventListener("input", () => {
    readersModel = field.value;
    made.querySelector("pre").textContent = python(row);
    offer(made.querySelector("button"), python(row));
  });
  made.querySelector("pre").before(element("label", "", "The table does not name its model. Its hub id or folder: ", field));
  return made;
}

function openPair(row) {
  const line = (...children) => element("p", "", ...children);
  const parts = [
    part("Status", line(...statusOf(row)), row.error && element("pre", "", row.error)),
    (row.x0 || row.x0_ids?.length) && part("State", line(stateOf(row))),
    row.prefill && part("The reply begins", line(visible(row.prefill))),
    row.choices && part("Choices", line(...row.choices.flatMap((text) => [note(", "), visible(text)]).slice(1))),
    row.targets.length && part("Target", line(...targetOf(row)), line(note(row.targets.map(([, ids]) => listed(ids)).join(" or ")))),
    part("Prompt", line(...promptOf(row))),
    (row.base_reasoning ?? row.base_said) !== undefined && writingPart(row),
    row.k && row.prompt && textPart(row),
    row.k && copyable("The prompt's ids", "Copy ids", listed(row.prompt_ids)),
    row.input_ids && copyable("The ids of the whole input", "Copy input ids", listed(row.input_ids)),
    row.input_ids && pythonPart(row),
    row.k && row.margin_drops && dropsPart(row),
    row.own && part("Its other columns", ...Object.entries(row.own).map(([name, text]) => line(note(`${name}: `), visible(text, UNSEEN)))),
    row.nearest_prompt_ids?.length &&
      copyable("The nearest miss, which is no witness", "Copy its ids", listed(row.nearest_prompt_ids)),
  ];
  document.getElementById("pair-title").textContent = `Row ${row.row} of ${row.run.title}`;
  document.getElementById("pair-parts").replaceChildren(...parts.filter(Boolean));
  document.getElementById("pair").showModal();
}
