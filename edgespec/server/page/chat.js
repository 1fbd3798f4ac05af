import { call, events } from "./api.js";
import { forget, keep, keptChats, newChat } from "./kept.js";
import { TurnView } from "./turn.js";

const byId = (id) => document.getElementById(id);
const [log, hint, input] = ["log", "hint", "prompt"].map(byId);

let chat;
let running = null; // the AbortController of the answer under way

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

function request({ system, turns }, question) {
  const messages = system ? [{ role: "system", content: system }] : [];
  for (const turn of turns) {
    messages.push({ role: "user", content: turn.question });
    messages.push({ role: "assistant", content: turn.answer });
  }
  return {
    messages: [...messages, { role: "user", content: question }],
    temperature: 0, // so that the switch changes the speed and nothing else
    thinking: JSON.parse(byId("thinking").value),
    speculate: byId("speculate").checked ? "auto" : "off",
    stream: true,
    stream_options: { include_usage: true, include_guesses: true },
  };
}

async function streamAnswer(body, view, signal) {
  const { turn } = view;
  let stats, finishReason;
  for await (const event of events(await call("v1/chat/completions", body, signal))) {
    const [choice] = event.choices;
    turn.reasoning += choice?.delta.reasoning_content ?? "";
    turn.answer += choice?.delta.content ?? "";
    finishReason = choice?.finish_reason ?? finishReason;
    stats = event.stats ?? stats;
    if (event.usage) turn.speed = summary(stats, event.usage.completion_tokens, finishReason);
    view.show(choice?.spans);
  }
}

async function ask(question) {
  const asked = chat;
  const turn = { question, reasoning: "", answer: "", speed: "…" };
  const view = new TurnView(log, turn);
  log.scrollTop = log.scrollHeight;
  showError(null);
  running = new AbortController();
  byId("send").textContent = "Stop";
  let finished = false;
  try {
    await streamAnswer(request(asked, question), view, running.signal);
    finished = true;
  } catch (error) {
    turn.speed = "stopped";
    view.show();
    if (error.name !== "AbortError") showError(error);
  }
  if (finished || turn.answer) {
    asked.turns.push(turn);
    save(asked);
  } else if (view.section.isConnected) {
    view.section.remove();
    input.value ||= question; // hand the question back, to try again
  }
  running = null;
  byId("send").textContent = "Send";
}

function save(saved) {
  try {
    if (saved.turns.length && !saved.isDeleted) keep(saved);
  } catch (error) {
    showError(new Error(`this chat could not be kept: ${error.message}`));
  }
  listChats();
}

function listChats() {
  const options = keptChats().map(({ id, turns }) => new Option(turns[0].question.slice(0, 60), id));
  byId("chats").replaceChildren(new Option("This new chat", ""), ...options);
  byId("chats").value = chat.turns.length ? chat.id : "";
}

function open(opened) {
  running?.abort();
  chat = opened;
  byId("system").value = chat.system;
  log.replaceChildren(hint);
  for (const turn of chat.turns) new TurnView(log, turn);
  log.scrollTop = log.scrollHeight;
  listChats();
}

function startAfresh() {
  showError(null);
  open(newChat(byId("system").value));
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

byId("clear").addEventListener("click", startAfresh);

byId("chats").addEventListener("change", ({ target }) => {
  const chosen = keptChats().find(({ id }) => id === target.value);
  if (chosen) open(chosen);
  else startAfresh();
});

byId("delete").addEventListener("click", () => {
  chat.isDeleted = true; // or an answer under way would bring it back
  forget(chat);
  startAfresh();
});

byId("system").addEventListener("input", ({ target }) => {
  chat.system = target.value;
  save(chat);
});

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  // A key is ASCII, and fetch would throw on a header that is not.
  sessionStorage.setItem("key", byId("key").value.trim().replace(/[^!-~]/g, "?"));
  if (!running) open(chat);
  showModel();
});

open(keptChats()[0] ?? newChat(""));
showModel();
