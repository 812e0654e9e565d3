def test_a_cards_launches_become_rows(script):
    """The rehearsal has no launches to read, so these are named as the profiler names them."""
    rates = script("kernel_rates")
    encode = "comet::cuda::(anonymous namespace)::encode_kernel(comet::EncodeJob, unsigned int*)"
    launches = [(encode, 100.0), (encode, 900.0), (encode, 200.0), ("Memcpy DtoD (Device -> Device)", 50.0)]
    row = rates.row("case", 10**8, rates.microseconds_by_kernel(launches))
    assert row == "| case | encode 200.0 (500), torch 50.0 (2000) |"
