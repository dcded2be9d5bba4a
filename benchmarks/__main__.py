import os
import platform
import sys

from benchmarks import agent, basics, ledger, recovery, scale

BENCHMARKS = {
    "agent": agent.measure,
    "basics": basics.measure,
    "ledger": ledger.measure,
    "recovery": recovery.measure,
    "scale": scale.measure,
}

if unknown := set(sys.argv[1:]) - BENCHMARKS.keys():
    sys.exit(f"There is no benchmark {', '.join(sorted(unknown))}. There are: {', '.join(BENCHMARKS)}.")
print(f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
for name in sys.argv[1:] or BENCHMARKS:
    print(f"\n{name}")
    BENCHMARKS[name]()
