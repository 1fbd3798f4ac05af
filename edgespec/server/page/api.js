// Calls to the server.

// A server that made its own key puts it in the address that it shows.
const givenKey = /^#key=([!-~]+)$/.exec(location.hash);
if (givenKey) {
  sessionStorage.setItem("key", givenKey[1]);
  history.replaceState(null, "", location.pathname);
}

export async function call(path, body, signal) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const sent = body && { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(path, { ...sent, headers, signal });
  document.getElementById("unlock").hidden = response.status !== 401;
  if (!response.ok) {
    const failure = await response.json().catch(() => null);
    throw new Error(failure?.error?.message ?? `the server answered ${response.status}`);
  }
  return response;
}

export async function* events(response) {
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
