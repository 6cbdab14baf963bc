"""`specfleet cluster prepare`: what the login shells of `ray up`, `ray exec` and `ray down` need."""

import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from cluster.launch import sent_files
from cluster.launch.ray_file import FILES, HOME

# `ray down` only runs `ray stop` on the head, and our workers would go on as they do when it crashes.
_STOP = 'ray() { if [ "$*" = stop ]; then specfleet cluster stop; else command ray "$@"; fi; }'
_INCLUDE = f"[ ! -f {HOME}/shell ] || . {HOME}/shell"


def prepare(model_cache: str | None, sent: Sequence[str] | None) -> None:
    home = Path(HOME).expanduser()
    (home / "bin").mkdir(parents=True, exist_ok=True)
    home.chmod(0o700)  # For root, rsync keeps the operator's user id, which may be another person's here.
    if sent is not None:  # A cluster that has TLS keeps it, so its gateways still need those files.
        sent_files.keep_only(Path(FILES).expanduser(), [*sent, sent_files.TLS_CERT, sent_files.TLS_KEY])
    for name in ("ray", "specfleet"):
        (home / "bin" / name).unlink(missing_ok=True)
        beside = Path(sys.executable).with_name(name)
        (home / "bin" / name).symlink_to(beside if beside.exists() else shutil.which(name) or beside)
    settings = {"RAY_AUTH_MODE": "token"}
    if model_cache:
        settings["HF_HOME"] = model_cache
    link, sent_token = home / sent_files.HUB_TOKEN, Path(FILES, sent_files.HUB_TOKEN).expanduser()
    if sent_token.exists() or Path(os.environ.get("HF_TOKEN_PATH", link)).is_relative_to(home):
        # Through a link, so that a Ray that is running follows a token that is sent or dropped later.
        own_token = Path(model_cache or os.environ.get("HF_HOME") or "~/.cache/huggingface", "token")
        link.unlink(missing_ok=True)
        link.symlink_to(sent_token if sent_token.exists() else own_token.expanduser())
        settings["HF_TOKEN_PATH"] = str(link)
    exports = [f"export {name}={shlex.quote(value)}" for name, value in settings.items()]
    (home / "shell").write_text("\n".join([f"PATH={HOME}/bin:$PATH", *exports, _STOP, ""]))
    with Path("~/.bashrc").expanduser().open("a+", errors="replace") as bashrc:
        bashrc.seek(0)
        if _INCLUDE not in bashrc.read():
            bashrc.write(f"\n{_INCLUDE}\n")
