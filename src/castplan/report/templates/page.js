"use strict";
// Names are only ever read and written as text.
const MOST_MATCHES = 200;
const search = document.getElementById("search");
const matches = document.getElementById("matches");
const tree = document.getElementById("tree");
const opAt = (number) => document.getElementById("op-" + number);
const describe = (op) => (op.dataset.module || "(model)") + "  " + op.textContent;
let index;

function filter() {
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  tree.hidden = words.length > 0;
  matches.hidden = !tree.hidden;
  index ??= Array.from(tree.querySelectorAll(".op"), (op) => [op, describe(op).toLowerCase()]);
  const found = words.length ? index.filter(([, text]) => words.every((word) => text.includes(word))) : [];
  const count = document.createElement("p");
  count.className = "dim";
  count.textContent = found.length + " of " + index.length + " ops match"
    + (found.length > MOST_MATCHES ? "; the first " + MOST_MATCHES + " are shown." : ".");
  matches.replaceChildren(count, ...found.slice(0, MOST_MATCHES).map(([op]) => {
    const row = op.cloneNode(true);
    const path = document.createElement("code");
    row.removeAttribute("id");
    path.textContent = op.dataset.module || "(model)";
    row.prepend(path, " ");
    return row;
  }));
}

function reveal(op) {
  search.value = "";
  filter();
  for (let branch = op.closest(".branch"); branch; branch = branch.parentElement.closest(".branch")) {
    branch.previousElementSibling.ariaExpanded = "true";
  }
  tree.querySelector(".found")?.classList.remove("found");
  op.classList.add("found");
  op.scrollIntoView({ block: "center" });
}

search.addEventListener("input", filter);
tree.addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (button) button.ariaExpanded = String(button.ariaExpanded !== "true");
});
for (const plot of document.querySelectorAll(".plot")) {
  const [ops, left, right] = ["ops", "left", "right"].map((name) => Number(plot.dataset[name]));
  const { width, height } = plot.viewBox.baseVal;
  const numberAt = (event) => {
    const box = plot.getBoundingClientRect();
    const share = ((event.clientX - box.left) / box.width * width - left) / (right - left);
    return Math.min(Math.max(Math.floor(share * ops), 0), ops - 1);
  };
  if (!ops) continue;
  plot.addEventListener("pointermove", (event) => {
    const number = numberAt(event);
    plot.querySelector(".cursor").setAttribute("d", `M${left + (right - left) * (number + 0.5) / ops} 0V${height}`);
    plot.parentElement.nextElementSibling.textContent = describe(opAt(number));
  });
  plot.addEventListener("click", (event) => reveal(opAt(numberAt(event))));
}
