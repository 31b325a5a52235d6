"""Shows a page in Chromium."""

import html
import json
import os
import re
import subprocess

from .hosts import need

# The pages allow no script, so a frame around them does the measuring.
PROBE = """<!DOCTYPE html>
<iframe src="page.html" width="1280" height="900" style="color-scheme: light"></iframe>
<iframe src="page.html" width="390" height="900" style="color-scheme: dark"></iframe>
<script>
onload = () => {
  const pages = [...document.querySelectorAll("iframe")].map((frame) => frame.contentDocument);
  const views = pages.map(MEASURE);
  document.body.innerHTML = "<output></output>";
  document.querySelector("output").textContent = JSON.stringify(views);
};
</script>
"""
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync --allow-file-access-from-files"""


def in_chromium(folder, measure):
    """What a JavaScript function makes of `page.html`: wide and light, then narrow and dark."""
    need("chromium")
    (folder / "probe.html").write_text(PROBE.replace("MEASURE", measure))
    command = ["chromium", *FLAGS.split(), f"--user-data-dir={folder / 'profile'}"]
    if os.geteuid() == 0:
        command.append("--no-sandbox")  # Chromium does not start as root without it.
    command += ["--dump-dom", (folder / "probe.html").as_uri()]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120)
    found = re.search(r"<output>(\[.*\])</output>", result.stdout, re.DOTALL)
    assert found, result.stderr
    return json.loads(html.unescape(found[1]))
