"""Work over a process group, in terms that serve any framework."""
