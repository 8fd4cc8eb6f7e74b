"""The time and peak memory of every command and Python call; and throughput against other libraries."""

from benchmarks.common import parse_arguments
from benchmarks.product import call_costs, throughput

if __name__ == "__main__":
    options = parse_arguments(__doc__, [*throughput.PARTS, *call_costs.GROUPS], models="all")
    for part in options.only:
        if part in throughput.PARTS:
            throughput.PARTS[part](options.data)
    if groups := [part for part in options.only if part in call_costs.GROUPS]:
        call_costs.measure_groups(groups, options.models)
