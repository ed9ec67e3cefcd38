#!/usr/bin/env bash
# Prints the extra to install on this machine, all-gpu or all, and says why where a GPU cannot be used.
set -euo pipefail

cpu() { echo "warning: $*, so it is set up for the CPU" >&2; echo all; exit; }
older() { [ "$(printf '%s\n' "$1" "$2" | sort -V | head -n 1)" != "$2" ]; }
ask() { nvidia-smi --query-gpu="$1" --format=csv,noheader 2>/dev/null | grep -E '^[0-9]' | sort -V | tail -n 1; }

driver=$(ask driver_version) || { echo all; exit; }
older "$driver" 580 && cpu "this machine has NVIDIA driver $driver, and dalidet needs 580 or later"
capability=$(ask compute_cap) || capability=7.5  # where nvidia-smi does not tell, the first build finds out
older "$capability" 7.5 && cpu "this machine's GPU has compute capability $capability, and dalidet needs 7.5 or more"
echo all-gpu
