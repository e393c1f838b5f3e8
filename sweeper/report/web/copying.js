// A click on an element with data-copy puts that, which is JSON, on the clipboard.

function offer(target, text) {
  target.dataset.copy = JSON.stringify(text);
  return target;
}

function answer(event, text) {
  event.clipboardData.setData("text/plain", text);
  event.preventDefault();
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page served over plain http, or shown in a frame, has only the older way.
    const listener = (event) => answer(event, text);
    window.addEventListener("copy", listener);
    const isCopied = document.execCommand("copy");
    window.removeEventListener("copy", listener);
    return isCopied;
  }
}

document.addEventListener("click", async ({ target }) => {
  const button = target.closest("button[data-copy]");
  if (!button) return;
  const isCopied = await copy(JSON.parse(button.dataset.copy));
  for (const other of document.querySelectorAll("[data-outcome]")) delete other.dataset.outcome;
  button.dataset.outcome = isCopied ? "copied" : "the browser refused";
});

// A prompt that is selected by hand gives its text, and not its boxes. A selection often runs a
// little past it, and a browser would drop a last newline or tab.
document.addEventListener("copy", (event) => {
  const selection = getSelection();
  if (selection.isCollapsed) return;
  const range = selection.getRangeAt(0);
  const prompts = [...document.querySelectorAll(".tokens[data-copy]")].filter((node) => range.intersectsNode(node));
  if (prompts.length === 1 && prompts[0].textContent.includes(range.toString().trim())) {
    answer(event, JSON.parse(prompts[0].dataset.copy));
  }
});
