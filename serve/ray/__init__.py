"""Every patch of Ray, and every use of one of its private names. Ray's version is pinned for their sake.

`tests/serve/ray/` lists those names, and fails when Ray changes one. Ray reads its environment when it is
imported, so the modules that commands use before they have set it import Ray inside their functions.
"""
