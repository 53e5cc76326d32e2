// Calls the controller. The token is kept in this tab's sessionStorage, and is sent only in a header.

const KEY = "healthguard-token";
const TIMEOUT = 10_000;

export const token = {
  get: () => sessionStorage.getItem(KEY),
  set: (value) => sessionStorage.setItem(KEY, value),
  forget: () => sessionStorage.removeItem(KEY),
};

export class Refusal extends Error {
  constructor(status, cause) {
    super(cause ?? `it answered with status ${status}`);
    this.status = status;
  }
}

/** Paths are relative, so that the web UI also works under a proxy's prefix. With a body, it is a POST. */
export async function ask(path, body) {
  const reply = await fetch(path, {
    method: body ? "POST" : "GET",
    body: body && JSON.stringify(body),
    headers: token.get() ? { Authorization: `Bearer ${token.get()}` } : {},
    cache: "no-store",
    signal: AbortSignal.timeout(TIMEOUT),
  });
  if (!reply.ok) throw new Refusal(reply.status, (await reply.json().catch(() => ({}))).error);
  return reply.json();
}

export function bytes(base64) {
  const text = atob(base64), result = new Uint8Array(text.length);
  for (let place = 0; place < text.length; place++) result[place] = text.charCodeAt(place);
  return result;
}
