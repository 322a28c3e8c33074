// Preloaded by chio-run: sends Node's fetch, http and https through the proxy, whose variables Node ignores.
"use strict";
const net = require("net");
const http = require("http");
const https = require("https");

function proxyFor(host) {
  const { https_proxy: proxy, no_proxy: direct = "" } = process.env;
  return proxy && !direct.split(",").includes(host.toLowerCase()) ? new URL(proxy) : null;
}

function tunnel(proxy, host, port, done) {
  const path = `${net.isIPv6(host) ? `[${host}]` : host}:${port}`;
  const createConnection = () => net.connect({ host: proxy.hostname, port: proxy.port || 80, noDelay: true });
  const request = http.request({ method: "CONNECT", path, headers: { host: path }, createConnection });
  request.once("error", done).once("connect", (response, socket, head) => {
    if (response.statusCode !== 200) {
      socket.destroy();
      return done(Object.assign(new Error(response.statusMessage), { code: "ERR_PROXY_TUNNEL" }));
    }
    if (head.length) socket.unshift(head);
    done(null, socket);
  });
  request.end();
}

for (const { prototype } of [http.Agent, https.Agent]) {
  const direct = prototype.createConnection;
  prototype.createConnection = function (options, done) {
    const host = options?.host || options?.hostname || "localhost";
    const proxy = typeof done === "function" && !options.socketPath && !options.socket && proxyFor(host);
    if (!proxy) return direct.apply(this, arguments);
    tunnel(proxy, host, options.port, (error, socket) => {
      if (error || prototype === http.Agent.prototype) return done(error, socket);
      try {
        socket = direct.call(this, { ...options, socket });
      } catch (badOptions) {
        socket.destroy();
        return done(badOptions);
      }
      done(null, socket);
    });
  };
}

function connectForFetch({ hostname, protocol, port }, done) {
  const host = hostname.replace(/^\[|\]$/g, "");
  const isSecure = protocol === "https:";
  const ready = (socket, event, next) => {
    socket.once("error", done).once(event, () => next(null, socket.off("error", done)));
  };
  const connected = (error, socket) => {
    if (error || !isSecure) return done(error, socket);
    const options = { socket, host, servername: net.isIP(host) ? undefined : host, ALPNProtocols: ["http/1.1"] };
    ready(require("tls").connect(options), "secureConnect", done);
  };
  const proxy = proxyFor(host);
  port = Number(port) || (isSecure ? 443 : 80);
  if (proxy) tunnel(proxy, host, port, connected);
  else ready(net.connect({ host, port, noDelay: true }), "connect", connected);
}

// Node doesn't export the class of fetch's dispatcher, but leaves an instance under a well-known symbol once fetch
// has loaded. Loading takes time, so it waits for the first call.
const plainFetch = globalThis.fetch;
let isPrepared = false;
if (plainFetch) {
  globalThis.fetch = function fetch(resource, options = undefined) {
    if (!isPrepared) {
      isPrepared = Boolean(new Headers());
      for (const key of [1, 2].map((version) => Symbol.for(`undici.globalDispatcher.${version}`))) {
        const Dispatcher = globalThis[key]?.constructor;
        // Any other class is the program's own choice.
        if (Dispatcher?.name === "Agent") globalThis[key] = new Dispatcher({ connect: connectForFetch });
      }
    }
    return plainFetch(resource, options);
  };
}
