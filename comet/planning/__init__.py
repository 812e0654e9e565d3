"""Plain functions from a trace to actions. Nothing here sees a tensor's values or a handle."""
