"""Every patch of Ray, and every use of one of its private names. Ray's version is pinned for their sake."""
