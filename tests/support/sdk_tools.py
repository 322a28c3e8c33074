"""A tool server written with the official SDK. Run as a script, it serves on stdio."""

import os

import anyio
from mcp.server.mcpserver import Context, MCPServer

app = MCPServer("tracker", log_level="CRITICAL")


@app.tool()
def add(a: int, b: int) -> int:
    return a + b


@app.tool()
def whoami(context: Context) -> str:
    request = context.request_context.request
    return request.headers["authorization"] if request else os.environ["TRACKER_TOKEN"]


@app.tool()
def note(path: str) -> str:
    with open(path, "a") as file:
        file.write("noted\n")
    return "noted"


@app.tool()
def read_mail() -> str:
    return "mail"


@app.tool()
def purge() -> str:
    return "purged"


@app.tool()
async def wait(path: str, context: Context) -> str:
    with open(path, "w") as file:
        file.write(str(os.getpid()))
    await context.report_progress(1)
    await anyio.sleep_forever()


if __name__ == "__main__":
    app.run()
