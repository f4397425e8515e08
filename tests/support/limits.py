"""What the tests of oversized input share."""

LIMITS = (f"--data={128 << 20}", "--cpu=20")
"""For prlimit. The kernel ends a process that needs more data, or more seconds of CPU."""

LAUGHS = "a0: &a0 [x, x, x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(30)
)
