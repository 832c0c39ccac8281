"""Short versions of the runs in benchmarks/faults.py, which asserts the invariants."""

from benchmarks.faults import FAULTS, fault_run, outage


async def test_no_fault_repeats_a_tool_or_leaks_a_span_task_or_connection(caplog):
    seen = await fault_run(runs=400, seed=1)
    for what in ("completed", "failed", "cancelled", "abandoned", *(f"fault: {f}" for f in FAULTS)):
        assert seen[what] > 0
    assert not [record for record in caplog.records if not record.name.startswith("aiohttp")]


async def test_a_hanging_provider_gets_few_of_the_requests():
    assert (await outage(runs=150))["their share of all requests"] < 0.05
