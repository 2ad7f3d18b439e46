// Serves the page, and proxies /api/chat to the gateway so that the browser never has the key.
// Usage: node server.mjs [MODEL] [PORT]
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { json } from "node:stream/consumers";
import { pipeline } from "node:stream/promises";
import { buildSync } from "esbuild";

const [model = "demo/echo", port = "8080"] = process.argv.slice(2);
const gatewayUrl = (process.env.STREAMWEIR_URL ?? "http://127.0.0.1:8000").replace(/\/$/, "");
const apiKey = process.env.STREAMWEIR_API_KEY;
const page = readFileSync(`${import.meta.dirname}/index.html`);
const [bundle] = buildSync({
  entryPoints: [`${import.meta.dirname}/app.jsx`],
  bundle: true,
  format: "esm",
  jsx: "automatic",
  minify: true,
  write: false,
}).outputFiles;

async function proxyChat(request, response, suffix) {
  let body;
  if (request.method === "POST") {
    // Only these fields are forwarded, so the browser cannot choose the model or paid tools.
    const { id, messages, trigger, messageId } = await json(request);
    body = JSON.stringify({ id, messages, trigger, messageId, model });
  }
  const disconnect = new AbortController();
  response.on("close", () => disconnect.abort());
  const upstream = await fetch(`${gatewayUrl}/v1/ui/chat${suffix}`, {
    method: request.method,
    // An application with accounts sends the id of the signed-in user.
    headers: { "x-streamweir-user": "local", ...(apiKey && { authorization: `Bearer ${apiKey}` }) },
    body,
    signal: disconnect.signal,
  });
  const contentType = upstream.headers.get("content-type") ?? "text/plain";
  response.writeHead(upstream.status, { "content-type": contentType, "cache-control": "no-store" });
  await pipeline(upstream.body ?? [], response);
}

// The example has no sign-in, so it serves only its own page on this machine.
function isOwnPageRequest({ headers }) {
  const isLocalHost = /^(127\.0\.0\.1|localhost):\d+$/.test(headers.host);
  return isLocalHost && [undefined, `http://${headers.host}`].includes(headers.origin);
}

const server = createServer((request, response) => {
  const chatPath = /^\/api\/chat((?:\/[\w-]+\/stream)?)$/.exec(request.url);
  if (!isOwnPageRequest(request)) {
    response.writeHead(403).end();
  } else if (chatPath) {
    proxyChat(request, response, chatPath[1]).catch((error) => {
      if (response.headersSent) response.destroy();
      else response.writeHead(502).end(`The request to ${gatewayUrl} failed: ${error.message}`);
    });
  } else if (request.url === "/app.js") {
    response.writeHead(200, { "content-type": "text/javascript" }).end(bundle.contents);
  } else {
    response.writeHead(200, { "content-type": "text/html" }).end(page);
  }
});
server.listen(Number(port), "127.0.0.1", () => console.log(`http://127.0.0.1:${server.address().port}`));
