// One question and its answer on the page. The only HTML that enters is the server's Markdown,
// in which all text is escaped.

import { call } from "./api.js";

const RENDER_PAUSE_MS = 200; // rendering shares the device with the model

function add(parent, tag, className, text = "") {
  const element = Object.assign(document.createElement(tag), { className, textContent: text });
  parent.append(element);
  return element;
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  const field = add(document.body, "textarea", "", text); // plain HTTP has no clipboard API
  field.select();
  document.execCommand("copy");
  field.remove();
}

function addCopyButton(parent, label, text) {
  const button = add(parent, "button", "small", label);
  button.addEventListener("click", async () => {
    button.textContent = await copy(text()).then(() => "Copied", () => "Not copied");
    setTimeout(() => (button.textContent = label), 1500);
  });
}

export class TurnView {
  // `turn` is { question, reasoning, answer, speed }, and grows as the answer comes.
  constructor(log, turn) {
    Object.assign(this, { log, turn, rendered: "", isRendering: false });
    this.section = add(log, "section", "");
    add(this.section, "p", "user", turn.question);
    this.thought = add(this.section, "details", "thought");
    add(this.thought, "summary", "", "Thought");
    this.reasoning = add(this.thought, "p", "");
    this.answer = add(this.section, "div", "assistant");
    this.drafts = Object.assign(add(this.section, "p", "drafts"), { hidden: true });
    const footer = add(this.section, "footer", "");
    this.speed = add(footer, "span", "speed");
    addCopyButton(footer, "Copy", () => turn.answer);
    this.toggle = add(footer, "button", "small", "Drafts");
    this.toggle.addEventListener("click", () => {
      [this.answer.hidden, this.drafts.hidden] = [this.drafts.hidden, this.answer.hidden];
      this.toggle.ariaPressed = this.answer.hidden;
    });
    this.show();
  }

  show(spans = []) {
    this.following(() => {
      for (const span of spans) add(this.drafts, span.guessed ? "mark" : "span", "", span.text);
      this.toggle.hidden = !this.drafts.textContent;
      this.thought.hidden = !this.turn.reasoning;
      this.reasoning.textContent = this.turn.reasoning;
      this.speed.textContent = this.turn.speed;
    });
    if (!this.isRendering) this.render();
  }

  following(change) {
    const { log } = this;
    const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
    change();
    if (isAtEnd) log.scrollTop = log.scrollHeight;
  }

  async render() {
    this.isRendering = true;
    while (this.rendered !== this.turn.answer) {
      const text = (this.rendered = this.turn.answer);
      const reply = await call("markdown", { text }).then((r) => r.json()).catch(() => null);
      this.following(() => this.showAnswer(text, reply?.html));
      await new Promise((done) => setTimeout(done, RENDER_PAUSE_MS));
    }
    this.isRendering = false;
  }

  showAnswer(text, html) {
    this.answer.classList.toggle("plain", !html);
    if (!html) return this.answer.replaceChildren(text);
    // Markdown's only inline style aligns a column, and the page's policy forbids those.
    this.answer.innerHTML = html.replace(/<(t[dh]) style="text-align:(\w+)">/g, '<$1 align="$2">');
    for (const link of this.answer.querySelectorAll("a")) link.target = "_blank";
    for (const code of this.answer.querySelectorAll("pre > code")) {
      addCopyButton(code.parentElement, "Copy code", () => code.textContent);
    }
  }
}
