// The client of the service's /v1 routes.

/** The API key. It is kept in sessionStorage, so it is discarded when the tab closes. */
export const session = {
  get key() { return sessionStorage.getItem("key"); },
  set key(key) { sessionStorage.setItem("key", key); },
};

/**
 * GET `route`, or POST `fields` ([name, value] pairs) to it as a multipart form.
 * Return the JSON body, with the X-Request-ID header added as `requestId`.
 */
export async function fetchJson(route, fields) {
  const options = { headers: { Authorization: `Bearer ${encodeURIComponent(session.key)}` } };
  if (fields) {
    Object.assign(options, { method: "POST", body: new FormData() });
    for (const [name, value] of fields) options.body.append(name, value);
  }
  const response = await fetch(`v1/${route}`, options).catch(() => {
    throw new Error("The service does not answer, or the file can no longer be read.");
  });
  const body = await response.json().catch(() => ({ detail: `The service answered ${response.status}. Try again.` }));
  if (response.status === 401) throw new Error("This key is not valid, or was revoked.");
  if (!response.ok) throw new Error(body.detail);
  return Object.assign(body, { requestId: response.headers.get("X-Request-ID") });
}

/** Return the response of a preview route, with the data URL in `image` replaced by a decoded Image. */
export async function fetchPreview(route, fields) {
  const preview = await fetchJson(route, fields);
  const image = Object.assign(new Image(), { src: preview.image });
  await image.decode();
  return { ...preview, image };
}
