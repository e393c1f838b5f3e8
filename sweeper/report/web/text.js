// Shows arbitrary text. It only ever enters the page as text nodes.

const SIGNS = { " ": "␣", "\n": "\\n", "\t": "\\t", "\r": "\\r" };
const UNSEEN = /((?! )[\p{C}\p{Z}\ufffd]|^ | $)/u;
const UNSEEN_OR_SPACE = /([\p{C}\p{Z}\ufffd])/u;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

// The style sheet draws the sign, so that a selection copies the character itself.
function sign(character) {
  const made = element("span", "sign", element("span", "", character));
  made.dataset.sign = SIGNS[character] ?? `\\u{${character.codePointAt(0).toString(16)}}`;
  return made;
}

function visible(text, unseen = UNSEEN_OR_SPACE) {
  const parts = text.split(unseen).map((part, place) => (place % 2 ? sign(part) : part));
  return element("bdi", "", ...parts);
}

const listed = (ids) => `[${ids.join(", ")}]`;
const isWhole = (text) => Boolean(text) && !text.includes("\ufffd");

function textOrIds(text, ids, unseen) {
  return text ? visible(text, unseen) : element("span", "ids", ids?.length && listed(ids));
}

function tokens(ids, texts) {
  const boxes = ids.map((id) => {
    const box = isWhole(texts[id])
      ? element("span", "token", visible(texts[id]))
      : element("span", "token ids", `#${id}`);
    box.title = `id ${id}`;
    return box;
  });
  return element("span", "tokens", ...boxes);
}
