// Gradio runs this once for the Annotate tab, and gives it `element`, `props`, `server` and `trigger`.
// The server answers each action with the next screen, so what is shown has been saved.

const screen = () => element.querySelector(".annotator");
let labelled = []; // Back retraces these, since a label jumps over the posts that have one.
let queue = []; // Each entry makes an action, once it is its turn, for the screen that is shown then.

function actionFor(button) {
  if (!button || button.disabled) return null;
  const { sheet, postId, seenLabel } = screen().dataset;
  const row = Number(screen().dataset.row);
  labelled = labelled.filter((entry) => entry.sheet === sheet && entry.row < row);
  switch (button.dataset.action) {
    case "label":
      labelled.push({ sheet, row, jumpedTo: null });
      const { label } = button.dataset;
      return { kind: "label", sheet, row, label, post_id: postId, seen_label: seenLabel };
    case "back":
      return { kind: "show", sheet, row: labelled.at(-1)?.jumpedTo === row ? labelled.at(-1).row : row - 1 };
    case "skip":
      return { kind: "show", sheet, row: row + 1 };
    case "skipped":
      return { kind: "next_unlabelled", sheet, row: 0 };
  }
}

async function perform(makeAction) {
  if (queue.push(makeAction) > 1) return;
  for (; queue.length; queue.shift()) {
    const action = screen() && queue[0]();
    if (!action) continue;
    const html = await server.act(action).catch(() => null);
    if (html) props.value = html;
    await new Promise(requestAnimationFrame); // The next key is for the screen that is drawn now.
    if (action.kind === "label") labelled.at(-1).jumpedTo = Number(screen()?.dataset.row);
    // After a failure, the waiting keys would land on the wrong posts.
    if (!html || element.querySelector(".refusal")) queue.length = 1;
  }
  if (document.activeElement === document.body) screen()?.focus({ preventScroll: true });
  trigger("input");
}

element.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (button && !queue.length) perform(() => actionFor(button));
});

// New classes take their turn with the keys, and leave the same post on the screen.
addEventListener("change", (event) => {
  if (!event.target.closest("#classes")) return;
  const classes = event.target.value;
  perform(() => ({ kind: "classes", sheet: screen().dataset.sheet, row: Number(screen().dataset.row), classes }));
});

addEventListener("keydown", (event) => {
  if (event.key === "Enter" && event.target.closest("#sheet, #classes")) {
    setTimeout(() => event.target.blur()); // That frees the keys for labelling.
  }
  if (!screen()?.offsetParent || event.ctrlKey || event.metaKey || event.altKey) return;
  const key = event.key.toLowerCase();
  if (event.target.matches("input, textarea") || !/^(\w|arrow(left|right)|backspace|delete)$/.test(key)) return;
  event.preventDefault();
  // A key that is held down would label posts that nobody has read.
  if (!event.repeat) perform(() => actionFor(element.querySelector(`[data-keys~="${key}"]`)));
});

// Each window reopens its own sheet after a reload, so that two coders never swap copies.
addEventListener("pagehide", () => {
  sessionStorage.sheet = screen()?.offsetParent ? screen().dataset.sheet : "";
});
