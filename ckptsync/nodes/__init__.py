"""Makes one commit of several nodes' files. The store is all that they share."""
