/** A port of this machine that leads to one of a sandbox. */

import { once } from "node:events";
import { type AddressInfo, createServer, type Socket } from "node:net";
import { type Duplex, pipeline } from "node:stream";

/** It listens on 127.0.0.1 until it is closed, which also ends its connections. */
export interface Forward extends AsyncDisposable {
  readonly port: number;
  close(): Promise<void>;
}

export async function forward(localPort: number, connect: () => Promise<Duplex>): Promise<Forward> {
  const clients = new Set<Socket>();
  const server = createServer({ allowHalfOpen: true, noDelay: true }, (client) => {
    clients.add(client.on("close", () => clients.delete(client)).on("error", () => {}));
    connect().then(
      (guest) => pipeline(client, guest, client, (error) => error && guest.destroy()),
      () => client.destroy(),
    );
  });
  await once(server.listen(localPort, "127.0.0.1"), "listening");
  async function close(): Promise<void> {
    server.close();
    for (const client of clients) client.destroy();
  }
  return { port: (server.address() as AddressInfo).port, close, [Symbol.asyncDispose]: close };
}
