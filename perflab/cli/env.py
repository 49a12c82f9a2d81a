def env() -> None:
    """Show versions, devices and load, and what would spoil a measurement."""
    from perflab.suite.checkup import check_up

    print(check_up())
