// Conversations, kept in this browser alone. Each has its own entry, so tabs keep each other's.

const PREFIX = "edgespec.chat.1.";

export function newChat(system) {
  return { id: `${Date.now()}.${Math.random()}`, system, turns: [] };
}

export function keep(chat) {
  localStorage.setItem(PREFIX + chat.id, JSON.stringify({ ...chat, changed: Date.now() }));
}

export function forget(chat) {
  localStorage.removeItem(PREFIX + chat.id);
}

// The latest first.
export function keptChats() {
  const chats = [];
  try {
    for (const name of Object.keys(localStorage).filter((name) => name.startsWith(PREFIX))) {
      const chat = parsed(localStorage.getItem(name));
      if (Array.isArray(chat?.turns) && chat.turns.length) chats.push(chat);
    }
  } catch {
    // The browser forbids storage.
  }
  return chats.sort((one, other) => other.changed - one.changed);
}

function parsed(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}
