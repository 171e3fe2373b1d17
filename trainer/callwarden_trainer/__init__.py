"""The Callwarden trainer: everything that runs on a workstation."""
