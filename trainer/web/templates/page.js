// The second click of a double click could land on the Stop that has just taken Resume's place.
addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest(".card button")) event.stopPropagation();
}, true);

// On Enter, Gradio takes the first entry that contains what was typed. Leaving the field takes the
// text as it is, so Enter does that, unless the arrow keys have picked an entry.
let lastKey = "";
addEventListener("keydown", (event) => {
  const field = event.target, hasPicked = ["ArrowUp", "ArrowDown"].includes(lastKey);
  lastKey = event.key;
  // Gradio opens a list just after any key, and so reopens the one that Tab has left.
  if (event.key === "Tab" && field.matches("input[role=combobox]")) event.stopPropagation();
  if (event.key === "Enter" && !hasPicked && field.matches("input[role=combobox]:not([readonly])")) {
    event.stopPropagation();
    field.blur();
  }
}, true);

// A page from before a restart has an old token, or has lost its state on the server.
setInterval(async () => {
  const notice = document.getElementById("disconnected");
  const startId = await fetch("start-id").then((response) => response.json()).catch(() => null);
  if (notice) notice.hidden = startId === notice.dataset.startId;
}, 2000);

// The button that starts a job may be a long way below its result. The delay lets both be drawn.
function scrollToResult(id) {
  setTimeout(() => {
    const result = document.getElementById(id);
    const refusals = result?.closest(".sides").querySelectorAll(".fields .notice.refusal") ?? [];
    if (![...refusals].some((refusal) => refusal.offsetParent)) {
      result?.scrollIntoView({ block: "nearest" });
    }
  }, 200);
}
