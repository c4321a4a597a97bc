"""nginx with none of its stock configuration, which listens on every interface."""

import shutil

from tests.support.processes import ServerProcess, require_tool

_CONFIGURATION = """
daemon off;
master_process off;
pid nginx.pid;
error_log stderr;
events {{}}
http {{
    access_log off;
    {temporary_paths}
    {server}
}}
"""


class Nginx(ServerProcess):
    """`server` is a server block that listens on `port` of loopback."""

    def __init__(self, server, port):
        super().__init__(ports=[port])
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        paths = " ".join(f"{kind}_temp_path {kind};" for kind in kinds)
        (self.folder / "nginx.conf").write_text(_CONFIGURATION.format(temporary_paths=paths, server=server))
        program = shutil.which("nginx", path="/usr/sbin") or require_tool("nginx", "nginx")
        self.command = [program, "-e", "stderr", "-p", self.folder, "-c", "nginx.conf"]
