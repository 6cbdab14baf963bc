"""`specfleet cluster prepare`: what the login shells of `ray up`, `ray exec` and `ray down` need."""

import shlex
import shutil
import sys
from pathlib import Path

from cluster.launch.ray_file import FILES, HOME
from cluster.launch.writing import HUB_TOKEN_FILE

# `ray down` only runs `ray stop` on the head, and our workers would go on as they do when it crashes.
_STOP = 'ray() { if [ "$*" = stop ]; then specfleet cluster stop; else command ray "$@"; fi; }'
_INCLUDE = f"[ ! -f {HOME}/shell ] || . {HOME}/shell"


def prepare(model_cache: str | None) -> None:
    home = Path(HOME).expanduser()
    (home / "bin").mkdir(parents=True, exist_ok=True)
    for name in ("ray", "specfleet"):
        (home / "bin" / name).unlink(missing_ok=True)
        beside = Path(sys.executable).with_name(name)
        (home / "bin" / name).symlink_to(beside if beside.exists() else shutil.which(name) or beside)
    settings = {"RAY_AUTH_MODE": "token"}
    if model_cache:
        settings["HF_HOME"] = model_cache
    if (token := Path(FILES, HUB_TOKEN_FILE).expanduser()).exists():
        settings["HF_TOKEN_PATH"] = str(token)
    exports = [f"export {name}={shlex.quote(value)}" for name, value in settings.items()]
    (home / "shell").write_text("\n".join([f"PATH={HOME}/bin:$PATH", *exports, _STOP, ""]))
    with Path("~/.bashrc").expanduser().open("a+", errors="replace") as bashrc:
        bashrc.seek(0)
        if _INCLUDE not in bashrc.read():
            bashrc.write(f"\n{_INCLUDE}\n")
