"""Runs the planner's actions, and restores what they have stored."""
