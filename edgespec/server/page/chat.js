// Text from the user and the model enters the page only as text nodes, never as HTML.

const byId = (id) => document.getElementById(id);
const log = byId("log");
const input = byId("prompt");

let messages = [];
let running = null; // the AbortController of the answer under way

// A server that made its own key puts it in the address that it shows.
const givenKey = /^#key=([!-~]+)$/.exec(location.hash);
if (givenKey) {
  sessionStorage.setItem("key", givenKey[1]);
  history.replaceState(null, "", location.pathname);
}

async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers });
  byId("unlock").hidden = response.status !== 401;
  if (!response.ok) {
    const body = await response.json().catch(() => null);
    throw new Error(body?.error?.message ?? `the server answered ${response.status}`);
  }
  return response;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("the connection closed before the answer ended");
    const blocks = (pending + value).split("\n\n");
    pending = blocks.pop();
    for (const block of blocks) {
      const data = block.slice("data: ".length);
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

function add(parent, tag, className, text = "") {
  const element = Object.assign(document.createElement(tag), { className, textContent: text });
  parent.append(element);
  return element;
}

function showError(error) {
  byId("error").textContent = error?.message ?? "";
  byId("error").hidden = !error;
}

function summary(stats, tokens, finishReason) {
  const parts = [
    `${stats.tokens_per_second.toFixed(1)} tokens/s`,
    `${stats.accepted} of ${tokens} tokens drafted`,
    `prompt ${stats.prefill_seconds.toFixed(2)} s`,
  ];
  if (finishReason === "length") parts.push("cut at the length limit");
  return parts.map((part) => part.replaceAll(" ", "\u00a0")).join(" · "); // wrap between parts
}

async function streamAnswer(history, answer, speed, signal) {
  const body = JSON.stringify({
    messages: history,
    temperature: 0, // so that the switch changes the speed and nothing else
    max_tokens: 1024,
    speculate: byId("speculate").checked ? "auto" : "off",
    stream: true,
    stream_options: { include_usage: true, include_guesses: true },
  });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  let stats, finishReason;
  for await (const event of events(response)) {
    const following = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
    for (const choice of event.choices) {
      for (const span of choice.spans) add(answer, span.guessed ? "mark" : "span", "", span.text);
      finishReason = choice.finish_reason;
    }
    stats = event.stats ?? stats;
    if (event.usage) speed.textContent = summary(stats, event.usage.completion_tokens, finishReason);
    if (following) log.scrollTop = log.scrollHeight;
  }
}

async function ask(content) {
  const history = messages;
  const question = { role: "user", content };
  const turn = add(log, "section", "");
  add(turn, "p", "user", content);
  const answer = add(turn, "p", "assistant");
  const speed = add(turn, "p", "speed", "…");
  log.scrollTop = log.scrollHeight;
  showError(null);
  running = new AbortController();
  byId("send").textContent = "Stop";
  let finished = false;
  try {
    await streamAnswer([...history, question], answer, speed, running.signal);
    finished = true;
  } catch (error) {
    speed.textContent = "stopped";
    if (error.name !== "AbortError") showError(error);
  }
  if (finished || answer.textContent) {
    history.push(question, { role: "assistant", content: answer.textContent });
  } else if (turn.isConnected) {
    turn.remove();
    input.value ||= content; // hand the question back, to try again
  }
  running = null;
  byId("send").textContent = "Send";
}

async function showModel() {
  try {
    byId("model").textContent = (await (await call("v1/models")).json()).data[0].id;
    showError(null);
  } catch (error) {
    showError(error);
  }
}

byId("compose").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) return running.abort();
  const content = input.value.trim();
  if (!content) return;
  input.value = "";
  ask(content);
});

input.addEventListener("keydown", (event) => {
  const hasKeyboard = !matchMedia("(pointer: coarse)").matches; // on a phone, Enter is a new line
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || !hasKeyboard) return;
  event.preventDefault();
  if (!running) byId("compose").requestSubmit();
});

byId("clear").addEventListener("click", () => {
  running?.abort();
  messages = [];
  log.replaceChildren(byId("hint"));
  showError(null);
});

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  // A key is ASCII, and fetch would throw on a header that is not.
  sessionStorage.setItem("key", byId("key").value.trim().replace(/[^!-~]/g, "?"));
  showModel();
});

showModel();
