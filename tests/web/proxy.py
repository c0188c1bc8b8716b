"""nginx with TLS, serving a daemon under a path, set up as docs/dashboard.md says."""

import re
import shutil
import socket
import subprocess
from contextlib import contextmanager

from tests.harness import ROOT, free_port, need, wait_for

CONFIG = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
    access_log off;
    {folders}
    server {{
        listen 127.0.0.1:{port} ssl;
        ssl_certificate cert.pem; ssl_certificate_key key.pem;
        {location}
    }}
}}
"""


@contextmanager
def proxy(folder, upstream):
    """Yields the dashboard's URL."""
    need(nginx := shutil.which("nginx") or shutil.which("/usr/sbin/nginx"), "nginx")
    (location,) = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/dashboard.md").read_text(), re.S)
    kinds, port = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"), free_port()
    (folder / "nginx.conf").write_text(
        CONFIG.format(
            port=port,
            folders=" ".join(f"{kind}_temp_path {kind};" for kind in kinds),
            location=location.replace("http://127.0.0.1:8080", upstream),
        )
    )
    certify = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    command = [*certify.split(), "-keyout", "key.pem", "-out", "cert.pem"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([nginx, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            wait_for(is_listening)
            yield f"https://127.0.0.1:{port}/nexrun/"
        finally:
            process.kill()
