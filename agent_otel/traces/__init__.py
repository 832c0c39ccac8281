"""Reads traces, ours and other frameworks', for the commands, the page and the test kit.

    files, shares          get spans from JSON (`formats`): all at once, or a few at a time
    backends, sdk          get them from a server, or from the SDK's own objects
    arrange                makes a `tree.Trace` of them, and rebuilds the spans that never ended
    assemble               finds the `runs` in traces, with their `calls`, `steps` and `messages`
    totals, groups         say what runs used
    findings, diff         say what went wrong in a run, and how runs differ

Only `conventions` and `messages` know other frameworks' names.
"""
