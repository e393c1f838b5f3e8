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

// A prompt that is selected by hand gives its text, and not its boxes.
document.addEventListener("copy", (event) => {
  const selection = getSelection();
  if (selection.isCollapsed) return;
  const node = selection.getRangeAt(0).commonAncestorContainer;
  const prompt = (node.closest ? node : node.parentElement)?.closest(".tokens[data-copy]");
  if (prompt) answer(event, JSON.parse(prompt.dataset.copy));
});
