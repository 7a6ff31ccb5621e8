"""Private. All that touches a GPU: the compile cache, memory, launches and file streaming."""
