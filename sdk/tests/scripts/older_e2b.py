"""What every 2.x SDK of E2B can do. The first have no setting for a URL, and so need a domain."""

import socket

from e2b import Sandbox

# This stands for a wildcard record of the domain. Nothing else can be reached.
look_up = socket.getaddrinfo
socket.getaddrinfo = lambda _, *rest, **options: look_up("127.0.0.1", *rest, **options)

sandbox = Sandbox.create(metadata={"by": "older"}, envs={"A": "b"})
assert sandbox.files.write("a.txt", "text").path == "/home/user/a.txt"
assert sandbox.commands.run("echo $A $PWD $(stat -c %U a.txt)").stdout == "b /home/user user\n"
watcher = sandbox.files.watch_dir(".")
sandbox.files.rename("a.txt", "b.txt")
assert [event.type.value for event in watcher.get_new_events()] == ["rename", "create"]
assert sandbox.get_metrics()[0].cpu_count == 1
sandbox.set_timeout(600)
sandbox.beta_pause()
assert Sandbox.connect(sandbox.sandbox_id).files.read("b.txt") == "text"
assert sandbox.sandbox_id in [it.sandbox_id for it in Sandbox.list().next_items()]
assert sandbox.kill()
