"""`ckptsync run`: the trainer as our child, with a resume before it, a watcher beside it and a drain after it."""
